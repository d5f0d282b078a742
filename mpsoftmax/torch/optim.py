"""Optimizers that update a head a block at a time, without storing its gradient."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.adamw import adamw
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.sgd import sgd

from mpsoftmax.core.checks import real_number
from mpsoftmax.core.ops import as_rows
from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.engines.rounding import NoiseKey
from mpsoftmax.engines.tensor_updates import SGD, AdamW, TensorUpdate
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed import placement
from mpsoftmax.torch.gradient import value_of
from mpsoftmax.torch.saving import migrations, state_dicts
from mpsoftmax.torch.state import Deferral, HeadState, heads_of
from mpsoftmax.torch.step import graphs
from mpsoftmax.torch.step.gradient_value import GradientValue, store_gradients

Trained = torch.nn.Module | Iterable[Tensor] | Iterable[dict[str, Any]]
Group = dict[str, Any]
_BLOCK_ELEMENTS = 2**24
# Of PyTorch's optimizers. A parameter group or a loaded state can bring them.
_MISSING_OPTIONS = ("maximize", "dampening", "amsgrad")

_shard_optimizers: weakref.WeakSet[_ShardOptimizer] = weakref.WeakSet()
_sharing: weakref.WeakKeyDictionary[torch.optim.Optimizer, _Shared] = weakref.WeakKeyDictionary()


class _Shared(NamedTuple):
    """What holds a parameter of another optimizer, as long as that has so many groups."""

    groups: int
    optimizers: weakref.WeakSet[_ShardOptimizer]
    heads: weakref.WeakSet[HeadState]


class _Step(NamedTuple):
    """How the weight or the bias steps."""

    gradient: GradientValue
    rule: SGD | AdamW
    state: list[Tensor]
    # The number of steps so far, if AdamW's corrections or stochastic rounding need it.
    steps: Tensor | None


class _Head(NamedTuple):
    module: torch.nn.Module
    deferral: Deferral
    replay: graphs.Replay[None]


class _ShardOptimizer(torch.optim.Optimizer):
    # GradScaler then hands over its scale and overflow flag, and does not wait for the GPU.
    _step_supports_amp_scaling = True
    knows_its_heads = True
    # At the last step of these parameters: each head's number of calls, and the optimizer's name.
    _last_step: tuple[list[int], str] = ([], "")

    def __init__(self, trained: Trained, defaults: Group) -> None:
        lr = defaults["lr"]
        real_number("lr", lr.item() if isinstance(lr, Tensor) and lr.ndim == 0 else lr, 0)
        real_number("weight_decay", defaults["weight_decay"], 0)
        self._heads: dict[HeadState, _Head] = {}
        super().__init__(
            trained.parameters() if isinstance(trained, torch.nn.Module) else trained, defaults
        )
        if not self._heads:
            raise TypeError(
                f"{type(self).__name__} was given no ShardedSoftmaxHead, nor the parameters of "
                "one: use a torch.optim optimizer"
            )

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._find_heads()

    def _find_heads(self) -> None:
        copies = 2 if "betas" in self.defaults else int(self.defaults["momentum"] > 0)
        for head in heads_of(self):
            if head not in self._heads:
                self._heads[head] = _Head(head.module(), head.defer(self, copies), graphs.Replay())
        state_dicts.watch(self)
        if self._heads:
            _shard_optimizers.add(self)
            _sharing.clear()
            _watch_other_optimizers()

    def __getstate__(self) -> dict[str, Any]:
        """A copy trains a copy of the head."""
        heads = [(entry.module, head.ranks) for head, entry in self._heads.items()]
        return super().__getstate__() | {"heads": heads}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` comes through here too, without the heads.
        state = migrations.pickled_optimizer(state)
        super().__setstate__({key: value for key, value in state.items() if key != "heads"})
        if "heads" in state:
            self._heads = {}
            self._find_heads()

    def state_dict(self) -> dict[str, Any]:
        """Before a first step it has zeros, since a distributed load fills only what is there."""
        trained = [(p, group) for group in self.param_groups for p in group["params"]]
        new = [(p, group) for p, group in trained if p.requires_grad and not self.state.get(p)]
        for parameter, group in new:
            self._rule(parameter, group)
        state = super().state_dict()
        for parameter, _ in new:
            self.state.pop(parameter, None)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["state"] and any(head.parameters[0].is_meta for head in self._heads):
            raise ValueError(
                f"{type(self).__name__}'s state would be lost on the meta device, where its head "
                "still is: load the head first"
            )
        super().load_state_dict(migrations.optimizer_state(self, state_dict))

    @staticmethod
    def profile_hook_step(func: Any) -> Any:
        """A small head's step is bound by the host, and PyTorch's wrapper is a tenth of that."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            chosen = observed if compat.step_is_observed(self, len(placement.step_hooks)) else func
            return chosen(self, *args, **kwargs)

        return torch.compiler.disable(step)

    def zero_grad(self, set_to_none: bool = True) -> None:
        # PyTorch's method has such a wrapper too.
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none or parameter.grad is None:
                    parameter.grad = None
                else:
                    parameter.grad.detach().zero_()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """It clears a head's gradient, which cannot be computed once the weight has changed."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group, option in itertools.product(self.param_groups, _MISSING_OPTIONS):
            if group.get(option):
                raise ValueError(f"{type(self).__name__} has no {option}: use torch.optim for that")
        placement.check_optimizer(self)
        self._refuse_a_second_step(self)
        groups = {id(p): g for g in self.param_groups for p in g["params"] if p.grad is not None}
        scaling = [getattr(self, "grad_scale", None), getattr(self, "found_inf", None)]
        for head in self._heads:
            parameters = head.parameters
            own = [groups.pop(id(parameter), None) for parameter in parameters]
            if any(own):
                with head.ranks.failures:
                    self._step_head(head, parameters, own, scaling)
            head.end_step()
            head.note_step()
        for group in self.param_groups if groups else ():
            if others := [p for p in group["params"] if id(p) in groups]:
                with torch.no_grad():
                    self._step_others(others, group, *scaling)
        return loss

    def _refuse_a_second_step(self, by: torch.optim.Optimizer) -> None:
        """Another optimizer may take over, but two may not step after the same call of the head.

        Having it pass the parameters by would not do, since it also clears and unscales them.
        """
        calls, name = [placement.placements[head].calls for head in self._heads], type(by).__name__
        if self._last_step[0] == calls and (first := self._last_step[1]) != name:
            raise ValueError(
                f"{first} and {name} hold the same parameters, and both step them: give each "
                "parameter to one optimizer, such as the trunk's to one and the head's to the other"
            )
        self._last_step = (calls, name)

    def _shares_parameters_with(self, other: torch.optim.Optimizer) -> bool:
        """A wrapper, such as SAM's, does not count. It holds this optimizer or its very groups."""
        held = {id(value) for value in (*vars(other).values(), *other.param_groups)}
        trained = {id(p) for group in other.param_groups for p in group["params"]}
        groups = [group for group in self.param_groups if held.isdisjoint((id(self), id(group)))]
        return any(id(p) in trained for group in groups for p in group["params"])

    def _step_head(
        self, head: HeadState, parameters: list[Any], groups: list[Any], scaling: list[Any]
    ) -> None:
        """The lists have the weight's entry and the bias's. One without a gradient has no group."""
        _, deferral, replay = self._heads[head]
        values = [group and value_of(head, p.grad) for p, group in zip(parameters, groups)]
        lead = next(value for value in values if value)
        lead.require_current()
        # Unless another call has come between, the engine still points at the weight.
        bound = lead.shard is not None and lead.shard.weight is lead.like
        shard, replayed = (
            lead.shard if bound else head.shard(parameters),
            deferral.backward_replay.result,
        )
        device, steps, scalars, unstored = shard.weight.device, [], [], 0
        # Graphs can repeat the step if they made its only pass, which then lies where it did.
        alone = replayed is not None
        for parameter, value, group in zip(parameters, values, groups):
            steps.append(value and _Step(value, *self._rule(parameter, group)))
            if value is None:
                continue
            if not value.terms or (value is not lead and value.losses != lead.losses):
                value.compute()
            scalars += [self._lr(group, device), value.factor]
            alone = alone and len(value.terms) == 1 and replayed.made(value.terms[0])
            unstored += value.stored is None
        if len(head.unstored) > unstored:
            store_gradients(head, but=values)
        # Kernels write behind autograd's back.
        increment_version(parameters)
        apply = partial(_apply, head, shard, steps)
        if not alone:
            apply(*scaling, *scalars)
        else:
            operand = operand_copy_of(shard)
            arrays = [s and (s.rule, graphs.addresses(*s.state, s.steps)) for s in steps]
            signature = (replayed, operand.place, head.sampling.seed, *arrays)
            replay(signature, apply, [*scaling, *scalars], device)
            if steps[0] is not None:
                operand.mark(shard.weight)
        for parameter, value in zip(parameters, values):
            if value:
                parameter.grad = None

    def _lr(self, group: Group, device: torch.device) -> Tensor | float:
        lr = group["lr"]
        if not (isinstance(lr, Tensor) and lr.is_cuda) and graphs.capturing(device):
            raise ValueError(
                f"a CUDA graph would keep the learning rate at {lr} for ever: give "
                f"{type(self).__name__} its lr as a tensor on the GPU"
            )
        return lr.detach() if isinstance(lr, Tensor) else float(lr)

    def _state(self, parameter: Tensor, name: str) -> Tensor:
        state = self.state[parameter]
        if name not in state:
            if graphs.capturing(parameter.device):
                raise ValueError(f"take a step before capturing one, or each would zero {name}")
            state[name] = torch.zeros_like(parameter)
        return state[name]

    def _steps(self, parameter: Tensor) -> Tensor:
        """How many steps it has taken, on its device."""
        state, device = self.state[parameter], parameter.device
        steps = state["step"] if "step" in state else torch.zeros((), dtype=torch.float32)
        state["step"] = steps.to(device)
        return state["step"]

    def _rule(self, parameter: Tensor, group: Group) -> tuple[Any, list[Tensor], Tensor | None]:
        """The rest of a `_Step`."""
        raise NotImplementedError

    def _step_others(self, parameters: list[Any], group: Group, scale: Any, skip: Any) -> None:
        """Those outside the heads, by PyTorch's fused kernel."""
        raise NotImplementedError


