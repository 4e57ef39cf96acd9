"""Tests run on real models, tiny ones from transformers, and random GGUFs."""
