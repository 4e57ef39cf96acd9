"""Back ends run a model: `ggml` on every device, and `reference` in plain torch."""
