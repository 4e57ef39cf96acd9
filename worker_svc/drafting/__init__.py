"""Speculative decoding on the last stage: guesses at a reply's next tokens, and which to run."""
