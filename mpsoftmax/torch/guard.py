"""A training step that happens on every rank and in every optimizer, or not at all."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.torch import compat
from mpsoftmax.torch.gradient import ShardGradient
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.modules import Modules, as_one_model, ranks_beside, trained_by
from mpsoftmax.torch.state import heads_in


class StepGuard:
    """Skips a step whose loss, gradients or running statistics are not finite on some rank.

    With `ShardSGD`, `ShardAdamW` and `fused=True` optimizers the GPU decides, and `step` waits for
    it only until a first step has been taken. With other optimizers it waits once. `clip` is
    called between unscaling and updating.

    >>> from mpsoftmax.torch import ShardSGD
    >>> head = ShardedSoftmaxHead(10, 4)
    >>> guard = StepGuard(head, ShardSGD(head, lr=0.1))
    >>> def passes():
    ...     loss = head(torch.full((2, 4), math.nan), torch.tensor([3, 1]))
    ...     loss.backward()
    ...     return loss
    >>> loss = guard.step(passes)
    >>> guard.skipped
    'the loss'
    """

    def __init__(
        self,
        modules: Modules,
        optimizers: torch.optim.Optimizer | Iterable[torch.optim.Optimizer],
        *,
        scaler: torch.amp.GradScaler | None = None,
        clip: Callable[[], Any] | None = None,
    ) -> None:
        self._model, self._clip = as_one_model(modules), clip
        self._heads = list(heads_in(self._model).values())
        self._optimizers = list(optimizers) if isinstance(optimizers, Iterable) else [optimizers]
        for optimizer in self._optimizers:
            trained_by(self._model, optimizer)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._normalizers = {
            name: module
            for name, module in self._model.named_modules()
            if isinstance(module, compat.Normalizer | ShardedSoftmaxHead)
        }
        self._verdict: Verdict | None = None
        # The parameters whose optimizer state a step has filled.
        self._stepped: set[int] = set()
        # By `id`, each parameter with its name.
        self._known: dict[int, tuple[str, Tensor]] = {}

    @property
    def skipped(self) -> str | None:
        """What was not finite in the last step, or None if it was taken. This waits for it."""
        return None if self._verdict is None else self._verdict.cause

    @torch.compiler.disable(recursive=False)
    def step(self, closure: Callable[[], Tensor]) -> Tensor:
        """Run `closure`, which does the forward and backward passes and returns the loss.

        Then unscale, check, clip, update and clear the gradients. Every rank calls it. It adds one
        all-gather of two numbers.
        """
        statistics = _Statistics(self._normalizers)
        with torch.enable_grad():
            loss = closure()
        if not isinstance(loss, Tensor):
            raise TypeError(f"the closure must return the loss, not a {type(loss).__name__}")
        with torch.no_grad():
            if self._scaler is not None:
                for optimizer in self._optimizers:
                    self._scaler.unscale_(optimizer)
            self._verdict = verdict = self._judge(statistics, loss.detach())
            statistics.restore(verdict.bad)
            if self._clip is not None:
                self._clip()
            self._update(verdict)
            if self._scaler is not None:
                _update_scale(self._scaler, verdict.bad)
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        return loss

    def _trained(self) -> list[Tensor]:
        return [p for o in self._optimizers for group in o.param_groups for p in group["params"]]

    def _judge(self, statistics: _Statistics, loss: Tensor) -> Verdict:
        """Suspects stand in the order in which they were computed, so the first is the origin."""
        if any(id(p) not in self._known for p in self._trained()):
            self._known = {id(p): (name, p) for name, p in self._model.named_parameters()}
        parameters = list(reversed(self._known.values()))
        gradients = {
            place: values
            for place, (_, p) in enumerate(parameters)
            if p.grad is not None and (values := _own_values(p.grad)).numel()
        }
        largest = [loss.new_zeros((), dtype=torch.float32)] * len(parameters)
        if gradients:
            for place, norm in zip(
                gradients, compat.foreach_norm(list(gradients.values()), math.inf)
            ):
                largest[place] = norm
        mean = loss.float().mean().reshape(1) if loss.numel() else largest[0].new_zeros(1)
        values = torch.cat([*statistics.measure(), mean, torch.stack(largest)])
        found, first = values.isfinite().logical_not_().max(0)
        mine = torch.stack([torch.where(found, first, -1).double(), mean[0].double()])[None]
        ranks = ranks_beside(self._heads)
        everyone = ranks.exchange(TensorOps(loss.device), [1] * ranks.size).share(mine)[0]

        def suspects() -> list[tuple[str, int]]:
            rest = [(f"the gradient of {name}", 1) for name, _ in parameters]
            return [*statistics.suspects(), ("the loss", 1), *rest]

        return Verdict(everyone, suspects)

    def _update(self, verdict: Verdict) -> None:
        moving = {id(p) for p in self._trained() if p.grad is not None}
        # Fused SGD leaves its momentum uninitialised if it is told to skip its first step.
        if moving <= self._stepped and all(map(compat.skips_on_device, self._optimizers)):
            flag = verdict.bad.float()
            for optimizer in self._optimizers:
                vars(optimizer).update(found_inf=flag, grad_scale=None)
                try:
                    optimizer.step()
                finally:
                    del vars(optimizer)["found_inf"], vars(optimizer)["grad_scale"]
        elif verdict.cause is None:
            for optimizer in self._optimizers:
                optimizer.step()
            self._stepped |= moving
        else:
            for head in self._heads:
                head.end_step()


def _own_values(gradient: Any) -> Tensor:
    """A plain tensor that is finite if this rank's part of the gradient is."""
    if isinstance(gradient, ShardGradient):
        return gradient.value.witness()
    if compat.is_dtensor(gradient):
        return gradient.to_local()
    return compat.sparse_values(gradient) if gradient.is_sparse else gradient


