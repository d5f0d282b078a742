"""An optimizer's state as a checkpoint that loads on any number of ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.core import checkpoint
from mpsoftmax.core.checkpoint import Checkpoint, PathLike, Table
from mpsoftmax.core.matrix import ShardedArray
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.torch import compat
from mpsoftmax.torch.modules import Modules, as_one_model, ranks_beside, trained_by
from mpsoftmax.torch.saving import migrations, state_dicts
from mpsoftmax.torch.state import heads_in

_KIND = "optimizer"
# The rest of a parameter group says how this machine runs the optimizer, and is not stored.
_LOCAL_KEYS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}


def save_optimizer(modules: Modules, optimizer: torch.optim.Optimizer, directory: PathLike) -> None:
    """Write the state and settings of an optimizer that trains some of `modules`' parameters.

    Every rank calls it, and writes its own rows of the heads' state. Rank 0 writes the rest.
    """
    states = _States(modules, optimizer)
    team = states.ranks.named("save_optimizer")
    tables, values = raise_on_all_ranks(team, states.describe)
    checkpoint.save(directory, _KIND, tables, values, team)


def load_optimizer(modules: Modules, optimizer: torch.optim.Optimizer, directory: PathLike) -> None:
    """Read what `save_optimizer` wrote on any number of ranks. Every rank calls it.

    Nothing changes on any rank unless every needed file is whole.
    """
    states = _States(modules, optimizer)
    team = states.ranks.named("load_optimizer")
    states.read(*raise_on_all_ranks(team, lambda: states.open(directory)))


def to_host(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, which float32 holds exactly."""
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


