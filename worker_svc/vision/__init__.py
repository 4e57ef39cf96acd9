"""The vision encoder: libmtmd, in a process of its own beside a stage."""