@cache
def _watch_other_optimizers() -> None:
    def before_step(other: torch.optim.Optimizer) -> None:
        groups, shared = other.param_groups, _sharing.get(other)
        if shared is None or shared.groups != len(groups):
            sharing = (ours for ours in _shard_optimizers if ours._shares_parameters_with(other))
            holders = (weakref.WeakSet(sharing), weakref.WeakSet(heads_of(other)))
            shared = _sharing[other] = _Shared(len(groups), *holders)
        for ours in shared.optimizers:
            ours._refuse_a_second_step(other)
        for head in shared.heads:
            # On a GPU, the writes of PyTorch's fused optimizers escape `compat.watch_writes`.
            if any(group.get("fused") for group in groups):
                head.forget_operand_copy()

    placement.hook_other_optimizers(register_optimizer_step_pre_hook, before_step)


@torch.no_grad()
def _apply(
    head: HeadState, shard: Shard, steps: list[Any], loss_scale: Any, overflow: Any, *scalars: Any
) -> None:
    """A head's step on the device, which decides by itself whether the step happens.

    `scalars` has a learning rate and a factor for each array that steps.
    """
    ops, lead = shard.ops, next(step.gradient for step in steps if step)
    flags = lead.usable() + ([] if overflow is None else [overflow.sum() == 0])
    enabled = torch.stack(flags).all() if flags else ops.full((), 1).bool()

    def update(array: Tensor, step: _Step, *pair: Any) -> TensorUpdate:
        lr, scale = (
            n.to(array.device).float() if torch.is_tensor(n) else ops.full((), n) for n in pair
        )
        scale, key = scale if loss_scale is None else scale / loss_scale.reshape(()), None
        if step.steps is not None:
            step.steps.add_(enabled)
            if array.dtype != torch.float32:
                first = shard.classes.start * array[0].numel()
                key = NoiseKey.of(step.steps, head.sampling.seed, first)
        return TensorUpdate(step.rule, step.state, lr, scale, enabled, key)

    numbers = zip(scalars[::2], scalars[1::2])
    fused: list[TensorUpdate | None] = [None, None]
    stored = []
    for place, (array, step) in enumerate(zip((shard.weight, shard.bias), steps)):
        if step and step.gradient.stored is None:
            fused[place] = update(array, step, *next(numbers))
        elif step:
            stored.append((update(array, step, *next(numbers)), array, step.gradient.stored))
    with torch.autocast(shard.weight.device.type, enabled=False):
        if any(fused):
            lead.queue().step(shard, *fused)
        for arguments in stored:
            _apply_stored(*arguments, sampled=head.options.sample_rate < 1)


