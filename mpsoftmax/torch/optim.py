"""Optimizers that update the head a block at a time, and never store its gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mpsoftmax.core.checks import real_number
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.engines.rounding import NoiseKey
from mpsoftmax.engines.tensor_updates import SGD, AdamW, TensorUpdate
from mpsoftmax.torch.gradient import spot_check, version_of
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.saving import state_dicts
from mpsoftmax.torch.step import device_checks, graphs


class _Rule(NamedTuple):
    """How one parameter steps."""

    rule: SGD | AdamW
    state: list[Tensor]
    # The number of steps so far, if AdamW's corrections or stochastic rounding need it.
    steps: Tensor | None


def _require_same_weights(same: np.ndarray | bool) -> None:
    if not same:
        raise ValueError(
            "the head's weight changed between the forward pass and the step, where ShardSGD and "
            "ShardAdamW compute its gradient: for SAM, AWP and the like, train the head with a "
            "torch.optim optimizer"
        )


class _ShardOptimizer(torch.optim.Optimizer):
    # GradScaler then hands over its scale and overflow flag, and does not wait for the GPU.
    _step_supports_amp_scaling = True
    # Its step calls `Placement.before_step` itself, so the hook need not search all heads.
    _knows_its_head = True

    def __init__(self, head: ShardedSoftmaxHead, defaults: dict[str, Any], states: int) -> None:
        if not isinstance(head, ShardedSoftmaxHead):
            raise TypeError(
                f"{type(self).__name__} takes the ShardedSoftmaxHead itself, not a "
                f"{type(head).__name__}"
            )
        lr = defaults["lr"]
        real_number("lr", lr.item() if isinstance(lr, Tensor) and lr.ndim == 0 else lr, 0)
        real_number("weight_decay", defaults["weight_decay"], 0)
        self._take_charge(head, states)
        super().__init__([*head.parameters(), self._deferred.proxy], defaults)
        state_dicts.watch(self)

    def _take_charge(self, head: ShardedSoftmaxHead, states: int) -> None:
        self._head, self._deferred = head, head._defer_gradient()
        self._deferred.state_copies = states
        self._deferred.optimizers.add(self)
        self._replay: graphs.Replay[None] = graphs.Replay()

    def __getstate__(self) -> dict[str, Any]:
        """A copy trains a copy of the head."""
        return super().__getstate__() | {"trains": (self._head, self._deferred.state_copies)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` comes through here too, without a head.
        super().__setstate__({key: value for key, value in state.items() if key != "trains"})
        if "trains" in state:
            self._take_charge(*state["trains"])
            self.param_groups[0]["params"][-1] = self._deferred.proxy

    def state_dict(self) -> dict[str, Any]:
        """Before a first step it has zeros, since a distributed load fills only what is there."""
        state_dicts.refuse_get_state_dict(self)
        new = [p for p in self._head._own_parameters() if p.requires_grad and not self.state.get(p)]
        for parameter in new:
            self._rule(parameter)
        state = super().state_dict()
        for parameter in new:
            self.state.pop(parameter, None)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._head.weight.is_meta and state_dict["state"]:
            raise ValueError(
                f"{type(self).__name__}'s state would be lost on the meta device, where its head "
                "still is: load the head first"
            )
        super().load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(f"{type(self).__name__} updates only its head: use another optimizer")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._deferred.clear()
        self._deferred.bypassed_by = None
        for parameter in self._deferred.parameters:
            parameter.grad = None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the accumulated gradient and clear it, so that a second `step` does nothing."""
        head, deferred, loss = self._head, self._deferred, None
        head._placement.before_step(head, self)
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        parameters = head._own_parameters()
        with head._ranks.failures:
            deferred.bypassed_by = None
            deferred.check_in_charge()
            if parameters[0].grad is not None or parameters[-1].grad is not None:
                state_dicts.refuse_get_state_dict(self)
                raise ValueError(
                    f"the head's parameters have a stored gradient, which {type(self).__name__} "
                    "would drop. If they have hooks, or are used outside the head or through "
                    "functional_call, train them with a torch.optim optimizer"
                )
            if queue := deferred.queue():
                _require_same_weights(deferred.weight_versions <= {version_of(parameters[0])})
                # Kernels write behind autograd's back.
                increment_version(parameters[0])
                self._apply_passes(queue, parameters)
                deferred.replay_in_use = False
        head._end_step()
        return loss

    def _weights_are_the_passes(self, weight: Tensor) -> Tensor | None:
        """False on the device if the weight has changed since a pass, which is an error."""
        if not self._deferred.weight_bits:
            return None
        same = (torch.stack(self._deferred.weight_bits) == spot_check(weight)).all()
        if device_checks.reading_waits(same):
            self._head._later_checks.alarm_unless(same, same, _require_same_weights)
        else:
            _require_same_weights(bool(same))
        return same

    def _apply_passes(self, queue: PassQueue, parameters: list[Tensor]) -> None:
        deferred, head, shard = self._deferred, self._head, self._head._bound_shard(parameters)
        lr = self.param_groups[0]["lr"]
        if graphs.capturing(shard.weight.device):
            self._check_capture(lr)
        rules = [self._rule(p) if p.requires_grad else None for p in parameters]
        lr = lr.detach() if isinstance(lr, Tensor) else float(lr)
        scalars = [lr, getattr(self, "grad_scale", None), getattr(self, "found_inf", None)]
        apply = partial(self._apply, shard, rules, queue)
        if not deferred.replayed_alone():
            apply(*scalars)
            return
        operand = operand_copy_of(shard)
        arrays = [r and (r.rule, graphs.addresses(*r.state, r.steps)) for r in rules]
        self._replay(
            (deferred.backward_replay.result, operand.place, head._sampling.seed, *arrays),
            apply,
            scalars,
            shard.weight.device,
        )
        if rules[0] is not None:
            operand.mark(shard.weight)

    @torch.no_grad()
    def _apply(
        self, shard: Shard, rules: list[_Rule | None], queue: PassQueue, *scalars: Any
    ) -> None:
        """The step's work on the device, which decides by itself whether the step happens."""
        factor, (lr, loss_scale, overflow) = self._deferred.factor, scalars
        flags = [self._weights_are_the_passes(shard.weight), self._deferred.labels_good]
        if overflow is not None:
            flags.append(overflow.sum() == 0)
        enabled = torch.stack([flag for flag in flags if flag is not None]).all()
        scale = factor if loss_scale is None else factor / loss_scale.reshape(())
        lr = lr.to(scale) if isinstance(lr, Tensor) else shard.ops.full((), lr)

        def update(array: Tensor, rule: _Rule) -> TensorUpdate:
            steps, key = rule.steps, None
            if steps is not None:
                steps.add_(enabled)
                if array.dtype != torch.float32:
                    first = shard.classes.start * array[0].numel()
                    key = NoiseKey.of(steps, self._head._sampling.seed, first)
            return TensorUpdate(rule.rule, rule.state, lr, scale, enabled, key)

        weight, bias = (
            r and update(a, r) for a, r in zip_longest((shard.weight, shard.bias), rules)
        )
        with torch.autocast(scale.device.type, enabled=False):
            queue.step(shard, weight, bias)

    def _check_capture(self, lr: Any) -> None:
        if not (isinstance(lr, Tensor) and lr.is_cuda):
            raise ValueError(
                f"a CUDA graph would keep the learning rate at {lr} for ever: give "
                f"{type(self).__name__} its lr as a tensor on the GPU"
            )

    def _state(self, parameter: Tensor, name: str) -> Tensor:
        state = self.state[parameter]
        if name not in state:
            if graphs.capturing(parameter.device):
                raise ValueError(f"take a step before capturing one, or each would zero {name}")
            state[name] = torch.zeros_like(parameter)
        return state[name]

    def _steps(self, parameter: Tensor) -> Tensor:
        """How many steps it has taken, on its device."""
        state = self.state[parameter]
        steps = state["step"] if "step" in state else parameter.new_zeros((), dtype=torch.float32)
        state["step"] = steps.to(parameter.device)
        return state["step"]

    def _rule(self, parameter: Tensor) -> _Rule:
        raise NotImplementedError


