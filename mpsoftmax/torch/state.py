"""What a head shares with its gradient, its optimizers and the code around it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mpsoftmax.core.matrix import ClassMatrix, SamplingState
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import shard_ranges
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.choice import engine_name, make_shard
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.collectives import OneRank, Ranks
from mpsoftmax.torch.saving.row_server import Ledger, ledger_for
from mpsoftmax.torch.step.device_checks import LaterChecks
from mpsoftmax.torch.step.graphs import Replay

# Every head in this process, by its module. An optimizer or a wrapper knows only that.
heads: weakref.WeakKeyDictionary[torch.nn.Module, HeadState] = weakref.WeakKeyDictionary()


class WatchedParameter(torch.nn.Parameter):
    """Counts writes through `.data` too, which an ordinary parameter's version misses.

    `gradient.py` gives it a `grad` that knows whether it is a shard's.
    """

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        # A move is no write. One rank may move its model to the CPU before it saves.
        if value is not self and value.device == self.device:
            increment_version(self)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]


compat.allow_foreach(WatchedParameter)


@dataclass(eq=False)
class Deferral:
    """A head's Shard optimizers hold this. While it lives, the head's gradient is not stored."""

    optimizers: weakref.WeakSet[torch.optim.Optimizer] = field(default_factory=weakref.WeakSet)
    # How many arrays of the weight's size an optimizer's state takes.
    state_copies: int = 0
    forward_replay: Replay[Any] = field(default_factory=Replay)
    backward_replay: Replay[Any] = field(default_factory=lambda: Replay(1, multiplies=False))
    # The graphs' results belong to one call, until the weight has another version than this.
    replayed_at: tuple[int, int] | None = None


class HeadState:
    """It does not keep the module alive, since the parameters' gradients hold it."""

    ledger: Ledger | None
    # The error for any call, while the weights are of a margin that this head lacks.
    lost_margin: str | None = None

    def __init__(
        self,
        module: torch.nn.Module,
        options: Options,
        ranks: Ranks | OneRank,
        sampling: SamplingState,
        fixed_batch: bool,
        follows_default_group: bool,
        name: int | None = None,
    ) -> None:
        self.module: Any = weakref.ref(module)
        self.options, self.ranks, self.sampling = options, ranks, sampling
        self.fixed_batch, self.follows_default_group = fixed_batch, follows_default_group
        self.later_checks, self.in_users_graph = LaterChecks(), False
        # Gradients that are not stored, and whether one had to be since the last step.
        self.unstored: weakref.WeakSet[Any] = weakref.WeakSet()
        self.elements_needed = self.warned_of_storing = False
        # What the weight's gradient last left for the bias's, and which passes that sums.
        self.bias_gradient: tuple[Any, Tensor | None] = (None, None)
        self._deferral: Any = lambda: None
        self._shard: Shard | None = None
        # The ids of the module's own parameters.
        self.own: list[int] = []
        self._open_ledger(name)
        heads[module] = self

    def _open_ledger(self, name: int | None = None) -> None:
        """The name is the same on every rank. A new head's follows from the meetings so far."""
        self.name, self.ledger, self.sharded = 0, None, isinstance(self.ranks, Ranks)
        if isinstance(self.ranks, Ranks):
            self.name = self.ranks.hosts.listener.meetings if name is None else name
            self.ledger = ledger_for(self.ranks, self.module(), self.name)
            self.ledger.runs_ahead = self.fixed_batch

    def note_step(self) -> None:
        """After a write that every rank makes, each in its own way."""
        if self.ledger is not None:
            self.ledger.note_step()

    @property
    def classes(self) -> range:
        return shard_ranges(self.options.num_classes, self.ranks.size)[self.ranks.rank]

    @property
    def parameters(self) -> list[Tensor]:
        """The weight, and the bias if there is one. `functional_call` lends the head others."""
        module = self.module()
        return [module.weight, module.bias] if self.options.bias else [module.weight]

    @property
    def margin_state(self) -> Tensor | None:
        state = self.options.margin_state
        return self.module().get_buffer(state.name) if state else None

    @property
    def shared_settings(self) -> dict[str, Any]:
        own = {"reduction": self.module().reduction, "fixed_batch": self.fixed_batch}
        return self.options.shared_settings | own

    def owns(self, parameters: Sequence[Tensor]) -> bool:
        return list(map(id, parameters)) == self.own

    def adopt_parameters(self) -> None:
        """The module has new ones. Shard optimizers take them over, and keep their state."""
        parameters, deferral = self.parameters, self._deferral()
        successors, self.own = dict(zip(self.own, parameters)), list(map(id, parameters))
        if self.ledger is not None and list(map(id, self.ledger.parameters)) != self.own:
            self.ledger.parameters = parameters
            self.note_step()
        if self._shard is not None and self._shard.weight.device != parameters[0].device:
            self._shard = None
        for optimizer in deferral.optimizers if deferral else ():
            for trained in (group["params"] for group in optimizer.param_groups):
                for place, old in enumerate(trained):
                    trained[place] = successors.get(id(old), old)
                    if old in optimizer.state:
                        optimizer.state[trained[place]] = optimizer.state.pop(old)
        for parameter in parameters if deferral or self.sharded else ():
            if type(parameter) is torch.nn.Parameter:
                parameter.__class__ = WatchedParameter

    def shrink_meta_parameters(self) -> None:
        """On the meta device they have all rows, since loaders compare shapes with a file's."""
        for parameter in self.parameters:
            if parameter.is_meta and len(parameter) != len(self.classes):
                parameter.data = parameter.detach()[: len(self.classes)].clone()

    def defer(self, optimizer: torch.optim.Optimizer, state_copies: int) -> Deferral:
        deferral = self._deferral() or Deferral()
        self._deferral, deferral.state_copies = weakref.ref(deferral), state_copies
        deferral.optimizers.add(optimizer)
        self.adopt_parameters()
        return deferral

    def deferral_for(self, parameters: Sequence[Tensor]) -> Deferral | None:
        return self._deferral() if self.owns(parameters) else None

    def end_step(self) -> None:
        self.elements_needed, self.bias_gradient = False, (None, None)
        self.later_checks.end_step()

    def gather_number(self, call: str, number: Tensor) -> Tensor:
        """Every rank's scalar, on its device."""
        if isinstance(self.ranks, OneRank):
            return number.reshape(1)
        if not self.fixed_batch:
            self.ranks.hosts.start_meeting(call, [])()
        return self.ranks.gather_number(number)

    def shard(self, parameters: Sequence[Tensor]) -> Shard:
        """The engine, pointed at these parameters."""
        weight, dtype, shard = parameters[0], self.options.weight_dtype, self._shard
        if weight.dtype != getattr(torch, dtype) or not weight.is_contiguous():
            raise TypeError(f"the head's weight must stay contiguous {dtype}, not {weight.dtype}")
        if shard is None or shard.weight.device != weight.device:
            engine = engine_name(self.options.engine, weight.device)
            shard = self._shard = make_shard(engine, weight.device, self.classes, self.options)
            operand_copy_of(shard).watch_writes = compat.watch_writes
        if self.in_users_graph:  # Its replays leave no trace.
            operand_copy_of(shard).watch_writes = None
        if (deferral := self._deferral()) is not None:
            shard.budget.copies_to_come = deferral.state_copies
        return _bind(shard, parameters)

    def forget_operand_copy(self) -> None:
        if self._shard is not None:
            operand_copy_of(self._shard).forget()

    def move_to(self, ranks: Ranks, arrays: list[Tensor]) -> None:
        """Hold other classes from now on, in the same parameters and for the same optimizers."""
        self.ranks, self._shard = ranks, None
        self._open_ledger()
        for parameter, array in zip(self.parameters, arrays, strict=True):
            parameter.grad, parameter.data = None, array
        self.module().class_range.copy_(torch.tensor([self.classes.start, self.classes.stop]))
        self.adopt_parameters()

    def matrix(self, call: str = "") -> ClassMatrix:
        # A native shard, since weights may be read and written where the engine cannot run.
        parameters = self.parameters
        shard = make_shard("native", parameters[0].device, self.classes, self.options)
        shards = [_bind(shard, parameters)]
        team = self.ranks.named(call)
        return ClassMatrix(self.options, shards, team, self.sampling, self.margin_state)


def _bind(shard: Shard, parameters: Sequence[Tensor]) -> Shard:
    shard.weight = parameters[0].detach()
    shard.bias = parameters[1].detach() if len(parameters) > 1 else None
    return shard


def heads_in(model: torch.nn.Module) -> dict[str, HeadState]:
    """By name. A head that the model holds twice is there twice."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: heads[module] for name, module in modules if module in heads}


def heads_of(optimizer: torch.optim.Optimizer) -> list[HeadState]:
    trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return [head for head in list(heads.values()) if trained.intersection(head.own)]
