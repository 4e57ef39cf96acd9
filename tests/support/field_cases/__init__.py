"""Split sweeps that people measured and published, and the scoring of the planner on them."""
