"""Tests and benchmarks share these real servers, tiny models and stand-ins."""
