"""Routed experts on a card that may be too small for them all. Start with `offload.py`.

A *pair* is one expert of one layer, where layers count the stage's MoE layers from 0. A *cache
slot* is the room for one pair in a *pool*: stacked matrices that layers of one format share.
"""
