"""Optimizers that update the head a block at a time, and never store its gradient."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import register_optimizer_step_post_hook

from mpsoftmax.core.checks import real_number
from mpsoftmax.core.passes import BackwardPass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.engines.tensor_updates import SGD, AdamW, TensorUpdate
from mpsoftmax.torch.deferred import DeferredGradient
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.replay import Replay, addresses


def _count_foreign_step(head: weakref.ref[ShardedSoftmaxHead], *_: Any) -> None:
    """Fused optimizers leave no trace of writing, so the engine's copy would enabled stale."""
    if (alive := head()) is not None and alive.weight.grad is not None:
        increment_version(alive.weight)


class _ShardOptimizer(torch.optim.Optimizer):
    # GradScaler then hands over its scale and overflow flag, and does not wait for the GPU.
    _step_supports_amp_scaling = True

    def __init__(self, head: ShardedSoftmaxHead, defaults: dict[str, Any], states: int) -> None:
        if not isinstance(head, ShardedSoftmaxHead):
            raise TypeError(
                f"{type(self).__name__} takes the ShardedSoftmaxHead itself, not a "
                f"{type(head).__name__}"
            )
        for name in ("lr", "weight_decay"):
            real_number(name, defaults[name], 0)
        self._head, self._deferred = head, DeferredGradient(head.weight.device, states)
        super().__init__([*head.parameters(), self._deferred.proxy], defaults)
        self._replay: Replay[bool] = Replay()
        head._hand_gradient_to(self._deferred)
        hook = register_optimizer_step_post_hook(partial(_count_foreign_step, weakref.ref(head)))
        weakref.finalize(self, hook.remove)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.param_groups:
            raise ValueError(f"{type(self).__name__} updates only its head: use another optimizer")
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._deferred.clear()
        self._head.weight.grad = None
        if self._head.bias is not None:
            self._head.bias.grad = None

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply and use up the backward passes since the last step."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        head, deferred = self._head, self._deferred
        if any(p.grad is not None for p in head.parameters()):
            raise ValueError(
                f"the head's parameters have a stored gradient, which {type(self).__name__} would "
                "drop: if they are used outside the head, train them with a torch.optim optimizer"
            )
        if deferred.queue():
            # Kernels write behind autograd's back.
            increment_version(head.weight)
            with torch.no_grad():
                self._apply_passes()
            deferred.replay_in_use = False
        deferred.end_step()
        return loss

    def _apply_passes(self) -> None:
        shard, parameters = self._head._bound_shard(), (self._head.weight, self._head.bias)
        scale, enabled = self._scale_and_enabled()
        lr = shard.ops.full((), float(self.param_groups[0]["lr"]))
        trained = [
            self._rule(p, enabled) if p is not None and p.requires_grad else None
            for p in parameters
        ]

        def apply(queue: PassQueue, *scalars: Tensor) -> bool:
            weight, bias = (t and TensorUpdate(*t, *scalars) for t in trained)
            with torch.autocast(shard.weight.device.type, enabled=False):
                queue.step(shard, weight, bias)
            return True

        if (only := self._deferred.replayed_alone()) is None:
            apply(self._deferred.queue(), lr, scale, enabled)
            return
        # The forward graph's own call is in the signature, and so lives as long as this graph.
        signature = (
            self._deferred.forward_replay.result.forward,
            *(t and (t[0], addresses(*t[1])) for t in trained),
        )
        self._replay(
            signature,
            lambda upstream, *scalars: apply(
                PassQueue([BackwardPass(only.forward, upstream)]), *scalars
            ),
            [only.upstream, lr, scale, enabled],
        )

    def _scale_and_enabled(self) -> tuple[Tensor, Tensor]:
        scale, good = self._deferred.factor, self._deferred.labels_good
        enabled = torch.ones_like(scale) if good is None else good
        if (loss_scale := getattr(self, "grad_scale", None)) is not None:
            scale = scale / loss_scale.reshape(())
        if (overflow := getattr(self, "found_inf", None)) is not None:
            enabled = enabled * (overflow.reshape(()) == 0)
        return scale, enabled

    def _state(self, parameter: Tensor, name: str) -> Tensor:
        if name not in self.state[parameter]:
            self.state[parameter][name] = torch.zeros_like(parameter)
        return self.state[parameter][name]

    def _rule(self, parameter: Tensor, enabled: Tensor) -> tuple[SGD | AdamW, list[Tensor]]:
        """The rule for this step, and the parameter's state."""
        raise NotImplementedError


class ShardSGD(_ShardOptimizer):
    """`torch.optim.SGD` for a head. With sampling, it touches only the sampled rows."""

    def __init__(
        self, head: ShardedSoftmaxHead, lr: float, momentum: float = 0.0,
        weight_decay: float = 0.0, *, nesterov: bool = False,
    ) -> None:  # fmt: skip
        real_number("momentum", momentum, 0, above=nesterov)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
        }
        super().__init__(head, defaults, states=int(momentum > 0))

    def _rule(self, parameter: Tensor, enabled: Tensor) -> tuple[SGD | AdamW, list[Tensor]]:
        group = self.param_groups[0]
        state = [self._state(parameter, "momentum_buffer")] if group["momentum"] else []
        return SGD(group["momentum"], group["weight_decay"], group["nesterov"]), state


class ShardAdamW(_ShardOptimizer):
    """`torch.optim.AdamW` for a head. With sampling, it touches only the sampled rows.

    The bias correction counts the optimizer's steps, not each row's.
    """

    def __init__(
        self, head: ShardedSoftmaxHead, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 1e-2,
    ) -> None:  # fmt: skip
        real_number("eps", eps, 0, above=True)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), not {betas}")
        defaults = {"lr": lr, "betas": tuple(betas), "eps": eps, "weight_decay": weight_decay}
        super().__init__(head, defaults, states=2)

    def _rule(self, parameter: Tensor, enabled: Tensor) -> tuple[SGD | AdamW, list[Tensor]]:
        group, state = self.param_groups[0], self.state[parameter]
        state["step"] = (
            state["step"].to(enabled.device) if "step" in state else parameter.new_zeros(())
        )
        moments = [self._state(parameter, name) for name in ("exp_avg", "exp_avg_sq")]
        beta1, beta2 = group["betas"]
        rule = AdamW(beta1, beta2, group["eps"], group["weight_decay"])
        return rule, [*moments, state["step"].add_(enabled)]
