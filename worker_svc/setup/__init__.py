"""Build ggml's back-end modules for this host's cards, and keep them."""
