"""Finds the host's cards and their back-end modules, and opens them."""
