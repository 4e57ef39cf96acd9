"""Benchmarks of stages that hold an expert cache."""
