"""The class matrix as a whole: reading, writing, saving and loading across shards and processes."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, Chunks, PathLike, Table
from mpsoftmax.core.checks import host_array
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options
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

    def chunks(self) -> Iterator[tuple[range, np.ndarray]]:
        size = max(1, checkpoint.FILE_BYTES // (4 * math.prod(self.shape[1:])))
        for shard, part in zip(self.shards, self.parts, strict=True):
            for rows in blocks_of(shard.classes, size):
                yield rows, shard.ops.host(part[as_slice(rows, shard.classes.start)])

    def table(self) -> Table:
        return Table(self.shape, self.chunks())

    def get(self, team: Team) -> np.ndarray:
        whole, mine = np.empty(self.shape, np.float32), self.chunks()
        while chunks := [chunk for chunk in team.allgather(next(mine, None)) if chunk]:
            for rows, array in chunks:
                whole[as_slice(rows)] = array
        return whole

    def set(self, whole: np.ndarray) -> None:
        for shard, part in zip(self.shards, self.parts, strict=True):
            rows = blocks_of(shard.classes, 2**16)
            fill(shard, part, ((block, whole[as_slice(block)]) for block in rows))

    def wanted(self, name: str) -> list[tuple[str, range]]:
        """What to verify before `read`."""
        return [(name, shard.classes) for shard in self.shards]

    def read(self, stored: Checkpoint, name: str) -> None:
        for shard, part in zip(self.shards, self.parts, strict=True):
            fill(shard, part, stored.read(name, shard.classes))


def fill(shard: Shard, part: Array, chunks: Chunks) -> None:
    """Write host rows, given by class, to an array of the shard's size."""
    for rows, array in chunks:
        shaped = array.reshape(len(rows), *part.shape[1:])
        shard.ops.upload(shaped, part[as_slice(rows, shard.classes.start)])


def lost_margin(trained_with: str | None, options: Options) -> str | None:
    """Why the head must refuse calls after a load, if it must. It still serves to read weights."""
    if trained_with is None or options.margin is not None:
        return None
    fault = (
        f"these weights were trained with {trained_with}, which normalises them and the "
        "embeddings, so this head without a margin would predict other classes: make it with that "
        "margin. To use them all the same, call head.set_weight(head.get_weight())"
    )
    warnings.warn(fault, stacklevel=2)
    return fault


@dataclass
class SamplingState:
    """The seed, and how many training calls have used it."""

    seed: int
    calls: int = 0

    def next_key(self) -> int:
        """For the next training call's sample."""
        self.calls += 1
        digest = hashlib.sha256(f"{self.seed} {self.calls}".encode()).digest()
        return int.from_bytes(digest[:7], "little")


@dataclass
class ClassMatrix:
    """Every process calls each method."""

    options: Options
    shards: Sequence[Shard]
    team: Team
    sampling: SamplingState
    # The margin's running values, on the first shard's device.
    margin_state: Array = None

    def arrays(self) -> dict[str, ShardedArray]:
        names = ["weight", "bias"] if self.options.bias else ["weight"]
        parts = {name: [getattr(shard, name) for shard in self.shards] for name in names}
        return {n: ShardedArray(self.options.num_classes, self.shards, parts[n]) for n in names}

    def _array(self, name: str) -> ShardedArray:
        if name not in self.arrays():
            raise ValueError(f"this head was made without a {name}")
        return self.arrays()[name]

    def get(self, name: str) -> np.ndarray:
        return self._array(name).get(self.team)

    def set(self, name: str, value: Any) -> None:
        array = self._array(name)
        array.set(raise_on_all_ranks(self.team, lambda: host_array(name, value, array.shape)))

    def save(self, directory: PathLike) -> None:
        tables = {name: array.table() for name, array in self.arrays().items()}
        if state := self.options.margin_state:
            running = self.shards[0].ops.host(self.margin_state)
            tables[state.name] = Table.whole(running, mine=self.team.rank == 0)
        values = {"seed": self.sampling.seed, "training_calls": self.sampling.calls}
        margin = {"margin": repr(self.options.margin)} if self.options.margin else {}
        checkpoint.save(directory, "head", tables, values | margin, self.team)

    def load(self, directory: PathLike, allow_fewer_classes: bool = False) -> str | None:
        """Nothing changes on any process unless every needed file is whole. See `lost_margin`."""
        stored = raise_on_all_ranks(self.team, lambda: self._open(directory, allow_fewer_classes))
        fault = lost_margin(stored.values.get("margin"), self.options)
        self._read(stored)
        return fault

    def _open(self, directory: PathLike, allow_fewer_classes: bool) -> Checkpoint:
        stored, arrays = Checkpoint(directory, "head"), self.arrays()
        if ("bias" in stored.shapes) != ("bias" in arrays):
            theirs, ours = ("a", "none") if "bias" in stored.shapes else ("no", "one")
            raise ValueError(f"{stored.path} has {theirs} bias, and this head has {ours}")
        for name, array in arrays.items():
            shape = stored.shapes.get(name, (0,))
            fewer = 0 < shape[0] < array.shape[0] and shape[1:] == array.shape[1:]
            if shape != array.shape and not (fewer and allow_fewer_classes):
                hint = ": pass allow_fewer_classes=True to fill the first classes" if fewer else ""
                raise ValueError(
                    f"{stored.path} has a {name} of shape {shape}, and this head's is "
                    f"{array.shape}{hint}"
                )
        wanted = [item for name, array in arrays.items() for item in array.wanted(name)]
        if state := self.options.margin_state:
            wanted.append((state.name, range(len(state.initial))))
        stored.verify(wanted)
        return stored

    def _read(self, stored: Checkpoint) -> None:
        for name, array in self.arrays().items():
            array.read(stored, name)
        if (state := self.options.margin_state) and state.name in stored.shapes:
            self.shards[0].ops.upload(stored.whole(state.name), self.margin_state)
        self.sampling.calls = stored.values.get("training_calls", 0)
        if self.options.seed is None:
            self.sampling.seed = stored.values.get("seed", self.sampling.seed)
