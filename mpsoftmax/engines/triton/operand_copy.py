"""What one step's update leaves for the next: the weight's half-precision copy, or its norms."""

from __future__ import annotations

import torch
from torch import Tensor

from mpsoftmax.core.budget import Lease


class OperandCopy:
    """Saves a pass over the weight, and is dropped if anything may have written to that.

    The version counter misses writes through `.data` and by collectives. So the weight's storage
    is also marked copy-on-write. Nothing shares it, so no copy is ever made, but torch clears
    the mark whenever it hands out a pointer for writing. No public call does that.
    """

    def __init__(self, weight: Tensor, lease: Lease) -> None:
        """`lease` holds the copy of `weight` as it is now."""
        self.lease, self._storage, self._version = lease, weight.untyped_storage(), weight._version
        torch._lazy_clone(weight)

    def is_of(self, weight: Tensor) -> bool:
        return weight.untyped_storage() is self._storage

    def is_current(self, weight: Tensor) -> bool:
        marked = torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]
        return marked and self.is_of(weight) and weight._version == self._version
