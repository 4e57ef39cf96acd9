"""Each tool-call format is data, and one parser and one grammar serve them all."""
