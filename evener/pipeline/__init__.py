"""Gateways and workers share these definitions of stages, steps, and the order that steps go in."""
