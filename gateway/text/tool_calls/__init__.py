"""Tool calls: each format as data, and the one parser and one grammar that serve them all."""
