"""An optimizer's state as a checkpoint that loads on any number of ranks."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.core.checkpoint import Checkpoint, PathLike
from mpsoftmax.core.named_arrays import (
    NamedArrays,
    ShardedArray,
    WholeArray,
    load_arrays,
    save_arrays,
)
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
    save_arrays(directory, _KIND, team, *raise_on_all_ranks(team, states.describe))


def load_optimizer(modules: Modules, optimizer: torch.optim.Optimizer, directory: PathLike) -> None:
    """Read what `save_optimizer` wrote on any number of ranks. Every rank calls it.

    Nothing changes on any rank unless every needed file is whole.
    """
    states = _States(modules, optimizer)
    state: dict[int, Any] = {}
    team = states.ranks.named("load_optimizer")
    # Before there is room for the state, since a Shard optimizer makes zeros for one that it lacks.
    groups = raise_on_all_ranks(team, lambda: optimizer.state_dict()["param_groups"])
    state_dicts.watch(optimizer)
    values = load_arrays(directory, _KIND, team, partial(states.arrays_for, state))
    for group, settings in zip(groups, values["groups"]):
        group.update({key: _like(group.get(key), value) for key, value in settings.items()})
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def to_host(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, which float32 holds exactly."""
    tensor = tensor.detach()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).cpu().numpy()


class _States:
    """An array is named by its parameter's place in the optimizer and its key: `0.exp_avg`."""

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

    def _array(self, parameter: Tensor, state: dict[str, Any], key: str) -> Any:
        """A tensor of this parameter's state, which is stored flat unless it is a shard's."""
        value = state[key]

        def assign(host: np.ndarray) -> None:
            loaded = torch.from_numpy(host).reshape(value.shape)
            state[key] = loaded if value.is_meta else value.copy_(loaded)

        flat = WholeArray((value.numel(),), lambda: to_host(value.to_dense()).ravel(), assign)
        return self._sharded(parameter, value) or flat

    def describe(self) -> tuple[NamedArrays, dict[str, Any]]:
        arrays, entries = {}, []
        for place, (_, parameter) in enumerate(self._parameters):
            state, entry = self._optimizer.state.get(parameter, {}), {}
            for key, value in state.items():
                if isinstance(value, Tensor):
                    array = arrays[f"{place}.{key}"] = self._array(parameter, state, key)
                    whole = array if isinstance(array, ShardedArray) else value
                    entry[key] = {"shape": list(whole.shape)}
                else:
                    entry[key] = {"value": self._plain(key, value)}
            entries.append(entry)
        groups = [
            {key: self._plain(key, value) for key, value in group.items() if key not in _LOCAL_KEYS}
            for group in self._optimizer.param_groups
        ]
        values = {"optimizer": self._kind, "parameters": self._whole_shapes()}
        return arrays, {**values, "state": entries, "groups": groups}

    def _plain(self, key: str, value: Any) -> Any:
        if isinstance(value, tuple) or (key == "betas" and isinstance(value, list)):
            return [self._plain(key, item) for item in value]
        if isinstance(value, Tensor | np.generic) and value.ndim == 0:
            return value.item()
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(f"{self._kind}'s {key} is a {type(value).__name__}, which cannot be stored")

    def arrays_for(self, state: dict[int, Any], stored: Checkpoint) -> NamedArrays:
        """Also makes `state` an optimizer's, with room for the stored arrays."""
        self._check(stored)
        arrays = {}
        for place, (_, parameter) in enumerate(self._parameters):
            for key, entry in stored.values["state"][place].items():
                own = state.setdefault(place, {})
                if "value" in entry:
                    own[key] = entry["value"]
                    continue
                own[key] = torch.empty(entry["shape"], device="meta")
                if entry["shape"] and entry["shape"] == stored.values["parameters"][place]:
                    own[key] = self._room(parameter, key)
                arrays[f"{place}.{key}"] = self._array(parameter, own, key)
            if place in state and (head := self._heads.get(id(parameter))):
                state[place].update(state_dicts.own_rows_tag(head.classes))
        return arrays

    def _room(self, parameter: Tensor, key: str) -> Tensor:
        """Reusing the old state saves its memory. Fused optimizers need the parameter's layout."""
        old = self._optimizer.state.get(parameter, {}).get(key)
        return old if isinstance(old, Tensor) and not old.is_sparse else torch.empty_like(parameter)

    def _check(self, stored: Checkpoint) -> None:
        values, ours, groups = stored.values, self._whole_shapes(), self._optimizer.param_groups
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
        for place, (name, _) in enumerate(self._parameters):
            if values["parameters"][place] != ours[place]:
                raise ValueError(
                    f"{stored.path} is of another model: {name} has shape "
                    f"{values['parameters'][place]} there, and {ours[place]} here"
                )


def _like(present: Any, value: Any) -> Any:
    """A stored setting in the type that the optimizer uses for it."""
    if isinstance(value, list):
        slots = present if isinstance(present, tuple) else [None] * len(value)
        return tuple(map(_like, slots, value))
    return torch.full_like(present, value) if isinstance(present, Tensor) else value
