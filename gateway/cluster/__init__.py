"""Keep a pipeline of workers loaded, with a plan that suits those that are present."""
