"""The data of planning: hardware, model shapes, memory and plans."""
