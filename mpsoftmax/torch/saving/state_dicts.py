"""The state dicts of a head and of its optimizers: they give this rank's rows, and take all."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mpsoftmax.core.matrix import warn_of_a_lost_margin
from mpsoftmax.torch import compat
from mpsoftmax.torch.saving.state_tensors import ClassRange, Rows, ShardRows, ShardSummary
from mpsoftmax.torch.state import HeadState, heads

StateDict = dict[str, Any]

_rows: weakref.WeakKeyDictionary[HeadState, Rows] = weakref.WeakKeyDictionary()
_watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def mark(head: HeadState, state: StateDict, prefix: str) -> None:
    """Make the head's entries say which part of it they are."""
    rows, seed, calls = rows_of(head), head.sampling.seed, head.sampling.calls
    for name, _ in head.module().named_parameters(recurse=False) if not rows.are_all else ():
        state[prefix + name] = ShardRows.of(state[prefix + name], rows=rows)
    record = torch.tensor([0, rows.num_classes, seed % 2**63, calls], device="cpu")
    key = prefix + "class_range"
    state[key] = ClassRange.of(state[key], rows=rows, record=record)
    # Modules keep their versions there, and `torch.save` stores it.
    if (metadata := getattr(state, "_metadata", {}).get(prefix[:-1])) is not None:
        metadata["sampling"] = [seed, calls]
        metadata["margin"] = head.options.margin and repr(head.options.margin)


def fit(head: HeadState, state: StateDict, prefix: str, metadata: dict[str, Any]) -> None:
    """Before a load: cut a whole head down to this rank's rows, and go on with its sampling."""
    rows, sampling = rows_of(head), metadata.get("sampling")
    if (stored := state.get(prefix + "class_range")) is not None:
        numbers = (stored.record if isinstance(stored, ClassRange) else stored).tolist()
        mine = [rows.classes.start, rows.classes.stop]
        if numbers[:2] not in (mine, [0, rows.num_classes]):
            raise ValueError(
                f"the state dict holds classes {numbers[:2]}, and this rank holds {mine}: "
                "use head.save and head.load to change the number of ranks"
            )
        state[prefix + "class_range"] = torch.tensor(mine, device=stored.device)
        sampling = numbers[2:] or sampling
    for name, _ in head.module().named_parameters(recurse=False):
        if prefix + name in state:
            state[prefix + name] = rows.take(state[prefix + name])
    warn_of_a_lost_margin(metadata.get("margin"), head.options)
    if sampling and prefix + "weight" in state:
        seed, head.sampling.calls = sampling
        if head.options.seed is None:
            head.sampling.seed = seed


def watch(optimizer: Optimizer) -> None:
    """Give the optimizer's state dicts the same two habits, for the shards that it trains."""
    # Accelerate's and Lightning's wrappers take their state dicts from the one inside.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if optimizer not in _watched and compat.takes_hooks(optimizer):
        _watched.add(optimizer)
        optimizer.register_state_dict_post_hook(_mark_states)
        optimizer.register_load_state_dict_pre_hook(_fit_states)
    for parameter, rows in _shards().items():
        if parameter in optimizer.state:
            state = optimizer.state[parameter]
            state.update({key: rows.take(value) for key, value in state.items()})


def rows_of(head: HeadState) -> Rows:
    if head not in _rows or _rows[head].classes != head.classes:
        _rows[head] = Rows(head.classes, head.options.num_classes)
    return _rows[head]


def _shards() -> dict[Tensor, Rows]:
    sharded = [head for head in list(heads.values()) if head.ranks.size > 1 and head.own]
    return {parameter: rows_of(head) for head in sharded for parameter in head.parameters}


def _shard_states(optimizer: Optimizer, state: StateDict) -> Iterator[tuple[Any, Tensor, Rows]]:
    """For each shard that has an entry in the state dict: its key, its parameter and its rows."""
    shards = _shards()
    for group, stored in zip(optimizer.param_groups, state["param_groups"]):
        for parameter, key in zip(group["params"], stored["params"]):
            if parameter in shards and key in state["state"]:
                yield key, parameter, shards[parameter]


def _mark_states(optimizer: Optimizer, state: StateDict) -> None:
    for key, parameter, rows in _shard_states(optimizer, state):
        # The entry is the optimizer's own dict.
        entry = state["state"][key] = dict(state["state"][key])
        for name, value in entry.items():
            if isinstance(value, Tensor) and value.ndim:
                kind = ShardRows if value.shape == parameter.shape else ShardSummary
                entry[name] = kind.of(value, rows=rows)


def _fit_states(optimizer: Optimizer, state: StateDict) -> StateDict:
    fitted = {
        key: {name: rows.take(value) for name, value in state["state"][key].items()}
        for key, _, rows in _shard_states(optimizer, state)
    }
    return state | {"state": state["state"] | fitted}
