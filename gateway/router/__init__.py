"""Serve several models in turn, or one that sleeps, from behind one address."""
