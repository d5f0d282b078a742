"""The state dicts of a head and of its optimizers. They stand for all classes, on every rank."""

from __future__ import annotations

import copy
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from mpsoftmax.core.matrix import lost_margin
from mpsoftmax.core.partition import as_slice
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed import drift
from mpsoftmax.torch.saving.entries import ClassRange, ShardSummary, WholeRows
from mpsoftmax.torch.state import HeadState, heads_of

StateDict = dict[str, Any]
_RANGE = "class_range"
_LEAN_WAYS = "save with head.save and save_optimizer, or with torch.distributed.checkpoint"

# For each optimizer, its name in the ledger of each sharded head that it trains.
watched: weakref.WeakKeyDictionary[Optimizer, dict[HeadState, int]] = weakref.WeakKeyDictionary()


def local_state_dict(module_or_optimizer: torch.nn.Module | Optimizer) -> StateDict:
    """Its `state_dict()` with only this rank's rows, for a file that only this rank can load."""
    state = module_or_optimizer.state_dict()
    if isinstance(module_or_optimizer, torch.nn.Module):
        state.update({key: _local(value) for key, value in state.items()})
        return state
    for key, values in state["state"].items():
        parts = [value.classes for value in values.values() if isinstance(value, WholeRows)]
        state["state"][key] = {name: _local(value) for name, value in values.items()}
        state["state"][key] |= own_rows_tag(parts[0]) if parts else {}
    return state


def own_rows_tag(classes: range) -> StateDict:
    """Beside a parameter's optimizer state, it says whose rows these are."""
    return {_RANGE: [classes.start, classes.stop]}


def _local(value: Any) -> Any:
    if isinstance(value, ClassRange):
        return torch.tensor([value.classes.start, value.classes.stop], device=value.device)
    return value.local if isinstance(value, WholeRows) else value


def _lack_of_room(size: int) -> str | None:
    if size <= (free := psutil.virtual_memory().available):
        return None
    return f"{size / 2**30:.1f} GiB, and this host has {free / 2**30:.1f} GiB free: {_LEAN_WAYS}"


def warn_unless_the_whole_fits(head: HeadState) -> None:
    """Now, and not after the run. An optimizer's file may have two arrays of the weight's size."""
    if lack := _lack_of_room(3 * head.parameters[0][0].nbytes * head.options.num_classes):
        text = f"all rows of the head take, with an optimizer's state_dict(), up to {lack}"
        warnings.warn(text, stacklevel=2)


def _whole_rows(
    head: HeadState, rows: Tensor, place: int, optimizer: Any = None, name: str | None = None
) -> WholeRows:
    """Of the parameter at this place, or of the state that an optimizer keeps for it by `name`."""
    ledger, total = head.ledger, head.options.num_classes
    assert ledger is not None
    key = (ledger.name, None if optimizer is None else watched[optimizer][head], place, name)

    def fetch(local: Tensor) -> Tensor:
        live = ledger.find(key)
        if head.in_users_graph:
            raise RuntimeError(f"the replays of your CUDA graph cannot be counted: {_LEAN_WAYS}")
        if live is not None and live.untyped_storage() is not local.untyped_storage():
            raise RuntimeError("the head has moved or loaded since this state dict was taken")
        if lack := _lack_of_room(local[0].nbytes * total):
            raise MemoryError(f"all rows of the head take {lack}")
        return ledger.server.fetch(key, local, total)

    # On the meta device, a parameter has all rows.
    entry = WholeRows(rows[: len(head.classes)], head.classes, total, fetch, lambda: ledger.stamp)
    entry.owners = (head.module(), optimizer)
    return entry


def mark(head: HeadState, state: StateDict, prefix: str) -> None:
    """Make the head's entries stand for all classes."""
    options, seed, calls = head.options, head.sampling.seed, head.sampling.calls
    for place, name in enumerate(("weight", "bias")) if head.ranks.size > 1 else ():
        if prefix + name in state:
            state[prefix + name] = _whole_rows(head, state[prefix + name], place)
    # The sign tells of a margin in files that keep only tensors. Old ones would lack a new key.
    stop = -options.num_classes if options.margin else options.num_classes
    record = torch.tensor([0, stop, seed % 2**63, calls], device="cpu")
    everything = record[:2].to(state[prefix + _RANGE].device, copy=True)
    state[prefix + _RANGE] = ClassRange.of(everything, record, head.classes)
    # Modules keep their versions there, and `torch.save` stores it.
    if (metadata := compat.metadata_of(state).get(prefix[:-1])) is not None:
        metadata.update(sampling=[seed, calls], margin=options.margin and repr(options.margin))


def own_rows(head: HeadState, value: Any) -> Any:
    """Of an array that has every class. Other values pass."""
    if isinstance(value, WholeRows):
        return value.local if value.classes == head.classes else own_rows(head, value.whole())
    whole = isinstance(value, Tensor) and value.shape[:1] == (head.options.num_classes,)
    # A view would keep the whole array alive.
    return (
        value.detach()[as_slice(head.classes)].clone() if whole and head.ranks.size > 1 else value
    )


def _require_own(head: HeadState, stored: list[int], what: str) -> None:
    if stored != (mine := [head.classes.start, head.classes.stop]):
        raise ValueError(
            f"{what} holds classes {stored}, and this rank holds {mine}. A file of one rank's rows "
            "loads only on the same rank of as many ranks"
        )


