"""A worker has one device, and holds one range of a model's layers on it."""
