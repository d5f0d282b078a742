"""Margins: functions of the target's cosine. They give values, and autograd gives the slopes."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from mpsoftmax.core.checks import real_number, rising_pair
from mpsoftmax.core.ops import Array, Elementwise, Ops


class MarginInputs(NamedTuple):
    """What a margin may read."""

    lengths: Array = None  # (B,) of the embeddings, if `_reads_lengths`
    cosines: Array = None  # (B,) of the targets, for `_batch_state`
    state: Array = None  # its running values, if it has a `_state`


class RunningState(NamedTuple):
    """Values that a head keeps, and stores under `name`, for its margin."""

    name: str
    initial: tuple[float, ...]


class Margin(ABC):
    """Private base class of the margins."""

    scale: float
    _reads_lengths: ClassVar[bool] = False
    _stresses_hard_classes: ClassVar[bool] = False
    _state: ClassVar[RunningState | None] = None

    def __post_init__(self) -> None:
        self._check("scale", 0, above=True)

    def _check(self, name: str, low: float, high: float = math.inf, above: bool = False) -> None:
        number = real_number(name, getattr(self, name), low, high, above=above)
        # A NumPy scalar would take over the operators of a framework's arrays.
        object.__setattr__(self, name, number)

    @abstractmethod
    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        """The targets' (B,) cosines after the margin."""

    def _penalty(self, f: Elementwise, inputs: MarginInputs) -> Array:
        """What to add to each row's loss, or None."""
        return None

    def _hard_threshold(self, f: Elementwise, cosine: Array) -> Array:
        """If `_stresses_hard_classes`: each row's cosine above which another class is hard."""
        raise NotImplementedError

    def _batch_state(self, ops: Ops, inputs: MarginInputs, counted: Array) -> Array:
        """What the global batch's `counted` rows give for the running values."""
        raise NotImplementedError

    def _track(self, ops: Ops, inputs: MarginInputs, counted: Array) -> None:
        """Move the running values a hundredth of the way to this batch's."""
        moved = inputs.state + (self._batch_state(ops, inputs, counted) - inputs.state) * 0.01
        # Too few rows, or a batch that overflowed, give NaN and must leave no trace.
        ops.copy(ops.where(moved < 1e38, moved, inputs.state), inputs.state)


def square_root(f: Elementwise, a: Array) -> Array:
    """The square root, with a slope of 0 instead of infinity at 0."""
    return a * f.inverse_root(a)


def _sine(f: Elementwise, cosine: Array) -> Array:
    return square_root(f, (1 - cosine) * (1 + cosine))


def _turned(f: Elementwise, cosine: Array, angle: float) -> Array:
    """cos(θ + angle)."""
    return cosine * math.cos(angle) - _sine(f, cosine) * math.sin(angle)


def _angle(f: Elementwise, cosine: Array) -> Array:
    """The arc cosine, with a slope of 0 instead of infinity at ±1."""
    inside = (cosine > -1) * (cosine < 1)
    return f.arccos(cosine * inside) * inside + (cosine <= -1) * math.pi


def _mean(ops: Ops, values: Array, counted: Array, lost_degrees: int = 0) -> Array:
    """(1,), over the counted rows."""
    total, count = (ops.column_sum(a.reshape((-1, 1))) for a in (values * counted, counted))
    return total / (count - lost_degrees)


@dataclass(frozen=True)
class ArcFace(Margin):
    """Additive angular margin: `cos(θ + margin)`.

    Past θ = π - margin it is `cos θ - margin · sin(margin)`, so that it keeps falling. With
    `easy_margin`, the margin applies only where the cosine is positive.

    >>> ArcFace()
    ArcFace(margin=0.5, scale=64.0, easy_margin=False)
    """

    margin: float = 0.5
    scale: float = 64
    easy_margin: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("margin", 0, math.pi / 2)

    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        applies = cosine > (0 if self.easy_margin else -math.cos(self.margin))
        fallback = cosine if self.easy_margin else cosine - self.margin * math.sin(self.margin)
        return f.where(applies, _turned(f, cosine, self.margin), fallback)


@dataclass(frozen=True)
class CosFace(Margin):
    """Additive cosine margin: `cos θ - margin`."""

    margin: float = 0.4
    scale: float = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("margin", 0)

    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        return cosine - self.margin


