"""What gateways and workers say to each other: stages, steps, and the order they go in."""
