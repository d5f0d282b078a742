"""Stochastic rounding to bfloat16, which keeps on average an update too small for its last bit.

A value rounds away from zero with the probability that its dropped bits make up. The noise is a
hash of the element's place and a key, so a run repeats bit for bit. `triton/updates.py` has the
same hash.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

# The multipliers of Chris Wellons's `lowbias32` hash.
MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
_LOW_BITS = 2**32 - 1


class NoiseKey(NamedTuple):
    """An element's noise is `mix(place + first_element + mix(mix(step + seed)))`."""

    step: Tensor  # how many the optimizer has taken, on the device
    seed: int
    first_element: int  # of the shard, in the whole weight

    @classmethod
    def of(cls, step: Tensor, seed: int, first_element: int) -> NoiseKey:
        """Only the low 32 bits count. As signed numbers they have one type in a kernel."""
        return cls(step, *((number + 2**31) % 2**32 - 2**31 for number in (seed, first_element)))

    def offset(self) -> Tensor:
        return mix(mix(self.step.long() + self.seed)) + self.first_element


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
