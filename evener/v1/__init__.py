"""`make protos` generates these stubs from `protos/evener/v1`."""
