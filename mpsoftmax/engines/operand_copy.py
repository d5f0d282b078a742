"""What a Triton update leaves for the next step: a half-precision weight, or its norms."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mpsoftmax.core.budget import Lease
from mpsoftmax.core.shard import Shard


class OperandCopy:
    """Saves a pass over the weight, but is not used if anything may have written to that."""

    def __init__(self) -> None:
        self.lease: Lease | None = None
        # The shard's owner supplies `compat.watch_writes`. Without it, no copy is made or used.
        self.watch_writes: Callable[[Tensor], Callable[[Tensor], bool]] | None = None
        self._of: tuple[torch.UntypedStorage, Callable[[Tensor], bool]] | None = None

    @property
    def allowed(self) -> bool:
        return self.watch_writes is not None

    @property
    def place(self) -> Hashable:
        """What a CUDA graph that reads or writes the copy depends on."""
        return self.lease and (self.lease.array.data_ptr(), self.lease.layout)

    def mark(self, weight: Tensor) -> None:
        """The lease, if any, now holds the copy of `weight`."""
        self._of = None
        if self.lease is not None and self.watch_writes is not None:
            self._of = (weight.untyped_storage(), self.watch_writes(weight))

    def forget(self) -> None:
        """Before a write that `watch_writes` would miss."""
        self._of = None

    def check(self, weight: Tensor) -> bool:
        """Whether it is still the copy of `weight`. Call this before any kernel reads that."""
        if self._of is not None and not (self.is_of(weight) and self._of[1](weight)):
            self._of = None
        return self._of is not None

    @contextmanager
    def only_reading(self, weight: Tensor) -> Iterator[None]:
        """Keeps the copy in use, though the kernels within look as if they wrote to the weight."""
        current = self.check(weight)
        yield
        if current:
            self.mark(weight)

    def is_of(self, weight: Tensor) -> bool:
        """As of the last `check`."""
        return self.allowed and self._of is not None and weight.untyped_storage() is self._of[0]


def operand_copy_of(shard: Shard) -> OperandCopy:
    """An engine without one gets one that stays empty."""
    return getattr(shard.engine, "copy", None) or OperandCopy()