def _numbers(class_range: Tensor) -> list[int]:
    return (class_range.record if isinstance(class_range, ClassRange) else class_range).tolist()


def check_margin(head: HeadState, class_range: Tensor | None, named: str | None = None) -> None:
    """When weights are loaded with this `class_range`, and perhaps their margin's name."""
    marked = class_range is not None and not class_range.is_meta and _numbers(class_range)[1] < 0
    head.lost_margin = lost_margin(named or ("a margin" if marked else None), head.options)


def fit(head: HeadState, state: StateDict, prefix: str, metadata: dict[str, Any]) -> None:
    """Before a load: cut a whole head down to this rank's rows, and go on with its sampling."""
    sampling, weight = metadata.get("sampling"), state.get(prefix + "weight")
    stored = state.get(prefix + _RANGE)
    if weight is not None:
        check_margin(head, stored, metadata.get("margin"))
    if stored is not None:
        numbers = _numbers(stored)
        # Averaging whole state dicts may have rounded the second number.
        if numbers[0] or (weight is not None and len(weight) != head.options.num_classes):
            _require_own(head, numbers[:2], "the state dict")
        mine = [head.classes.start, head.classes.stop]
        state[prefix + _RANGE] = torch.tensor(mine, device=stored.device)
        sampling = numbers[2:] or sampling
    for key in {prefix + "weight", prefix + "bias"} & state.keys():
        state[key] = own_rows(head, state[key])
        if head.sharded and state[key].untyped_storage().nbytes() > state[key].nbytes:
            state[key] = state[key].clone()
    if sampling and weight is not None:
        seed, head.sampling.calls = sampling
        if head.options.seed is None:
            head.sampling.seed = seed


def watch(optimizer: Optimizer) -> None:
    """Register hooks that make its sharded state whole on saving, and slice that on loading.

    Every rank calls it. It also slices a whole state that was loaded before.
    """
    # Accelerate's and Lightning's wrappers take their state dicts from the one inside.
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if not compat.takes_hooks(optimizer):
        return
    if optimizer not in watched:
        watched[optimizer] = {}
        optimizer.register_state_dict_post_hook(_mark_states)
        optimizer.register_load_state_dict_pre_hook(_fit_states)
        optimizer.register_load_state_dict_post_hook(note_step)
    for head in heads_of(optimizer):
        if head.ledger is not None and head not in watched[optimizer]:
            for parameter in (p for p in head.parameters if p in optimizer.state):
                optimizer.state[parameter] = _fitted(head, parameter, optimizer.state[parameter])
            name = watched[optimizer][head] = head.ledger.child_name(is_copy=False)
            head.ledger.optimizers[name] = optimizer.state
            head.ledger.server.release_after(optimizer, head.ledger.optimizers, name)


def note_step(optimizer: Optimizer, *_: Any) -> None:
    """After a step or a load, which replaces the optimizer's `state`."""
    for head, name in watched.get(optimizer, {}).items():
        if head.ledger is not None and head.ledger.parameters:
            head.ledger.optimizers[name] = optimizer.state
            head.ledger.note_step()


def _shard_states(optimizer: Optimizer, state: StateDict) -> Iterator[tuple[Any, HeadState, int]]:
    """For each of the heads' entries in the state dict: its key, its head and its place there."""
    places = {own: (head, n) for head in heads_of(optimizer) for n, own in enumerate(head.own)}
    for group, stored in zip(optimizer.param_groups, state["param_groups"]):
        for parameter, key in zip(group["params"], stored["params"]):
            if id(parameter) in places and key in state["state"]:
                yield key, *places[id(parameter)]


def _mark_states(optimizer: Optimizer, state: StateDict) -> None:
    for key, head, place in _shard_states(optimizer, state):
        if head.ranks.size == 1 or head not in watched[optimizer]:
            continue
        # The entry is the optimizer's own dict.
        entry = state["state"][key] = dict(state["state"][key])
        for name, value in entry.items():
            if isinstance(value, Tensor) and value.shape == head.parameters[place].shape:
                entry[name] = _whole_rows(head, value, place, optimizer, name)
            elif isinstance(value, Tensor) and value.ndim:
                entry[name] = ShardSummary(value, head.classes, len(value))


def _fit_states(optimizer: Optimizer, state: StateDict) -> StateDict:
    fitted = {
        key: _fitted(head, head.parameters[place], state["state"][key])
        for key, head, place in _shard_states(optimizer, state)
    }
    return state | {"state": state["state"] | fitted}


def _fitted(head: HeadState, parameter: Tensor, values: StateDict) -> StateDict:
    """One parameter's optimizer state for this rank, from a whole one or from its own."""
    values, total = copy.copy(values), head.options.num_classes
    arrays = [
        v for v in values.values() if type(v) is Tensor and v.shape[1:] == parameter.shape[1:]
    ]
    parts = [array for array in arrays if array.ndim and len(array) not in (1, total)]
    if _RANGE in values:
        _require_own(head, list(values.pop(_RANGE)), "the optimizer's state")
    # Release 0.2.0 did not say whose rows a state has, but two ranks' are never the same.
    elif parts and (len(parts[0]) != len(head.classes) or drift.is_another_ranks(head, parts)):
        raise ValueError(
            f"this optimizer state has {len(parts[0])} of the head's {total} rows, and they are "
            "another rank's: each rank must load the file that it saved"
        )
    return {name: own_rows(head, value) for name, value in values.items()}
