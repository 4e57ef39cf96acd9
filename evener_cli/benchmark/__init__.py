"""In `evener bench`, `trials` says what to run, `runner` runs it, and the rest show and keep it."""
