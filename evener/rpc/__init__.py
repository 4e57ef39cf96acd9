"""gRPC between the services: servers, clients, credentials, addresses and message conversion."""
