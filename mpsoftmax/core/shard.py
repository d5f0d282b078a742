"""The classes that one device holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest

from mpsoftmax.core.budget import MemoryBudget
from mpsoftmax.core.engine import Engine
from mpsoftmax.core.ops import Array, Ops, as_rows
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import ForwardPass


@dataclass(eq=False)
class Shard:
    """Storage, beside the engine that computes on it. The framework sets the two arrays."""

    ops: Ops
    classes: range
    engine: Engine
    budget: MemoryBudget
    weight: Array = None
    bias: Array = None

    def new_pass(self, options: Options, dtype: str) -> ForwardPass:
        return ForwardPass(options, dtype, self.classes, as_rows(self.weight), self.bias)


def interleave(loops: Iterable[Iterator[None]]) -> None:
    """Advance the shards' loops a block each, so that every device has work queued."""
    for _ in zip_longest(*loops):
        pass
