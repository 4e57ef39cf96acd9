"""Cost models predict the time and the memory that a stage takes.

Throughout, `first` and `end` are a stage's first layer and the one past its last. They are arrays
that broadcast against each other, so one call prices every range of layers, or just one.
"""