class ShardSGD(_ShardOptimizer):
    """`torch.optim.SGD` for a head. With sampling, it touches only the sampled rows."""

    def __init__(
        self,
        head: ShardedSoftmaxHead,
        lr: float | Tensor,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        nesterov: bool = False,
    ) -> None:
        real_number("momentum", momentum, 0, above=nesterov)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(head, defaults, states=int(momentum > 0))

    def _rule(self, parameter: Tensor) -> _Rule:
        group = self.param_groups[0]
        state = [self._state(parameter, "momentum_buffer")] if group["momentum"] else []
        steps = None if parameter.dtype == torch.float32 else self._steps(parameter)
        return _Rule(SGD(group["momentum"], group["weight_decay"], group["nesterov"]), state, steps)


class ShardAdamW(_ShardOptimizer):
    """`torch.optim.AdamW` for a head. With sampling, it touches only the sampled rows.

    The bias correction counts the optimizer's steps, not each row's.
    """

    def __init__(
        self,
        head: ShardedSoftmaxHead,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        real_number("eps", eps, 0, above=True)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(head, defaults, states=2)

    def _rule(self, parameter: Tensor) -> _Rule:
        group = self.param_groups[0]
        moments = [self._state(parameter, name) for name in ("exp_avg", "exp_avg_sq")]
        beta1, beta2 = group["betas"]
        rule = AdamW(beta1, beta2, group["eps"], group["weight_decay"])
        steps = self._steps(parameter)
        return _Rule(rule, [*moments, steps], steps)
