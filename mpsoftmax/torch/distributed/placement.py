"""Checks that the wrappers around a head treat it as what it is: a shard, or a whole copy."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed import drift
from mpsoftmax.torch.distributed.collectives import Ranks
from mpsoftmax.torch.saving import state_dicts
from mpsoftmax.torch.saving.state_dicts import Head

# Training calls between two comparisons of what the ranks should hold alike.
COMPARE_EVERY = 50
_KEEP_SHARDED = "call mpsoftmax.torch.keep_sharded(model)"


def _nothing() -> None:
    """A weak reference to no object."""


class Placement:
    """What surrounds one head. A copy of the head starts with a new one."""

    def __init__(self, head: Head) -> None:
        # The model that `keep_sharded` was given.
        self.model: Callable[[], Module | None] = _nothing
        # The DDP that replicates the head, and why that is an error if it is one.
        self._replicator: Callable[[], Module | None] = _nothing
        self._fault = ""
        self._checked_range: tuple[int, int] | None = None
        self._calls = 0
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        state_dicts.heads.add(head)
        _watch_wrapping()
        if isinstance(head._ranks, Ranks):
            _watch_steps()

    def wrapped_by(self, ddp: DistributedDataParallel, head: Head, name: str) -> None:
        size, ranks = head._ranks.size, ddp.process_group.size()
        label = f"the head {name!r}" if name else "the head"
        if f"{name}.weight".lstrip(".") not in ddp.parameters_to_ignore:
            self._replicator = weakref.ref(ddp)
            if size > 1 and ranks > 1 and _overlap(ddp.process_group, head.process_group):
                self._fault = _overwritten(label)
                # With shards of two sizes DDP is about to fail, without saying why.
                if head.num_classes % size:
                    raise ValueError(self._fault)
        elif size != ranks and self.model() is not None:
            raise ValueError(
                f"{label} is sharded over {size} ranks, and DistributedDataParallel spans {ranks}, "
                "so nothing would keep the head's copies alike: give both the same process group"
            )

    def check(self, head: Head) -> None:
        """Before any call. DDP would overwrite every shard with rank 0's."""
        if self._fault:
            raise ValueError(self._fault)
        if not isinstance(head._ranks, Ranks):
            return
        class_range = head.class_range
        seen = (id(class_range), class_range._version)
        if seen != self._checked_range and class_range[0] != head._classes.start:
            raise ValueError(_overwritten("the head"))
        self._checked_range = seen

    def check_training(self, head: Head, deferring: bool) -> None:
        """In each call that trains the head, once its ranks have agreed on it."""
        self._calls += 1
        due = self._calls == 2 or self._calls % COMPARE_EVERY == 0
        if (model := self.model()) is not None:
            _refuse_torch_clipping(head.weight, deferring)
            if due and head._ranks.size > 1:
                drift.compare_trunks(model, head._ranks)
        if deferring and self._replicator() is not None:
            raise ValueError(
                "DistributedDataParallel waits for the head's gradient, which ShardSGD and "
                f"ShardAdamW never store: {_KEEP_SHARDED} before wrapping it (in Lightning, use "
                "ShardedHeadStrategy)"
            )
        if not _is_whole_on_each_rank(head):
            return
        _watch_steps()
        if deferring or (self._calls == 2 and self._differs(head.weight)):
            raise ValueError(_left_whole())

    def before_step(self, head: Head, optimizer: Optimizer) -> None:
        if optimizer in self._optimizers or not _trains(optimizer, head):
            return
        if head._ranks.size > 1 and hasattr(optimizer, "consolidate_state_dict"):
            raise ValueError(
                f"{type(optimizer).__name__} would overwrite the head's shards with one rank's: "
                "train the head with an optimizer of its own"
            )
        if _is_whole_on_each_rank(head):
            if head.weight.grad is None:
                return
            if self._differs(head.weight, head.weight.grad):
                raise ValueError(_left_whole())
        state_dicts.watch(optimizer)
        self._optimizers.add(optimizer)

    def _differs(self, *tensors: Tensor) -> bool:
        """The program may average a whole head's gradient by itself, so only the values tell."""
        return self._replicator() is None and drift.differs_on_another_rank(tensors)


