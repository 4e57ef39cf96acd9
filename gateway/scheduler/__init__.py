"""Decide which tokens go through the pipeline next. Nothing here uses I/O, a clock or gRPC."""
