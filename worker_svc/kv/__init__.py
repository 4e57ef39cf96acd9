"""Keep each conversation's caches, in a slot, swapped out to the host, or on disk."""
