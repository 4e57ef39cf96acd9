"""The published speeds that the planner's constants are fitted on, and its score on them."""
