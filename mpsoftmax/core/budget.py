"""How much memory a shard may hold from the forward pass to the update, to save work."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from mpsoftmax.core.ops import Array, Ops
from mpsoftmax.core.options import ITEM_BYTES, Options

Layout = tuple[int, int, str]  # rows, columns, type


class MemoryBudget:
    def __init__(self, ops: Ops, options: Options, classes: int, share: float = 1.0) -> None:
        """`classes` is the shard's size, and `share` its part of the device's budget."""
        self._ops, self._share, self._asked = ops, share, options.memory_budget
        self._weight_bytes = _size(
            (classes * options.sub_centers, options.width, options.weight_dtype)
        )
        # Arrays of the weight's size that training has yet to allocate: gradient and moments.
        self.copies_to_come = 3
        self._spare: float | None = None
        self._returned: dict[Layout, list[Array]] = {}

    def lease(self, layout: Layout, allocate: Callable[[int, int, str], Array]) -> Lease | None:
        """A matrix that counts against the budget while the lease lives, if there is room."""
        if self._spare is None and self._asked is not None:
            self._spare = self._asked * self._share
        elif self._spare is None:
            free = self._ops.free_bytes() * self._share
            self._spare = (free - self.copies_to_come * self._weight_bytes) / 2
        if self._spare < _size(layout):
            return None
        if not self._returned.get(layout):
            # After a change of size the others will not fit either, and would exceed the budget.
            self._returned = {layout: [allocate(*layout)]}
        self._spare -= _size(layout)
        return Lease(self, layout, self._returned[layout].pop())

    def give_back(self, layout: Layout, array: Array) -> None:
        assert self._spare is not None
        self._spare += _size(layout)
        if not self._ops.pools_memory:
            self._returned.setdefault(layout, []).append(array)


@dataclass(eq=False)
class Lease:
    budget: MemoryBudget
    layout: Layout
    array: Array

    def __del__(self) -> None:
        self.budget.give_back(self.layout, self.array)


def _size(layout: Layout) -> int:
    rows, columns, dtype = layout
    return rows * columns * ITEM_BYTES[dtype]
