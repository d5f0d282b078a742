"""A trainer's optimizer state as a checkpoint that loads on any number of devices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mpsoftmax.core.checkpoint import Checkpoint, PathLike
from mpsoftmax.core.named_arrays import (
    NamedArrays,
    ShardedArray,
    WholeArray,
    load_arrays,
    require_shape,
    save_arrays,
)
from mpsoftmax.core.team import Team, raise_on_all_ranks
from mpsoftmax.gluon import states_file
from mpsoftmax.gluon.parameter import ShardParameter
from mpsoftmax.gluon.replica_updater import ReplicaUpdater
from mpsoftmax.gluon.updater import ShardUpdater, leaves

_KIND = "trainer"
# Attributes that change as training goes: of the optimizer, and of AMP's loss scaler.
_RATES = ("lr", "cur_lr")
_SCALER = ("_loss_scale", "_next_loss_scale", "_unskipped")


class _Slot(NamedTuple):
    name: str  # in the checkpoint, which a head's shards share
    parameter: Any
    place: int  # its index in the optimizer
    updater: ReplicaUpdater | ShardUpdater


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
        optimizer, slots = self.optimizer, self._slots()
        kept = [s for s in slots if s.parameter.grad_req != "null" or s.updater.knows(s.parameter)]
        values = {
            "optimizer": type(optimizer).__name__,
            "num_update": optimizer.num_update,
            "counts": {slot.name: self._count(slot) for slot in kept},
            "frozen": sorted({slot.name for slot in slots} - {slot.name for slot in kept}),
            "rates": _numbers(optimizer, _RATES),
            "loss_scaler": _numbers(self.scaler, _SCALER),
        }
        save_arrays(directory, _KIND, self.team, self._arrays(kept), values)

    def _load(self, directory: PathLike) -> None:
        optimizer = self.optimizer
        values = load_arrays(directory, _KIND, self.team, self._checked_arrays)
        for name, parameter, index, updater in self._slots():
            if name not in values["counts"]:
                updater.reset(parameter)
                for counts in optimizer._all_index_update_counts.values():
                    counts.pop(index, None)
                continue
            for ctx in parameter.list_ctx():
                optimizer._set_current_context(ctx.device_id)
                optimizer._index_update_count[index] = values["counts"][name]
        optimizer.num_update = values["num_update"]
        if hasattr(optimizer, "cur_lr"):
            optimizer.cur_lr = None
        _restore(optimizer, _RATES, values["rates"])
        _restore(self.scaler, _SCALER, values["loss_scaler"])

    def _checked_arrays(self, stored: Checkpoint) -> NamedArrays:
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
        # A layer may be frozen now and not then, or the reverse.
        counted, frozen = stored.values["counts"], stored.values.get("frozen", [])
        if not isinstance(frozen, list):
            raise ValueError(f"{stored.path} is damaged: its frozen is {frozen!r}")
        slots = [slot for slot in self._slots() if slot.name not in frozen]
        arrays = self._arrays(
            [slot for slot in slots if slot.name in counted or slot.parameter.grad_req != "null"]
        )
        for name in sorted(stored.shapes.keys() - arrays.keys()):
            require_shape(stored, name, None)
        return arrays

    def _count(self, slot: _Slot) -> int:
        device = slot.parameter.list_ctx()[0].device_id
        counts = self.optimizer._all_index_update_counts.get(device, {})
        return int(counts.get(slot.place, self.optimizer.begin_num_update))

    def _slots(self) -> list[_Slot]:
        slots = [_Slot(f"replica{n}", p, n, self.replicas) for n, p in enumerate(self.replicated)]
        stores = list(dict.fromkeys(parameter.store for parameter in self.shards.indices))
        return slots + [
            _Slot(f"head{stores.index(p.store)}.{p.role}", p, index, self.shards)
            for p, index in self.shards.indices.items()
        ]

    def _arrays(self, slots: Sequence[_Slot]) -> NamedArrays:
        """A state's arrays, each from all shards or with every device's copy."""
        parts, copies, classes = defaultdict(list), defaultdict(list), {}
        for name, parameter, *_ in slots:
            if isinstance(parameter, ShardParameter):
                for number, leaf in enumerate(leaves(self.shards.state(parameter))):
                    parts[f"{name}.{number}"].append((parameter.holder.shard, leaf))
                    classes[f"{name}.{number}"] = parameter.store.options.num_classes
                continue
            for state in self.replicas.states(parameter):
                for number, leaf in enumerate(leaves(state)):
                    copies[f"{name}.{number}"].append(leaf)
        sharded = {name: ShardedArray(classes[name], *zip(*pairs)) for name, pairs in parts.items()}
        return {**sharded, **{name: _replicated(arrays) for name, arrays in copies.items()}}


def _numbers(owner: Any, names: tuple[str, ...]) -> dict[str, float]:
    values = {name.lstrip("_"): getattr(owner, name, None) for name in names}
    return {name: float(value) for name, value in values.items() if value is not None}


def _restore(owner: Any, names: tuple[str, ...], stored: dict[str, float]) -> None:
    for name in names:
        if hasattr(owner, name) and name.lstrip("_") in stored:
            setattr(owner, name, stored[name.lstrip("_")])


def _replicated(copies: list[Any]) -> WholeArray:
    def assign(values: np.ndarray) -> None:
        for copy in copies:
            copy[:] = values

    return WholeArray(copies[0].shape, copies[0].asnumpy, assign)
