"""The REST and gRPC APIs. Each is an adapter over `gateway.engine`."""
