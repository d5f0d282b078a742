"""A weight gradient that is not stored, but computed when `ShardSGD` or `ShardAdamW` steps."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from mpsoftmax.core.passes import BackwardPass, Pass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.torch import compat
from mpsoftmax.torch.step.graphs import Replay
from mpsoftmax.torch.step.probe import Probe

# Functions that measure or bound a gradient, by the ends of their names.
_MEASURING = ("norm", "clamp", "clip", "clamp_min", "clamp_max", "pow", "square", "dot")
_SPOT_CHECKS = 4096


class Validity(NamedTuple):
    """Small tensors on the device, which say whether one backward pass can give an update."""

    factor: Tensor  # from `gradient_factor`
    labels_good: Tensor | None  # None if the host has checked them
    weight_bits: Tensor | None = None  # `spot_check` of the weight that it used


def spot_check(weight: Tensor) -> Tensor:
    """The bits of some elements. They show changes through `.data`, which have no version."""
    flat = weight.view(-1).view(torch.int16 if weight.itemsize == 2 else torch.int32)
    return flat[:: len(flat) // _SPOT_CHECKS | 1]


class GradientFactor(Tensor):
    """The proxy's gradient. It refuses to pass for the head's gradient in a norm or a clip."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").rstrip("_").endswith(_MEASURING):
            raise ValueError(
                "ShardSGD and ShardAdamW do not store the head's gradient, so PyTorch cannot "
                "measure or clip it: use mpsoftmax.torch.clip_grad_norm_([trunk, head], max_norm)"
            )
        return super().__torch_function__(func, types, args, kwargs)


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def gradient_factor(grad_output: Tensor, zero_or_nan: Tensor) -> Tensor:
    """1, or NaN if the grad_output is not finite or the forward pass has left a NaN."""
    total = grad_output.sum() if grad_output.ndim else grad_output
    return torch.addcmul(_one(grad_output.device), total, zero_or_nan).as_subclass(GradientFactor)


