"""Run requests. `Engine` is what the APIs call, and `core.py` holds the loop."""
