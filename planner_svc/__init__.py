"""The planner takes an inventory and a model's shape, and returns ranked splits.

`planner.rank` is the entry point. `request` checks what was asked, `hardware` fills in each
device's figures, `cost` prices every range of layers on every device, `objectives` tells `search`
what to minimise, and `report` explains the result.
"""
