"""Builds ggml's back-end modules for this host's cards, and keeps them."""
