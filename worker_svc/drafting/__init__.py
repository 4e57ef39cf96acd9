"""In speculative decoding, the last stage proposes draft tokens and chooses which to run."""
