"""Checks that the wrappers around a head treat it as what it is: a shard, or a whole copy."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed import drift
from mpsoftmax.torch.distributed.collectives import share_other_ranks
from mpsoftmax.torch.saving import state_dicts
from mpsoftmax.torch.state import HeadState, heads_in, heads_of

# Training calls between two comparisons of what the ranks should hold alike.
COMPARE_EVERY = 50
_KEEP_SHARDED = "call mpsoftmax.torch.keep_sharded(model)"

placements: weakref.WeakKeyDictionary[HeadState, Placement] = weakref.WeakKeyDictionary()
step_hooks: list[Any] = []
_checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()


class Placement:
    """What surrounds one head. A copy of the head starts with a new one."""

    def __init__(self, head: HeadState) -> None:
        # The model that `keep_sharded` was given.
        self.model: Callable[[], Module | None] = lambda: None
        # The DDP that replicates the head, and why that is an error if it is one.
        self._replicator: Callable[[], Module | None] = lambda: None
        self._fault = ""
        self._checked: tuple[int, ...] = ()
        self._first_sample: list[float] | None = None
        self.calls = 0
        placements[head] = self
        _watch_wrapping()
        if head.sharded:
            watch_steps()

    def wrapped_by(self, ddp: DistributedDataParallel, head: HeadState, name: str) -> None:
        size, ranks = head.ranks.size, ddp.process_group.size()
        label = f"the head {name!r}" if name else "the head"
        if f"{name}.weight".lstrip(".") not in ddp.parameters_to_ignore:
            self._replicator = weakref.ref(ddp)
            if share_other_ranks(head.ranks, ddp.process_group):
                self._fault = _overwritten(label)
                # With shards of two sizes DDP is about to fail, without saying why.
                if head.options.num_classes % size:
                    raise ValueError(self._fault)
        elif size != ranks and self.model() is not None:
            raise ValueError(
                f"{label} is sharded over {size} ranks, and DistributedDataParallel spans {ranks}, "
                "so nothing would keep the head's copies alike: give both the same process group"
            )

    def check(self, head: HeadState) -> None:
        """Before any call. DDP would overwrite every shard with rank 0's."""
        if fault := self._fault or head.lost_margin:
            raise ValueError(fault)
        if not head.sharded:
            return
        module = head.module()
        class_range, memory = module.class_range, module.weight.untyped_storage()
        seen = (id(class_range), compat.version(class_range), id(memory))
        if seen != self._checked:
            _refuse_flattening(head, head.parameters)
            if class_range[0] != head.classes.start:
                raise ValueError(_overwritten("the head"))
            self._checked = seen

    def check_training(self, head: HeadState) -> None:
        """In each call that trains the head, once its ranks have agreed on it."""
        self.calls += 1
        if self.calls == 1 and head.ranks.size > 1 and head.ranks.rank == 0:
            state_dicts.warn_unless_the_whole_fits(head)
        due = self.calls <= 2 or self.calls % COMPARE_EVERY == 0
        # `fixed_batch` promises a step that waits for nothing, unless DDP waits anyway.
        if due and head.ranks.size > 1 and (self.model() is not None or not head.fixed_batch):
            self._first_sample = drift.compare_shards(head, self._first_sample)
            if self.calls > 1 and (model := self.model()) is not None:
                drift.compare_trunks(model, head.ranks)
        if _is_whole_on_each_rank(head):
            watch_steps()
            if self.calls == 2:
                self._require_alike(head.parameters[0])

    def check_optimizer(self, head: HeadState, optimizer: Optimizer) -> bool:
        """Before its first step. The result says whether the check was complete."""
        if head.ranks.size > 1 and hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"{type(optimizer).__name__} would overwrite the head's shards with one rank's: "
                "train the head with an optimizer of its own"
            )
        if head.ranks.size > 1:
            _check_rows_are_independent(optimizer)
        if _is_whole_on_each_rank(head):
            if (weight := head.parameters[0]).grad is None:
                return False
            self._require_alike(weight, weight.grad)
        return True

    def _require_alike(self, *tensors: Tensor) -> None:
        """The program may average a whole head's gradient by itself, so only the values tell."""
        if self._replicator() is None and not all(drift.ranks_agree(tensors, dist.group.WORLD)):
            raise ValueError(
                f"the head was made before the process group, so each of the {_world_size()} ranks "
                "has a whole copy, and the copies would train apart: make it after "
                f"init_process_group, or {_KEEP_SHARDED} then (in Lightning, use "
                "ShardedHeadStrategy). For a head that belongs to one rank, pass a process_group "
                "of that rank alone"
            )


