"""Models to test on: real ones, tiny ones from transformers, and random GGUFs."""