def _overlap(a: dist.ProcessGroup, b: dist.ProcessGroup) -> bool:
    """Whether they share another rank than this. If not, DDP joins copies of the same shard."""
    return len({*dist.get_process_group_ranks(a)} & {*dist.get_process_group_ranks(b)}) > 1


def _is_whole_on_each_rank(head: Head) -> bool:
    """Whether it was made for the default group before that existed."""
    alone = not isinstance(head._ranks, Ranks)
    return alone and head._follows_default_group and _world_size() > 1


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _trains(optimizer: Optimizer, head: Head) -> bool:
    own = {id(parameter) for parameter in head._own_parameters()}
    return any(id(p) in own for group in optimizer.param_groups for p in group["params"])


def _overwritten(label: str) -> str:
    return (
        f"DistributedDataParallel takes the shards of {label} for copies, so they are overwritten "
        f"with rank 0's: {_KEEP_SHARDED} before wrapping it (in Lightning, use "
        "ShardedHeadStrategy), or keep the head outside DistributedDataParallel"
    )


def _left_whole() -> str:
    return (
        f"the head was made before the process group, so each of the {_world_size()} ranks has a "
        "whole copy, and the copies would train apart: make it after init_process_group, or "
        f"{_KEEP_SHARDED} then (in Lightning, use ShardedHeadStrategy). For a head that belongs "
        "to one rank, pass a process_group of that rank alone"
    )


def refuse_dtensor(value: Any) -> None:
    """FSDP2 replaces a module's parameters with these."""
    if isinstance(value, Tensor) and compat.is_dtensor(value):
        raise ValueError(
            "the head shards itself, and FSDP would mix up its shards: pass "
            "ignored_params=set(head.parameters()) to fully_shard, or keep the head outside"
        )


class _UnclippableWeight(Parameter):
    """Its gradient is not stored, and PyTorch's clipping would pass over it without a word."""

    @property
    def grad(self) -> Tensor | None:
        gradient = Tensor.grad.__get__(self)  # type: ignore[union-attr]
        if gradient is None and "clip_grad" in compat.caller():
            raise ValueError(
                "ShardSGD and ShardAdamW do not store the head's gradient, so PyTorch cannot clip "
                "it: use mpsoftmax.torch.clip_grad_norm_(model, max_norm), or leave the head's "
                "parameters out"
            )
        return gradient

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        Tensor.grad.__set__(self, gradient)  # type: ignore[union-attr]

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        twin = super().__deepcopy__(memo)
        twin.__class__ = Parameter
        return twin


def _refuse_torch_clipping(weight: Tensor, refuse: bool) -> None:
    # Only while it defers: torch.optim takes its slow path for a subclass.
    if type(weight) in (Parameter, _UnclippableWeight):
        weight.__class__ = _UnclippableWeight if refuse else Parameter


@cache
def _watch_wrapping() -> None:
    """DDP does not tell a module that it has been wrapped."""

    def hook(parent: Module, _: str, child: Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None:
            for name, module in child.named_modules():
                if module in state_dicts.heads:
                    head: Head = module
                    head._placement.wrapped_by(parent, head, name)

    register_module_module_registration_hook(hook)


@cache
def _watch_steps() -> None:
    """A head cannot know who holds its weight. Only programs of several ranks get this hook."""

    @torch.compiler.disable
    def check(optimizer: Optimizer) -> None:
        for head in list(state_dicts.heads):
            head._placement.before_step(head, optimizer)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if not getattr(optimizer, "_knows_its_head", False):
            check(optimizer)

    register_optimizer_step_pre_hook(hook)
