"""Optimizers that update the head a block at a time, and never store its gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mpsoftmax.core.checks import real_number
from mpsoftmax.core.passes import BackwardPass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.engines.rounding import step_key
from mpsoftmax.engines.tensor_updates import SGD, AdamW, TensorUpdate
from mpsoftmax.torch import device_checks, replay
from mpsoftmax.torch.deferred import spot_check, version_of
from mpsoftmax.torch.head import ShardedSoftmaxHead

Rule = tuple[SGD | AdamW, list[Tensor]]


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

    def _take_charge(self, head: ShardedSoftmaxHead, states: int) -> None:
        self._head, self._deferred = head, head._defer_gradient()
        self._deferred.state_copies = states
        self._replay: replay.Replay[None] = replay.Replay()

    def __getstate__(self) -> dict[str, Any]:
        """A copy trains a copy of the head."""
        return super().__getstate__() | {"trains": (self._head, self._deferred.state_copies)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # `load_state_dict` comes through here too, without a head.
        super().__setstate__({key: value for key, value in state.items() if key != "trains"})
        if "trains" in state:
            self._take_charge(*state["trains"])
            self.param_groups[0]["params"][-1] = self._deferred.proxy

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(f"{type(self).__name__} updates only its head: use another optimizer")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._deferred.clear()
        self._deferred.bypassed_by = None
        for parameter in self._head._own_parameters():
            parameter.grad = None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the accumulated gradient and clear it, so that a second `step` does nothing."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        head, deferred = self._head, self._deferred
        with head._ranks.failures, torch.no_grad():
            deferred.bypassed_by = None
            deferred.check_in_charge()
            if any(p.grad is not None for p in head._own_parameters()):
                raise ValueError(
                    f"the head's parameters have a stored gradient, which {type(self).__name__} "
                    "would drop. If they have hooks, or are used outside the head or through "
                    "functional_call, train them with a torch.optim optimizer"
                )
            if deferred.queue():
                _require_same_weights(deferred.weight_versions <= {version_of(head.weight)})
                # Kernels write behind autograd's back.
                increment_version(head.weight)
                self._apply_passes()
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

    def _apply_passes(self) -> None:
        deferred, head, shard = self._deferred, self._head, self._head._bound_shard()
        device, lr = shard.weight.device, self.param_groups[0]["lr"]
        if replay.capturing(device):
            self._check_capture(lr)
        parameters = head._own_parameters()
        rules = [self._rule(p) if p.requires_grad else None for p in parameters]
        # AdamW's corrections and stochastic rounding depend on the step's number.
        counted = [isinstance(self, ShardAdamW) or p.dtype != torch.float32 for p in parameters]
        counts = [
            self._steps(p) if c and p.requires_grad else None for p, c in zip(parameters, counted)
        ]

        def apply(queue: PassQueue, factor: Tensor, lr: Any, *scaler: Tensor | None) -> None:
            (loss_scale, overflow), same = scaler, self._weights_are_the_passes(shard.weight)
            flags = [same, deferred.labels_good, None if overflow is None else overflow.sum() == 0]
            enabled = torch.stack([flag for flag in flags if flag is not None]).all()
            scale = factor if loss_scale is None else factor / loss_scale.reshape(())
            lr = lr.to(device, torch.float32) if isinstance(lr, Tensor) else shard.ops.full((), lr)
            for count in counts:
                if count is not None:
                    count.add_(enabled)
            updates = [rule and TensorUpdate(*rule, lr, scale, enabled) for rule in rules]
            if updates[0] and shard.weight.dtype != torch.float32:
                first = shard.classes.start * shard.weight[0].numel()
                updates[0].rounding_key = step_key(head._sampling.seed, counts[0], first)
            with torch.autocast(device.type, enabled=False):
                queue.step(shard, updates[0], updates[1] if len(updates) > 1 else None)

        scaler = [getattr(self, name, None) for name in ("grad_scale", "found_inf")]
        inputs = [deferred.factor, lr if isinstance(lr, Tensor) else float(lr), *scaler]
        if (only := deferred.replayed_alone()) is None:
            apply(deferred.queue(), *inputs)
            return
        # The forward graph's own pass is in the signature, and so lives as long as this graph.
        forward, operand = deferred.forward_replay.result.forward, operand_copy_of(shard)
        arrays = (rule and (rule[0], replay.addresses(*rule[1])) for rule in rules)
        self._replay(
            (forward, operand.place, head._sampling.seed, replay.addresses(*counts), *arrays),
            lambda up, *rest: apply(PassQueue([BackwardPass(only.forward, up)]), *rest),
            [only.upstream, *inputs],
        )
        if rules[0] is not None:
            operand.mark(shard.weight)

    def _check_capture(self, lr: Any) -> None:
        if not (isinstance(lr, Tensor) and lr.is_cuda):
            raise ValueError(
                f"a CUDA graph would keep the learning rate at {lr} for ever: give "
                f"{type(self).__name__} its lr as a tensor on the GPU"
            )

    def _state(self, parameter: Tensor, name: str) -> Tensor:
        if name not in self.state[parameter]:
            if replay.capturing(parameter.device):
                raise ValueError(f"take a step before capturing one, or each would zero {name}")
            self.state[parameter][name] = torch.zeros_like(parameter)
        return self.state[parameter][name]

    def _steps(self, parameter: Tensor) -> Tensor:
        """How many steps it has taken, on its device."""
        state = self.state[parameter]
        steps = state["step"] if "step" in state else parameter.new_zeros((), dtype=torch.float32)
        state["step"] = steps.to(parameter.device)
        return state["step"]

    def _rule(self, parameter: Tensor) -> Rule:
        """The rule for this step, and the parameter's state."""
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

    def _rule(self, parameter: Tensor) -> Rule:
        group = self.param_groups[0]
        state = [self._state(parameter, "momentum_buffer")] if group["momentum"] else []
        return SGD(group["momentum"], group["weight_decay"], group["nesterov"]), state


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

    def _rule(self, parameter: Tensor) -> Rule:
        group = self.param_groups[0]
        moments = [self._state(parameter, name) for name in ("exp_avg", "exp_avg_sq")]
        beta1, beta2 = group["betas"]
        rule = AdamW(beta1, beta2, group["eps"], group["weight_decay"])
        return rule, [*moments, self._steps(parameter)]