class DeferredGradient:
    """The owner of a head's queue of backward passes, shared by its optimizers.

    `proxy` is a scalar parameter among the optimizer's. Its `.grad` is the factor of the whole
    gradient: 1, or NaN if that is not finite. So `GradScaler` checks and unscales it, clipping
    scales it, and `zero_grad` discards the passes, each as it would a stored gradient.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        # The head's own. A call with others, as under `functional_call`, stores its gradient.
        self.parameters = list(parameters)
        # The proxy follows the head to its device later, which a meta tensor could not do.
        device = "cpu" if parameters[0].is_meta else parameters[0].device
        self.proxy = torch.nn.Parameter(torch.zeros((), dtype=torch.float32, device=device))
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        # How many arrays of the weight's size the optimizer's state takes.
        self.state_copies = 0
        self._queue = PassQueue()
        # Passes on their way to the parameter, which only `backward` and not `grad` delivers.
        self._arriving: list[tuple[Pass, Validity, torch.Stream | None]] = []
        # A probe that serves again, and the weight's version when it last did.
        self._kept_probe: tuple[Probe, tuple[int, int]] | None = None
        # The passes' combined validity, and the weight's address and version when each ran.
        self.labels_good: Tensor | None = None
        self.weight_bits: list[Tensor] = []
        self.weight_versions: set[tuple[int, int]] = set()
        # An optimizer that stepped without the gradient that it expected.
        self.bypassed_by: str | None = None
        self.forward_replay: Replay[Any] = Replay()
        self.backward_replay: Replay[Any] = Replay(repeats=1, multiplies=False)
        # The graphs' results belong to one call, until a step has changed the weights.
        self.replay_in_use = False
        compat.after_every_optimizer_step(self._note_step)

    def follow(self, parameters: Sequence[Tensor]) -> None:
        """These replace the head's parameters. The optimizers take them, and keep their state."""
        successors = dict(zip(self.parameters, parameters, strict=True))
        self.parameters, self._kept_probe = list(parameters), None
        for optimizer in self.optimizers:
            trained = optimizer.param_groups[0]["params"]
            trained[:] = [successors.get(old, old) for old in trained]
            for old, new in successors.items():
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)

    @property
    def factor(self) -> Tensor:
        """Of the whole gradient, while there are passes."""
        assert self.proxy.grad is not None
        return self.proxy.grad.as_subclass(Tensor)

    def queue(self) -> PassQueue:
        if self.proxy.grad is None and self._queue:
            self.clear()
        return self._queue

    def takes(self, parameters: Sequence[Tensor]) -> bool:
        """Whether a call with these parameters may defer. A hook would want the gradient."""
        for parameter, own in zip(parameters, self.parameters, strict=True):
            if parameter is not own or compat.has_gradient_hooks(parameter):
                return False
        return True

    @property
    def _trained(self) -> Tensor:
        return self.parameters[0] if self.parameters[0].requires_grad else self.parameters[-1]

    def new_probe(self) -> Probe:
        """The way from one call's backward pass to the queue."""
        probe = Probe(self._trained, self._arriving)
        if probe.accumulator.metadata.get("mpsoftmax") is not self.proxy:
            probe.accumulator.metadata["mpsoftmax"] = self.proxy
            probe.accumulator.register_prehook(partial(_deliver, weakref.ref(self)))
        return probe

    def probe_for_loss(self) -> Probe:
        """While graphs replay, each step's first call gets the same probe, which saves host time.

        The call that had it before can no longer go back, since the weight has changed.
        """
        if self.forward_replay.result is None:
            return self.new_probe()
        probe, used_at = self._kept_probe or (None, None)
        version = version_of(self.parameters[0])
        if probe is None or not probe.serves(self._trained):
            # The old accumulator must go first, or autograd would use it again.
            probe = self._kept_probe = None
            probe = self.new_probe()
        elif version == used_at:
            return self.new_probe()
        self._kept_probe = (probe, version)
        return probe

    def deliver(self) -> None:
        weight = self.parameters[0]
        if self.proxy.device != weight.device:
            self.proxy.data = self.proxy.data.to(weight.device)
        while self._arriving:
            new, (factor, good, bits), stream = self._arriving.pop(0)
            if queue := self.queue():
                # Autograd has chosen the accumulator's stream, which may be an earlier step's.
                with stream or nullcontext():
                    queue.scale(self.factor)
                    factor = factor + self.factor * 0
                    if good is not None and self.labels_good is not None:
                        good = good & self.labels_good
            self._queue.add(new)
            if good is not None:
                self.labels_good = good
            if bits is not None:
                self.weight_bits.append(bits)
                self.weight_versions.add(version_of(weight))
            self.proxy.grad = factor

    @property
    def idle(self) -> bool:
        """Whether no pass waits, or is on its way."""
        return not self._arriving and self.proxy.grad is None

    def check_in_charge(self) -> None:
        """Raise if someone has expected a stored gradient since the last call."""
        if self._arriving:
            self._arriving.clear()
            raise ValueError(
                "torch.autograd.grad was asked for the head's gradient, which is never stored "
                "while a ShardSGD or ShardAdamW exists: use a torch.optim optimizer instead"
            )
        if (name := self.bypassed_by) is not None:
            self.bypassed_by = None
            raise ValueError(
                f"{name} holds the head's weight but got no gradient, because a ShardSGD or "
                "ShardAdamW for this head still exists and did not step. Delete that optimizer "
                "and its scheduler, or step it"
            )

    def _note_step(self, optimizer: torch.optim.Optimizer) -> None:
        weight = self.parameters[0]
        if weight.grad is not None:
            # Fused optimizers leave no trace of writing, so the engine's copy would go stale.
            increment_version(weight)
        elif self.proxy.grad is not None and self._queue:
            trained = (p for group in optimizer.param_groups for p in group["params"])
            if any(p is weight for p in trained):
                self.bypassed_by = type(optimizer).__name__

    def replayed_alone(self) -> bool:
        """Whether there is only one pass, and the graphs made it.

        Its grad_output and the whole gradient's factor then lie where the backward graph put them.
        """
        (first, *others), result = self._queue.passes(), self.backward_replay.result
        if others or result is None or first.grad_output is not result.grad_output:
            return False
        if self.proxy.grad is not result.validity.factor:
            result.validity.factor.copy_(self.factor)
            self.proxy.grad = result.validity.factor
        return True

    def clear(self) -> None:
        for waiting in self._queue.passes():
            if isinstance(waiting, BackwardPass):
                # Autograd's graph may outlive the step.
                waiting.forward.kept.clear()
        self._queue, self.labels_good, self.proxy.grad = PassQueue(), None, None
        self.weight_bits, self.weight_versions = [], set()


def version_of(weight: Tensor) -> tuple[int, int]:
    """It differs after a change in place, and after `.data` is assigned."""
    return id(weight.untyped_storage()), weight._version


def _deliver(owner: weakref.ref[DeferredGradient], gradients: Any) -> None:
    if (deferred := owner()) is not None:
        deferred.deliver()
