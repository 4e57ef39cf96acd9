"""The commands print and draw their results through this package."""
