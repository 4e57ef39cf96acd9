"""Which tokens go through the pipeline next. No I/O, clock, gRPC or torch."""
