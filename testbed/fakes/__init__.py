"""Stand-ins for cards, stages and models."""
