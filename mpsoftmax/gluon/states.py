"""A trainer's optimizer state as a checkpoint that loads on any number of devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, PathLike, Table
from mpsoftmax.core.matrix import ShardedArray
from mpsoftmax.gluon.parameter import ShardParameter
from mpsoftmax.gluon.updater import ShardUpdater, leaves

_KIND = "trainer"


@dataclass
class OptimizerStates:
    """Arrays are named by position, since Gluon's own names depend on what else a process made."""

    optimizer: Any
    replicated: list[Any]
    updaters: list[Any]
    shards: ShardUpdater

    def save(self, directory: PathLike) -> None:
        tables = {name: array.table() for name, array in self._sharded().items()}
        for name, copies in self._replicas().items():
            tables[name] = Table(copies[0].shape, _whole(copies[0]))
        counts = {name: self._counts(p).get(index, 0) for name, p, index in self._owners()}
        values = {
            "optimizer": type(self.optimizer).__name__,
            "num_update": self.optimizer.num_update,
            "lr": None if self.optimizer.lr is None else float(self.optimizer.lr),
            "m_schedule": getattr(self.optimizer, "m_schedule", None),
            "counts": counts,
        }
        checkpoint.save(directory, _KIND, tables, values)

    def load(self, directory: PathLike) -> None:
        stored, sharded, replicas = Checkpoint(directory, _KIND), self._sharded(), self._replicas()
        self._check(stored, {**sharded, **{name: copies[0] for name, copies in replicas.items()}})
        stored.verify()
        for name, array in sharded.items():
            array.read(stored, name)
        for name, copies in replicas.items():
            whole = stored.whole(name)
            for copy in copies:
                copy[:] = whole
        for name, parameter, index in self._owners():
            for ctx in parameter.list_ctx():
                self.optimizer._set_current_context(ctx.device_id)
                self.optimizer._index_update_count[index] = stored.values["counts"].get(name, 0)
        self.optimizer.num_update = stored.values["num_update"]
        for name in ("lr", "m_schedule"):
            if stored.values[name] is not None:
                setattr(self.optimizer, name, stored.values[name])

    def _check(self, stored: Checkpoint, arrays: dict[str, Any]) -> None:
        missing = {"optimizer", "num_update", "lr", "m_schedule", "counts"} - stored.values.keys()
        if missing:
            raise ValueError(f"{stored.path} is damaged: it lacks {', '.join(sorted(missing))}")
        theirs, ours = stored.values["optimizer"], type(self.optimizer).__name__
        if theirs != ours:
            raise ValueError(f"{stored.path} holds the state of {theirs}, not of {ours}")
        for name in sorted(arrays.keys() | stored.shapes.keys()):
            shape = arrays[name].shape if name in arrays else None
            if stored.shapes.get(name) != shape:
                raise ValueError(
                    f"{stored.path} is of another model or optimizer setting: its {name} has shape "
                    f"{stored.shapes.get(name)}, and this trainer's has {shape}"
                )

    def _counts(self, parameter: Any) -> dict[int, int]:
        return self.optimizer._all_index_update_counts.get(parameter.list_ctx()[0].device_id, {})

    def _owners(self) -> Iterator[tuple[str, Any, int]]:
        """Each trainable parameter with its stored name and its index in the optimizer."""
        for index, parameter in enumerate(self.replicated):
            if parameter.grad_req != "null":
                yield f"replica{index}", parameter, index
        stores = list(dict.fromkeys(piece.store for piece in self.shards.pieces))
        for parameter, index in self.shards.indices.items():
            if parameter.grad_req != "null":
                yield (
                    f"head{stores.index(parameter.piece.store)}.{parameter.role}",
                    parameter,
                    index,
                )

    def _sharded(self) -> dict[str, ShardedArray]:
        parts = defaultdict(list)
        for name, parameter, _ in self._owners():
            if isinstance(parameter, ShardParameter):
                for number, leaf in enumerate(leaves(self.shards.state(parameter))):
                    parts[f"{name}.{number}"].append((parameter.piece.shard, leaf))
        return {name: ShardedArray(*zip(*pairs, strict=True)) for name, pairs in parts.items()}

    def _replicas(self) -> dict[str, list[Any]]:
        """Each device's copy of each state array."""
        copies = defaultdict(list)
        for name, parameter, index in self._owners():
            if isinstance(parameter, ShardParameter):
                continue
            for updater, weight in zip(self.updaters, parameter.list_data(), strict=True):
                if index not in updater.states:
                    updater.states[index] = self.optimizer.create_state_multi_precision(
                        index, weight
                    )
                    updater.states_synced[index] = True
                for number, leaf in enumerate(leaves(updater.states[index])):
                    copies[f"{name}.{number}"].append(leaf)
        return copies


def _whole(array: Any) -> checkpoint.Chunks:
    yield range(len(array)), array.asnumpy()
