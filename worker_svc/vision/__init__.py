"""The vision encoder is libmtmd, which runs in a process of its own beside a stage."""
