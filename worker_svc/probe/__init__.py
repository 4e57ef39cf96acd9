"""What a worker finds out about its host, its device and its links."""