@dataclass(frozen=True)
class CombinedMargin(Margin):
    """`cos(m1 · θ + m2) - m3`, with ArcFace's fallback once that angle passes π."""

    m1: float
    m2: float
    m3: float
    scale: float = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("m1", 0, above=True)
        self._check("m2", 0, math.pi / 2)
        self._check("m3", 0)

    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        value = f.cos(_angle(f, cosine) * self.m1 + self.m2)
        last_angle = (math.pi - self.m2) / self.m1
        if last_angle <= math.pi:
            gap = math.pi - last_angle
            # The second term keeps the fallback below -1 for the wide gaps of a large m1.
            drop = max(gap * math.sin(gap), 1 - math.cos(gap))
            value = f.where(cosine > math.cos(last_angle), value, cosine - drop)
        return value - self.m3


@dataclass(frozen=True)
class AdaFace(Margin):
    """A margin that follows image quality, which it reads from the embedding's length.

    With q = clip(h · (length - mean) / std, -1, 1), the target becomes
    `cos(θ - margin · q) - margin · (1 + q)`. The head keeps the running mean and deviation.
    """

    margin: float = 0.4
    h: float = 0.333
    scale: float = 64

    # The constants of the paper's implementation (Kim, Jain and Liu, CVPR 2022).
    _state = RunningState("norm_statistics", (20.0, 100.0))
    _reads_lengths = True
    _EPSILON = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("margin", 0, math.pi / 2)
        self._check("h", 0)

    def _batch_state(self, ops: Ops, inputs: MarginInputs, counted: Array) -> Array:
        lengths = ops.clip(inputs.lengths, self._EPSILON, 100)
        mean = _mean(ops, lengths, counted)
        return ops.concat([mean, square_root(ops, _mean(ops, (lengths - mean) ** 2, counted, 1))])

    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        tiny, mean, std = self._EPSILON, inputs.state[0:1], inputs.state[1:2]
        lengths = f.clip(f.stop_gradient(inputs.lengths), tiny, 100)
        quality = f.clip((lengths - mean) / (std + tiny) * self.h, -1, 1)
        angle = f.clip(_angle(f, cosine) - quality * self.margin, tiny, math.pi - tiny)
        return f.cos(angle) - (quality + 1) * self.margin


@dataclass(frozen=True)
class MagFace(Margin):
    """An angular margin that rises with the embedding's length (Meng et al., CVPR 2021).

    With a the length, clamped to `lengths`, the margin m goes linearly over `margins`. The target
    is `cos(θ + m)` where its cosine is positive. Each row's loss gains
    `regularizer · (a / upper² + 1 / a)`, where upper is the larger of `lengths`.
    """

    lengths: tuple[float, float] = (10, 110)
    margins: tuple[float, float] = (0.45, 0.8)
    regularizer: float = 35
    scale: float = 64

    _reads_lengths = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("regularizer", 0)
        object.__setattr__(
            self, "lengths", rising_pair("lengths", self.lengths, math.inf, strict=True)
        )
        object.__setattr__(self, "margins", rising_pair("margins", self.margins, math.pi / 2))

    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        (shortest, longest), (least, most) = self.lengths, self.margins
        share = (f.clip(inputs.lengths, shortest, longest) - shortest) / (longest - shortest)
        margin = share * (most - least) + least
        turned = cosine * f.cos(margin) - _sine(f, cosine) * f.sin(margin)
        return f.where(cosine > 0, turned, cosine)

    def _penalty(self, f: Elementwise, inputs: MarginInputs) -> Array:
        length = f.clip(inputs.lengths, *self.lengths)
        return (length / self.lengths[1] ** 2 + 1 / length) * self.regularizer


@dataclass(frozen=True)
class CurricularFace(Margin):
    """ArcFace's target, with growing weight on hard classes (Huang et al., CVPR 2020).

    Another class is hard if its cosine c is above `cos(θ + margin)`, and c then becomes
    `c · (t + c)`. The head keeps t, the running mean of the targets' cosines.
    """

    margin: float = 0.5
    scale: float = 64

    _state = RunningState("mean_cosine", (0.0,))
    _stresses_hard_classes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("margin", 0, math.pi / 2)

    def _batch_state(self, ops: Ops, inputs: MarginInputs, counted: Array) -> Array:
        return _mean(ops, inputs.cosines, counted)

    def _hard_threshold(self, f: Elementwise, cosine: Array) -> Array:
        return _turned(f, cosine, self.margin)

    def _target(self, f: Elementwise, cosine: Array, inputs: MarginInputs) -> Array:
        return ArcFace(self.margin)._target(f, cosine, inputs)
