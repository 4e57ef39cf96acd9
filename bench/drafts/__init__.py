"""Speculative decoding on a card, and counted without one."""
