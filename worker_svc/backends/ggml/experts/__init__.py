"""This package runs routed experts on a device too small for them all. Start with `layer.py`.

Layers here count the stage's MoE layers from 0. A *stack* is the stacked matrices of experts of one
format, a *slot* is one expert's place in it, and a *pool* is a stack of the expert cache. A step's
*choices* are its tokens' experts, numbered `token * top_k + rank`.
"""
