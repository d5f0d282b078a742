"""The class matrix as a whole: reading, writing, saving and loading across shards and processes."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mpsoftmax.core.checkpoint import Checkpoint, PathLike
from mpsoftmax.core.checks import host_array
from mpsoftmax.core.named_arrays import (
    NamedArrays,
    ShardedArray,
    WholeArray,
    load_arrays,
    save_arrays,
)
from mpsoftmax.core.ops import Array
from mpsoftmax.core.options import Options
from mpsoftmax.core.shard import Shard
from mpsoftmax.core.team import Team, raise_on_all_ranks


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

    def _running_values(self) -> dict[str, WholeArray]:
        if (state := self.options.margin_state) is None:
            return {}
        ops, array = self.shards[0].ops, self.margin_state
        moves = (partial(ops.host, array), lambda host: ops.upload(host, array))
        return {state.name: WholeArray((len(state.initial),), *moves)}

    def save(self, directory: PathLike) -> None:
        values = {"seed": self.sampling.seed, "training_calls": self.sampling.calls}
        margin = {"margin": repr(self.options.margin)} if self.options.margin else {}
        arrays: NamedArrays = {**self.arrays(), **self._running_values()}
        save_arrays(directory, "head", self.team, arrays, values | margin)

    def load(self, directory: PathLike, allow_fewer_classes: bool = False) -> str | None:
        """Nothing changes on any process unless every needed file is whole. See `lost_margin`."""
        fault = None

        def arrays_for(stored: Checkpoint) -> NamedArrays:
            nonlocal fault
            arrays = self._arrays_for(allow_fewer_classes, stored)
            # Its warning may have been made an error, so it comes before any change.
            fault = lost_margin(stored.values.get("margin"), self.options)
            return arrays

        values = load_arrays(directory, "head", self.team, arrays_for)
        self.sampling.calls = values.get("training_calls", 0)
        if self.options.seed is None:
            self.sampling.seed = values.get("seed", self.sampling.seed)
        return fault

    def _arrays_for(self, allow_fewer_classes: bool, stored: Checkpoint) -> NamedArrays:
        arrays = self.arrays()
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
            arrays[name] = replace(array, num_classes=shape[0])
        running = {name: a for name, a in self._running_values().items() if name in stored.shapes}
        return {**arrays, **running}
