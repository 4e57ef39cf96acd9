"""What a stage remembers of each conversation, in its slots and swapped out to the host."""
