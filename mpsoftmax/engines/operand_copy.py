"""What a Triton update leaves for the next step: a half-precision weight, or its norms."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor

from mpsoftmax.core.budget import Lease
from mpsoftmax.core.shard import Shard


class OperandCopy:
    """Saves a pass over the weight, but is not used if anything may have written to that.

    The version counter misses writes through `.data` and by collectives. So the weight's storage
    is also marked copy-on-write. Nothing shares it, so no copy is ever made, but torch clears
    the mark whenever it hands out a pointer for writing. No public call does that.
    """

    def __init__(self) -> None:
        self.lease: Lease | None = None
        # False once a user's CUDA graph holds a step, since its replays leave no trace.
        self.allowed = True
        self._of: tuple[torch.UntypedStorage, int] | None = None

    @property
    def place(self) -> Hashable:
        """What a CUDA graph that reads or writes the copy depends on."""
        return self.lease and (self.lease.array.data_ptr(), self.lease.layout)

    def mark(self, weight: Tensor) -> None:
        """The lease, if any, now holds the copy of `weight`."""
        self._of = None if self.lease is None else (weight.untyped_storage(), weight._version)
        if self.lease is not None:
            torch._lazy_clone(weight)

    def check(self, weight: Tensor) -> bool:
        """Whether it is still the copy of `weight`. Call this before any kernel reads that."""
        if self._of is not None:
            marked = torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]
            if not (marked and self.is_of(weight) and weight._version == self._of[1]):
                self._of = None
        return self._of is not None

    def is_of(self, weight: Tensor) -> bool:
        """As of the last `check`."""
        return self.allowed and self._of is not None and weight.untyped_storage() is self._of[0]


def operand_copy_of(shard: Shard) -> OperandCopy:
    """An engine without one gets one that stays empty."""
    return getattr(shard.engine, "copy", None) or OperandCopy()
