"""A gradient as the backward passes that it sums, until something needs its elements."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.core.ops import as_rows
from mpsoftmax.core.passes import BackwardPass, Pass
from mpsoftmax.core.queue import PassQueue
from mpsoftmax.torch import compat
from mpsoftmax.torch.state import HeadState
from mpsoftmax.torch.step import device_checks

_SPOT_CHECKS = 4096
_serials = itertools.count()


class Validity(NamedTuple):
    """Small tensors on the device, which say whether one backward pass can give an update."""

    finite: Tensor  # from `one_or_nan`
    labels_good: Tensor | None  # None if the host has checked them
    weight_bits: Tensor | None = None  # `spot_check` of the weight that it used


def spot_check(weight: Tensor) -> Tensor:
    """The bits of some elements. They show writes that have no version, such as NumPy's."""
    flat = weight.view(-1).view(torch.int16 if weight.itemsize == 2 else torch.int32)
    return flat[:: len(flat) // _SPOT_CHECKS | 1]


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)


def one_or_nan(grad_output: Tensor, zero_or_nan: Tensor) -> Tensor:
    """1, or NaN if `grad_output` is not finite or the forward pass has left a NaN."""
    total = grad_output.sum() if grad_output.ndim else grad_output
    return torch.addcmul(_one(grad_output.device), total, zero_or_nan)


class Term(NamedTuple):
    """One backward pass, as a part of a gradient."""

    backward: Pass
    validity: Validity
    # The head's arrays that its gradient depends on, each with the version that it saw.
    versions: list[tuple[Tensor, int]]
    serial: int

    @classmethod
    def of(cls, backward: Pass, validity: Validity, *arrays: Tensor | None) -> Term:
        versions = [(array, compat.version(array)) for array in arrays if array is not None]
        return cls(backward, validity, versions, next(_serials))

    def times(self, factor: Tensor | float) -> Term:
        backward = copy.copy(self.backward)
        backward.grad_output = backward.grad_output * factor
        validity = self.validity._replace(finite=self.validity.finite + factor * 0)
        return Term(backward, validity, self.versions, next(_serials))


def _require_same_weights(same: np.ndarray | bool) -> None:
    if not same:
        raise ValueError(
            "the head's weight changed between the backward pass and the use of its gradient, "
            "which ShardSGD and ShardAdamW compute only then: write to the weight after the step, "
            "or first have the gradient stored, as head.weight.grad.view(-1) does"
        )


class GradientValue:
    """What a gradient's aliases share: `stored`, or else `factor` times its `terms`."""

    def __init__(
        self, head: HeadState, like: Tensor, shard: Any = None, terms: Sequence[Term] = ()
    ) -> None:
        """`like` is the `shard`'s weight or bias. Without a shard, it is the stored gradient."""
        self.head, self.like, self.shard, self.terms = head, like, shard, list(terms)
        self.factor: Tensor | float = 1.0
        self.stored = like if shard is None else None
        # What `usable` gave when the terms were summed.
        self.flags: list[Tensor] = []
        if shard is not None:
            head.unstored.add(self)

    @property
    def losses(self) -> list[int]:
        """Tells whether the weight's gradient and the bias's sum the same passes."""
        return [term.serial for term in self.terms if isinstance(term.backward, BackwardPass)]

    @property
    def is_current(self) -> bool:
        return all(compat.version(a) == seen for term in self.terms for a, seen in term.versions)

    def require_current(self) -> None:
        _require_same_weights(self.is_current)

    def usable(self) -> list[Tensor]:
        """Flags on the device, which are false after a bad label or an unseen write."""
        checks = [term.validity for term in self.terms]
        flags = self.flags + [v.labels_good for v in checks if v.labels_good is not None]
        if bits := [v.weight_bits for v in checks if v.weight_bits is not None]:
            weight = next(term.versions[0][0] for term in self.terms if term.versions)
            flags.append(same := (torch.stack(bits) == spot_check(weight)).all())
            if device_checks.reading_waits(same):
                self.head.later_checks.alarm_unless(same, same, _require_same_weights)
            else:
                _require_same_weights(bool(same))
        return flags

    def queue(self) -> PassQueue:
        return PassQueue(term.backward for term in self.terms)

    def add(self, other: GradientValue) -> None:
        """Neither is stored. It takes no work on the device, unless one has been scaled."""
        self.terms, self.factor = self._scaled_terms() + other._scaled_terms(), 1.0

    def _scaled_terms(self) -> list[Term]:
        plain = isinstance(self.factor, float) and self.factor == 1
        return self.terms if plain else [term.times(self.factor) for term in self.terms]

    def witness(self) -> Tensor:
        """A tensor that is finite only if the gradient is, and that scales with it."""
        if self.stored is not None:
            return self.stored
        finite = [term.validity.finite for term in self.terms] or [_one(self.like.device)]
        return (finite[0] if len(finite) == 1 else torch.stack(finite).prod()) * self.factor

    def _parts(self) -> Iterator[tuple[Any, Tensor, Tensor | None]]:
        """`PassQueue.parts` of this array, without the factor. One product serves both arrays."""
        self.require_current()
        shard, losses, for_weight = self.shard, self.losses, self.like.ndim > 1
        if self.terms and (for_weight or self.head.bias_gradient[0] != losses):
            bias = None if shard.bias is None else torch.zeros_like(shard.bias)
            for rows, part, places in self.queue().parts(shard):
                if bias is not None:
                    bias[rows] = part.bias if places is None else part.bias[places]
                if for_weight:
                    yield rows, part.weight, places
            self.head.bias_gradient = (losses, bias)
        if self.terms and not for_weight:
            yield slice(None), self.head.bias_gradient[1], None  # type: ignore[misc]

    @torch.no_grad()
    def norm(self, order: float) -> Tensor:
        """Of this rank's part. Unless that is stored, it costs a product that the step repeats."""
        if self.stored is not None:
            return torch.linalg.vector_norm(self.stored, order, dtype=torch.float32)
        with torch.autocast(self.like.device.type, enabled=False):
            norms = [torch.linalg.vector_norm(part, order) for _, part, _ in self._parts()]
        parts = torch.stack(norms) if norms else _one(self.like.device) * 0
        return torch.linalg.vector_norm(parts, order) * abs(self.factor)

    @torch.no_grad()
    def compute(self) -> None:
        """Store this gradient alone."""
        if self.stored is not None:
            return
        with torch.autocast(self.like.device.type, enabled=False):
            stored = torch.zeros_like(self.like)
            for rows, part, places in self._parts():
                values = part if places is None else part[places]
                as_rows(stored)[rows] = (values * self.factor).to(stored.dtype)
        self.flags = self.usable()
        self.stored, self.terms, self.factor, self.shard = stored, [], 1.0, None
        self.head.unstored.discard(self)

    def elements(self) -> Tensor:
        """Whoever reads a gradient may change the weight next, as SAM does. So the head's other
        gradients are stored with it, and its later ones too, until the next step.
        """
        if self.stored is None:
            head = self.head
            self.compute()
            store_gradients(head)
            head.later_checks.end_step()
            head.elements_needed = True
            if not head.warned_of_storing:
                head.warned_of_storing = True
                warnings.warn(
                    "something needed the elements of the head's gradient, so it was stored. The "
                    "result is the same, but such a step is slower and takes the weight's memory "
                    "once more",
                    stacklevel=2,
                )
        assert self.stored is not None
        return self.stored


def store_gradients(head: HeadState, but: Sequence[GradientValue | None] = ()) -> None:
    """Those that anyone holds, before the weight changes."""
    for value in [value for value in head.unstored if value not in but and value.is_current]:
        value.compute()
