"""The REST and gRPC APIs are adapters over `gateway.engine`."""
