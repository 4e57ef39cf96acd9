"""Model families share these blocks."""
