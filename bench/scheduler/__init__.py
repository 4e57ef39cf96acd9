"""Benchmarks of the gateway's scheduler."""