class _States:
    """A table is named by its parameter's place in the optimizer and its key: `0.exp_avg`."""

    def __init__(self, modules: Modules, optimizer: torch.optim.Optimizer) -> None:
        model = as_one_model(modules)
        heads = list(heads_in(model).values())
        self.ranks, self._optimizer = ranks_beside(heads), optimizer
        self._kind = type(optimizer).__name__
        self._parameters = trained_by(model, optimizer)
        for name, parameter in self._parameters:
            if compat.is_dtensor(parameter):
                raise ValueError(
                    f"{name} is sharded by FSDP: store this optimizer with "
                    "torch.distributed.checkpoint"
                )
        self._heads = {id(p): head for head in heads for p in head.parameters}

    def _sharded(self, parameter: Tensor, value: Tensor) -> ShardedArray | None:
        if id(parameter) not in self._heads or value.ndim == 0:
            return None
        if value.shape != parameter.shape:
            raise ValueError(
                f"{self._kind} keeps a {tuple(value.shape)} state for a {tuple(parameter.shape)} "
                "shard, which has no meaning on other ranks: save its local_state_dict on each"
            )
        head = self._heads[id(parameter)]
        return ShardedArray(head.options.num_classes, head.matrix().shards, [value])

    def _whole_shapes(self) -> list[list[int]]:
        return [list((self._sharded(p, p) or p).shape) for _, p in self._parameters]

    def describe(self) -> tuple[dict[str, Table], dict[str, Any]]:
        tables, entries = {}, []
        for place, (_, parameter) in enumerate(self._parameters):
            entry = {}
            for key, value in self._optimizer.state.get(parameter, {}).items():
                if not isinstance(value, Tensor):
                    entry[key] = {"value": self._plain(key, value)}
                    continue
                entry[key] = {"shape": list(value.shape)}
                if array := self._sharded(parameter, value):
                    entry[key] = {"shape": list(array.shape)}
                    tables[f"{place}.{key}"] = array.table()
                else:
                    tables[f"{place}.{key}"] = Table((value.numel(),), self._replica(value))
            entries.append(entry)
        groups = [
            {key: self._plain(key, value) for key, value in group.items() if key not in _LOCAL_KEYS}
            for group in self._optimizer.param_groups
        ]
        values = {"optimizer": self._kind, "parameters": self._whole_shapes()}
        return tables, {**values, "state": entries, "groups": groups}

    def _replica(self, value: Tensor) -> Iterator[tuple[range, np.ndarray]]:
        if self.ranks.rank == 0:
            yield range(value.numel()), to_host(value.to_dense()).reshape(-1)

    def _plain(self, key: str, value: Any) -> Any:
        if isinstance(value, tuple) or (key == "betas" and isinstance(value, list)):
            return [self._plain(key, item) for item in value]
        if isinstance(value, Tensor | np.generic) and value.ndim == 0:
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"{self._kind}'s {key} is a {type(value).__name__}, which cannot be stored")

    def open(self, directory: PathLike) -> tuple[Checkpoint, list[dict[str, Any]]]:
        """The checked checkpoint, and the parameter groups that it gives."""
        stored, ours = Checkpoint(directory, _KIND), self._whole_shapes()
        values, groups = stored.values, self._optimizer.state_dict()["param_groups"]
        if missing := {"optimizer", "parameters", "state", "groups"} - values.keys():
            raise ValueError(f"{stored.path} is damaged: it lacks {', '.join(sorted(missing))}")
        if values["optimizer"] != self._kind:
            raise ValueError(
                f"{stored.path} holds the state of {values['optimizer']}, not of {self._kind}"
            )
        migrations.saved_optimizer(values, len(ours))
        theirs = len(values["parameters"]), len(values["groups"])
        if theirs != (len(ours), len(groups)):
            raise ValueError(
                f"{stored.path} has {theirs[0]} parameters in {theirs[1]} groups, and this "
                f"optimizer has {len(ours)} in {len(groups)}"
            )
        wanted = []
        for place, (name, parameter) in enumerate(self._parameters):
            if values["parameters"][place] != ours[place]:
                raise ValueError(
                    f"{stored.path} is of another model: {name} has shape "
                    f"{values['parameters'][place]} there, and {ours[place]} here"
                )
            for key, entry in values["state"][place].items():
                if "shape" in entry:
                    array = self._sharded(parameter, parameter) if entry["shape"] else None
                    table = f"{place}.{key}"
                    wanted += array.wanted(table) if array else [(table, range(2**62))]
        stored.verify(wanted)
        for group, settings in zip(groups, values["groups"]):
            group.update({key: _like(group.get(key), value) for key, value in settings.items()})
        return stored, groups

    def read(self, stored: Checkpoint, groups: list[dict[str, Any]]) -> None:
        state = {
            place: {key: self._value(stored, place, key) for key in entries}
            for place, entries in enumerate(stored.values["state"])
            if entries
        }
        for place, values in state.items():
            if head := self._heads.get(id(self._parameters[place][1])):
                values.update(state_dicts.own_rows_tag(head.classes))
        state_dicts.watch(self._optimizer)
        self._optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _value(self, stored: Checkpoint, place: int, key: str) -> Any:
        entry, table = stored.values["state"][place][key], f"{place}.{key}"
        if "value" in entry:
            return entry["value"]
        parameter, shape = self._parameters[place][1], entry["shape"]
        if not shape or shape != stored.values["parameters"][place]:
            return torch.from_numpy(stored.whole(table)).reshape(shape)
        # Reusing the old state saves its memory. Fused optimizers need the parameter's layout.
        value = self._optimizer.state.get(parameter, {}).get(key)
        if not isinstance(value, Tensor) or value.is_sparse:
            value = torch.empty_like(parameter)
        if array := self._sharded(parameter, value):
            array.read(stored, table)
        else:
            value.copy_(torch.from_numpy(stored.whole(table)).reshape(shape))
        return value


def _like(present: Any, value: Any) -> Any:
    """A stored setting in the type that the optimizer uses for it."""
    if isinstance(value, list):
        slots = present if isinstance(present, tuple) else [None] * len(value)
        return tuple(map(_like, slots, value))
    return torch.full_like(present, value) if isinstance(present, Tensor) else value
