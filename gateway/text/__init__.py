"""Turn chats and text into tokens, and tokens back into text, reasoning and tool calls."""
