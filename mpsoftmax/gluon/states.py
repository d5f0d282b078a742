"""A trainer's optimizer state as a checkpoint that loads on any number of devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, PathLike, Table
from mpsoftmax.core.matrix import ShardedArray
from mpsoftmax.core.team import Team, raise_on_all_ranks
from mpsoftmax.gluon import states_file
from mpsoftmax.gluon.parameter import ShardParameter
from mpsoftmax.gluon.replica_updater import ReplicaUpdater
from mpsoftmax.gluon.updater import ShardUpdater, leaves

_KIND = "trainer"
# Attributes that change as training goes: of the optimizer, and of AMP's loss scaler.
_RATES = ("lr", "cur_lr")
_SCALER = ("_loss_scale", "_next_loss_scale", "_unskipped")


@dataclass
class OptimizerStates:
    """Arrays are named by position, since Gluon's own names depend on what else a process made."""

    optimizer: Any
    replicated: list[Any]
    replicas: ReplicaUpdater
    shards: ShardUpdater
    scaler: Any
    team: Team

    def save(self, path: PathLike) -> None:
        if self.team.size == 1 and states_file.wants_file(Path(path), _KIND):
            with states_file.packed(Path(path), _KIND) as directory:
                self._save(directory)
        else:
            self._save(path)

    def load(self, path: PathLike) -> None:
        with ExitStack() as stack:
            unpacking = states_file.unpacked(Path(path))
            self._load(raise_on_all_ranks(self.team, lambda: stack.enter_context(unpacking)))

    def _save(self, directory: PathLike) -> None:
        optimizer = self.optimizer
        tables = {name: array.table() for name, array in self._sharded().items()}
        for name, copies in self._replicas().items():
            tables[name] = Table(copies[0].shape, [] if self.team.rank else _whole(copies[0]))
        values = {
            "optimizer": type(optimizer).__name__,
            "num_update": optimizer.num_update,
            "counts": {name: self._count(p, index) for name, p, index in self._owners()},
            "rates": _numbers(optimizer, _RATES),
            "loss_scaler": _numbers(self.scaler, _SCALER),
        }
        checkpoint.save(directory, _KIND, tables, values, self.team)

    def _load(self, directory: PathLike) -> None:
        """Nothing changes on any process unless every needed file is whole."""
        optimizer, sharded, replicas = self.optimizer, self._sharded(), self._replicas()
        stored = raise_on_all_ranks(self.team, lambda: self._open(directory, sharded, replicas))
        for name, array in sharded.items():
            array.read(stored, name)
        for name, copies in replicas.items():
            whole = stored.whole(name)
            for copy in copies:
                copy[:] = whole
        values = stored.values
        for name, parameter, index in self._owners():
            for ctx in parameter.list_ctx():
                optimizer._set_current_context(ctx.device_id)
                optimizer._index_update_count[index] = values["counts"].get(name, 0)
        optimizer.num_update = values["num_update"]
        if hasattr(optimizer, "cur_lr"):
            optimizer.cur_lr = None
        _restore(optimizer, _RATES, values["rates"])
        _restore(self.scaler, _SCALER, values["loss_scaler"])

    def _open(
        self, directory: PathLike, sharded: dict[str, ShardedArray], replicas: dict[str, list[Any]]
    ) -> Checkpoint:
        stored = Checkpoint(directory, _KIND)
        self._check(stored, sharded | {name: copies[0] for name, copies in replicas.items()})
        wanted = [item for name, array in sharded.items() for item in array.wanted(name)]
        stored.verify(wanted + [(name, range(len(copies[0]))) for name, copies in replicas.items()])
        return stored

    def _check(self, stored: Checkpoint, arrays: dict[str, Any]) -> None:
        for name in ("num_update", "counts", "rates", "loss_scaler"):
            value = stored.values.get(name)
            table = {name: value} if name == "num_update" else value
            if not isinstance(table, dict) or not all(
                isinstance(number, int | float) for number in table.values()
            ):
                raise ValueError(f"{stored.path} is damaged: its {name} is {value!r}")
        theirs, ours = stored.values.get("optimizer"), type(self.optimizer).__name__
        if theirs != ours:
            raise ValueError(f"{stored.path} holds the state of {theirs}, not of {ours}")
        for name in sorted(arrays.keys() | stored.shapes.keys()):
            shape = arrays[name].shape if name in arrays else None
            if stored.shapes.get(name) != shape:
                raise ValueError(
                    f"{stored.path} is of another model or optimizer setting: its {name} has shape "
                    f"{stored.shapes.get(name)}, and this trainer's has {shape}"
                )

    def _count(self, parameter: Any, index: int) -> int:
        counts = self.optimizer._all_index_update_counts.get(parameter.list_ctx()[0].device_id, {})
        return int(counts.get(index, self.optimizer.begin_num_update))

    def _owners(self) -> Iterator[tuple[str, Any, int]]:
        """Each trainable parameter with its stored name and its index in the optimizer."""
        for index, parameter in enumerate(self.replicated):
            if parameter.grad_req != "null":
                yield f"replica{index}", parameter, index
        stores = list(dict.fromkeys(parameter.store for parameter in self.shards.indices))
        for parameter, index in self.shards.indices.items():
            if parameter.grad_req != "null":
                yield (
                    f"head{stores.index(parameter.store)}.{parameter.role}",
                    parameter,
                    index,
                )

    def _sharded(self) -> dict[str, ShardedArray]:
        parts, classes = defaultdict(list), {}
        for name, parameter, _ in self._owners():
            if isinstance(parameter, ShardParameter):
                for number, leaf in enumerate(leaves(self.shards.state(parameter))):
                    parts[f"{name}.{number}"].append((parameter.holder.shard, leaf))
                    classes[f"{name}.{number}"] = parameter.store.options.num_classes
        return {name: ShardedArray(classes[name], *zip(*pairs)) for name, pairs in parts.items()}

    def _replicas(self) -> dict[str, list[Any]]:
        """Each device's copy of each state array."""
        copies = defaultdict(list)
        for name, parameter, _ in self._owners():
            if isinstance(parameter, ShardParameter):
                continue
            for state in self.replicas.states(parameter):
                for number, leaf in enumerate(leaves(state)):
                    copies[f"{name}.{number}"].append(leaf)
        return copies


def _numbers(owner: Any, names: tuple[str, ...]) -> dict[str, float]:
    values = {name.lstrip("_"): getattr(owner, name, None) for name in names}
    return {name: float(value) for name, value in values.items() if value is not None}


def _restore(owner: Any, names: tuple[str, ...], stored: dict[str, float]) -> None:
    for name in names:
        if hasattr(owner, name) and name.lstrip("_") in stored:
            setattr(owner, name, stored[name.lstrip("_")])


def _whole(array: Any) -> checkpoint.Chunks:
    yield range(len(array)), array.asnumpy()
