"""Each file defines one model family, and `evener.models` registers them."""