def _apply_stored(update: TensorUpdate, array: Tensor, gradient: Tensor, sampled: bool) -> None:
    """With sampling, rows without a gradient stay as they are, as if it had not been stored."""
    gradient = as_rows(gradient)
    size = max(1, _BLOCK_ELEMENTS // gradient[0].numel())
    blocks: Any = map(as_slice, blocks_of(range(len(gradient)), size))
    if sampled:
        blocks = gradient.reshape(len(gradient), -1).any(1).nonzero()[:, 0].split(size)
    for rows in blocks:
        update.apply(array, gradient[rows].to(torch.float32, copy=True), rows)


class ShardSGD(_ShardOptimizer):
    """`torch.optim.SGD` for a head, or for a module or parameters that include one.

    With sampling, it touches only the head's sampled rows.
    """

    def __init__(
        self,
        head: Trained,
        lr: float | Tensor,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
    ) -> None:
        real_number("momentum", momentum, 0, above=nesterov)
        settings = {"momentum": momentum, "weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(head, {"lr": lr, **settings})

    def _rule(self, parameter: Tensor, group: Group) -> tuple[Any, list[Tensor], Tensor | None]:
        state = [self._state(parameter, "momentum_buffer")] if group["momentum"] else []
        steps = None if parameter.dtype == torch.float32 else self._steps(parameter)
        return SGD(group["momentum"], group["weight_decay"], group["nesterov"]), state, steps

    def _step_others(self, parameters: list[Any], group: Group, scale: Any, skip: Any) -> None:
        momenta = [
            self._state(p, "momentum_buffer") if group["momentum"] else None for p in parameters
        ]
        settings = {name: group[name] for name in ("lr", "momentum", "weight_decay", "nesterov")}
        settings |= {"grad_scale": scale, "found_inf": skip, "dampening": 0.0, "maximize": False}
        sgd(parameters, [p.grad for p in parameters], momenta, fused=True, **settings)


class ShardAdamW(_ShardOptimizer):
    """`torch.optim.AdamW`, as `ShardSGD` is `SGD`.

    With sampling, the bias correction counts the optimizer's steps, not each row's.
    """

    def __init__(
        self,
        head: Trained,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        real_number("eps", eps, 0, above=True)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
        settings = {"betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(head, {"lr": lr, **settings})

    def _rule(self, parameter: Tensor, group: Group) -> tuple[Any, list[Tensor], Tensor | None]:
        moments = [self._state(parameter, name) for name in ("exp_avg", "exp_avg_sq")]
        (beta1, beta2), steps = group["betas"], self._steps(parameter)
        return AdamW(beta1, beta2, group["eps"], group["weight_decay"]), [*moments, steps], steps

    def _step_others(self, parameters: list[Any], group: Group, scale: Any, skip: Any) -> None:
        means, squares, steps = map(list, zip(*(self._rule(p, group)[1] for p in parameters)))
        settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
        settings |= dict(zip(("beta1", "beta2"), group["betas"]), amsgrad=False, maximize=False)
        gradients, scaling = [p.grad for p in parameters], {"grad_scale": scale, "found_inf": skip}
        adamw(parameters, gradients, means, squares, [], steps, fused=True, **scaling, **settings)
