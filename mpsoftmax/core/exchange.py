"""How arrays travel between the owner of a batch's rows and the shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from mpsoftmax.core.ops import Array, Ops


class Exchange(Protocol):
    """Each process owns b of the batch's B rows, on the device of `ops`, and some of S shards."""

    ops: Ops
    processes: int

    def own_rows(self, whole: Array) -> Array:
        """This process's (b, ...) part of a (B, ...) array. Nothing travels."""

    def share(self, rows: Array) -> list[Array]:
        """This process's (b, ...) to the whole batch's (B, ...) at each of its shards."""

    def gather(self, parts: Sequence[Array]) -> Array:
        """A (B, ...) from each of this process's shards to all shards' (S, B, ...), in order."""

    def collect(self, parts: Sequence[Array]) -> Array:
        """As `gather`, but only this process's rows: (S, b, ...)."""

    def total(self, parts: Sequence[Array]) -> Array:
        """The sum over the shards of what `collect` gives. It may overwrite `parts`."""


class LocalExchange:
    """One process, which owns every row on its first shard's device."""

    processes = 1

    def __init__(self, shard_ops: Sequence[Ops]) -> None:
        self.ops = shard_ops[0]
        self._shard_ops = shard_ops

    def own_rows(self, whole: Array) -> Array:
        return whole

    def share(self, rows: Array) -> list[Array]:
        return [ops.fetch(rows) for ops in self._shard_ops]

    def collect(self, parts: Sequence[Array]) -> Array:
        return self.ops.stack([self.ops.fetch(part) for part in parts])

    gather = collect

    def total(self, parts: Sequence[Array]) -> Array:
        total = parts[0]
        for part in parts[1:]:
            total += self.ops.fetch(part)
        return total
