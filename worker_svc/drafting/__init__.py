"""Speculative decoding: the last stage proposes draft tokens, and chooses which of them to run."""
