"""Stochastic rounding to bfloat16, which keeps on average an update too small for its last bit.

A value rounds away from zero with the probability that its dropped bits make up. The noise is a
hash of the element's place and a key, so a run repeats bit for bit. `triton/updates.py` has the
same hash.
"""

from __future__ import annotations

import torch
from torch import Tensor

# The multipliers of Chris Wellons's `lowbias32` hash.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
_LOW_BITS = 2**32 - 1


def step_key(seed: int, step: Tensor, first_element: int) -> Tensor:
    """What to add to the places in a shard that starts at `first_element` of the whole weight."""
    return (mix(mix(step.long() + (seed & _LOW_BITS))) + first_element) & _LOW_BITS


def mix(numbers: Tensor) -> Tensor:
    """32 random bits from the low 32 of each int64."""
    mixed = (numbers * MULTIPLIERS[0]) & _LOW_BITS
    mixed = ((mixed ^ (mixed >> 15)) * MULTIPLIERS[1]) & _LOW_BITS
    return mixed ^ (mixed >> 16)


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """Float32 `values` as bfloat16, by the low 16 bits of `noise`."""
    bits = (values.view(torch.int32) + (noise & 0xFFFF).int()) & -0x10000
    # The carry could turn a NaN into a zero.
    return torch.where(values.isnan(), values, bits.view(torch.float32)).bfloat16()
