"""One file a family. `evener.models` registers them."""