def _update_scale(scaler: torch.amp.GradScaler, bad: Tensor) -> None:
    """A scaler sees only its own rank's gradients, so it is shown one that speaks for all."""
    flag = torch.zeros_like(bad, dtype=torch.float32)
    flag.grad = torch.where(bad, math.nan, flag)
    scaler.unscale_(torch.optim.SGD([flag]))
    scaler.update()


class _Statistics:
    """The running statistics before a step, flattened so that a few kernels handle them all."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self._groups: dict[torch.dtype, list[Tensor]] = {}
        self._owners: dict[int, str] = {}
        for owner, module in modules.items():
            for name, buffer in module.named_buffers(recurse=False):
                if name != "class_range":
                    self._groups.setdefault(buffer.dtype, []).append(buffer)
                    self._owners[id(buffer)] = owner
        self._before = [flat.clone() for flat in self._flat()]

    def _flat(self) -> list[Tensor]:
        return [compat.flatten(group) for group in self._groups.values()]

    def measure(self) -> list[Tensor]:
        self._after = self._flat()
        return self._after

    def suspects(self) -> list[tuple[str, int]]:
        return [
            (f"the statistics of {self._owners[id(buffer)]}", buffer.numel())
            for group in self._groups.values()
            for buffer in group
        ]

    def restore(self, bad: Tensor) -> None:
        for group, before, after in zip(self._groups.values(), self._before, self._after):
            kept = torch.where(bad, before, after)
            compat.foreach_copy(group, compat.unflatten(kept, group))


class Verdict:
    """Each rank's first non-finite place (or -1) and loss, on their way to the host."""

    def __init__(self, reports: Tensor, suspects: Callable[[], list[tuple[str, int]]]) -> None:
        self.bad = reports[:, 0].max() >= 0
        self._suspects, self._arrived = suspects, None
        self._reports = reports.to("cpu", non_blocking=True)
        if reports.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(reports.device))

    @cached_property
    def _rows(self) -> list[list[float]]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._reports.tolist()

    @property
    def loss(self) -> float:
        return sum(loss for _, loss in self._rows) / len(self._rows)

    @property
    def cause(self) -> str | None:
        places = {rank: place for rank, (place, _) in enumerate(self._rows) if place >= 0}
        if not places:
            return None
        first, (names, sizes) = min(places.values()), zip(*self._suspects())
        name = next(name for name, stop in zip(names, accumulate(sizes)) if first < stop)
        ranks = [str(rank) for rank, place in places.items() if place == first]
        return name if len(ranks) == len(self._rows) else f"{name} on rank {', '.join(ranks)}"
