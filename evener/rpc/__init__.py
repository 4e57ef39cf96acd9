"""The services talk gRPC through these servers, clients, credentials and message converters."""
