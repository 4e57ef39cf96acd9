"""A CUDA device that computes nothing and counts what it is given. See docs/counts.md."""
