"""Planning works on these records of hardware, model shapes, memory and plans."""
