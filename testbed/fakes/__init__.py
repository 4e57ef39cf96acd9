"""These fakes stand in for cards, stages and models."""