def _check_rows_are_independent(optimizer: Optimizer) -> None:
    kinds, name = {kind.__name__ for kind in type(optimizer).__mro__}, type(optimizer).__name__
    if "LBFGS" in kinds:
        raise ValueError(
            f"{name} would take its step from this rank's shard of the head alone, so the ranks' "
            "trunks would drift apart: use another optimizer, or one rank"
        )
    if kinds & {"Adafactor", "Muon"}:
        text = f"{name} takes each shard of the head for a matrix of its own"
        warnings.warn(f"{text}, so its result depends on the number of ranks", stacklevel=2)


def _is_whole_on_each_rank(head: HeadState) -> bool:
    """Whether it was made for the default group before that existed."""
    return head.ranks.size == 1 and head.follows_default_group and _world_size() > 1


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _overwritten(label: str) -> str:
    return (
        f"DistributedDataParallel takes the shards of {label} for copies, so they are overwritten "
        f"with rank 0's: {_KEEP_SHARDED} before wrapping it (in Lightning, use "
        "ShardedHeadStrategy), or keep the head outside DistributedDataParallel"
    )


def refuse_replacement(value: Any) -> None:
    """FSDP puts its own tensors in place of a module's parameters."""
    if not isinstance(value, Tensor):
        return
    if compat.is_dtensor(value):
        raise ValueError(
            "the head shards itself, and FSDP would mix up its shards: pass "
            "ignored_params=set(head.parameters()) to fully_shard, or keep the head outside"
        )
    if compat.is_flattened_by_fsdp(value):
        raise ValueError(
            "the head shards itself, and FullyShardedDataParallel would mix up its shards: pass "
            "ignored_states=[head], or keep the head outside"
        )


def _refuse_flattening(head: HeadState, parameters: list[Tensor]) -> None:
    for parameter in parameters:
        flattened = parameter.untyped_storage().nbytes() > parameter.nbytes
        if hasattr(parameter, "ds_id") or (flattened and head.owns(parameters)):
            raise ValueError(
                "DeepSpeed, or another tool that flattens parameters, has taken over the head's. "
                "It would take the shards for copies, and mix them up: keep the head outside it"
            )
        if len(parameter) != len(head.classes):
            raise ValueError(
                f"the head has been given a parameter of {len(parameter)} rows, and this rank "
                f"holds {len(head.classes)} classes: use set_weight or load_state_dict"
            )


@cache
def _watch_wrapping() -> None:
    """DDP does not tell a module that it has been wrapped."""

    def hook(parent: Module, _: str, child: Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            for name, head in heads_in(child).items():
                placements[head].wrapped_by(parent, head, name)

    register_module_module_registration_hook(hook)


def check_optimizer(optimizer: Optimizer) -> None:
    """Before each step. Only the first does any work."""
    if optimizer not in _checked and (heads := heads_of(optimizer)):
        if all(placements[head].check_optimizer(head, optimizer) for head in heads):
            _checked.add(optimizer)
        state_dicts.watch(optimizer)


@cache
def watch_steps() -> None:
    """A head cannot know who holds its weight. Only programs of several ranks get these hooks."""
    hook_other_optimizers(register_optimizer_step_pre_hook, check_optimizer)
    hook_other_optimizers(register_optimizer_step_post_hook, state_dicts.note_step)


def hook_other_optimizers(register: Callable[..., Any], hook: Callable[[Optimizer], None]) -> None:
    """Not the Shard optimizers, whose step is quicker without hooks and calls what it needs."""
    eager = torch.compiler.disable(hook)
    step_hooks.append(register(lambda o, *_: None if hasattr(o, "knows_its_heads") else eager(o)))
