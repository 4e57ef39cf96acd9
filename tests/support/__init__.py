"""What tests and benchmarks share: real servers, tiny models and stand-ins."""
