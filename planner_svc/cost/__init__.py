"""What a stage costs in time and memory.

Throughout, `first` and `end` are a stage's first layer and the one past its last. They are arrays
that broadcast against each other, so one call prices every range of layers, or just one.
"""
