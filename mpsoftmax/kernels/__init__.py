"""Shards held in torch tensors: the array verbs, the update rules and the Triton engine.

Only `engine` and the kernel modules import Triton.
"""
