"""Saves and loads arrays by name, for any number of processes: a head's, or a trainer's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, Chunks, PathLike, Table
from mpsoftmax.core.ops import Array
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.shard import Shard
from mpsoftmax.core.team import Team, raise_on_all_ranks


@dataclass
class ShardedArray:
    """An array with a row per class, of which this process holds one part per shard."""

    num_classes: int
    shards: Sequence[Shard]
    parts: Sequence[Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.num_classes, *self.parts[0].shape[1:])

    def chunks(self, rank: int) -> Chunks:
        size = max(1, checkpoint.FILE_BYTES // (4 * math.prod(self.shape[1:])))
        for shard, part in zip(self.shards, self.parts, strict=True):
            for rows in blocks_of(shard.classes, size):
                yield rows, shard.ops.host(part[as_slice(rows, shard.classes.start)])

    def rows_to_read(self) -> list[range]:
        return [shard.classes for shard in self.shards]

    def read(self, stored: Checkpoint, name: str) -> None:
        for shard, part in zip(self.shards, self.parts, strict=True):
            fill(shard, part, stored.read(name, shard.classes))

    def get(self, team: Team) -> np.ndarray:
        whole, mine = np.empty(self.shape, np.float32), iter(self.chunks(team.rank))
        while chunks := [chunk for chunk in team.allgather(next(mine, None)) if chunk]:
            for rows, array in chunks:
                whole[as_slice(rows)] = array
        return whole

    def set(self, whole: np.ndarray) -> None:
        for shard, part in zip(self.shards, self.parts, strict=True):
            rows = blocks_of(shard.classes, 2**16)
            fill(shard, part, ((block, whole[as_slice(block)]) for block in rows))


def fill(shard: Shard, part: Array, chunks: Chunks) -> None:
    """Write host rows, given by class, to an array of the shard's size."""
    for rows, array in chunks:
        shaped = array.reshape(len(rows), *part.shape[1:])
        shard.ops.upload(shaped, part[as_slice(rows, shard.classes.start)])


@dataclass
class WholeArray:
    """An array that every process loads whole. Rank 0 saves it, unless each has `own_rows`."""

    shape: tuple[int, ...]
    to_host: Callable[[], np.ndarray]
    from_host: Callable[[np.ndarray], Any]
    own_rows: range | None = None

    def chunks(self, rank: int) -> Chunks:
        if self.own_rows or (self.own_rows is None and rank == 0):
            yield self.own_rows or range(self.shape[0]), self.to_host()

    def rows_to_read(self) -> list[range]:
        return [range(self.shape[0])]

    def read(self, stored: Checkpoint, name: str) -> None:
        self.from_host(stored.whole(name))


NamedArrays = Mapping[str, ShardedArray | WholeArray]


def save_arrays(
    directory: PathLike, kind: str, team: Team, arrays: NamedArrays, values: Mapping[str, Any]
) -> None:
    """Every process calls it. `values` go into the manifest, as rank 0 has them."""
    tables = {name: Table(array.shape, array.chunks(team.rank)) for name, array in arrays.items()}
    checkpoint.save(directory, kind, tables, values, team)


def load_arrays(
    directory: PathLike, kind: str, team: Team, arrays_for: Callable[[Checkpoint], NamedArrays]
) -> dict[str, Any]:
    """Fill the arrays that `arrays_for` gives for the checkpoint, and return its `values`.

    Every process calls it. Nothing changes on any of them unless every needed file is whole.
    """

    def checked() -> tuple[Checkpoint, NamedArrays]:
        arrays = arrays_for(stored := Checkpoint(directory, kind))
        for name, array in arrays.items():
            require_shape(stored, name, array.shape)
        stored.verify((n, rows) for n, array in arrays.items() for rows in array.rows_to_read())
        return stored, arrays

    stored, arrays = raise_on_all_ranks(team, checked)
    for name, array in arrays.items():
        array.read(stored, name)
    return stored.values


def require_shape(stored: Checkpoint, name: str, shape: tuple[int, ...] | None) -> None:
    """None stands for an array that the loader lacks."""
    if stored.shapes.get(name) != shape:
        raise ValueError(
            f"{stored.path} is of another model or optimizer setting: its {name} has shape "
            f"{stored.shapes.get(name)}, where {shape} is needed"
        )
