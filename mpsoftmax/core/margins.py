"""Margins: functions of the target's cosine, each with its slope."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from mpsoftmax.core.checks import real_number
from mpsoftmax.core.ops import Array, Elementwise, Ops


class Margin(ABC):
    """Private base class of the margins."""

    scale: float

    def __post_init__(self) -> None:
        self._check("scale", 0, above=True)

    def _check(self, name: str, low: float, high: float = math.inf, above: bool = False) -> None:
        number = real_number(name, getattr(self, name), low, high, above=above)
        # A NumPy scalar would take over the operators of a framework's arrays.
        object.__setattr__(self, name, number)

    @abstractmethod
    def _apply(self, ops: Elementwise, cosine: Array, quality: Array) -> tuple[Array, Array]:
        """The target's cosine after the margin, and its derivative. Only AdaFace has a quality."""


def _inverse_sine(ops: Elementwise, cosine: Array) -> Array:
    """1 / sin θ, and 0 at cosines of ±1, where an angle has no derivative."""
    return ops.inverse_root((1 - cosine) * (1 + cosine))


def _cosine_of(
    ops: Elementwise, angle: Array, angle_slope: Array, cosine: Array
) -> tuple[Array, Array]:
    """cos(angle) and its derivative for `cosine`, given d angle / d θ."""
    return ops.cos(angle), ops.sin(angle) * _inverse_sine(ops, cosine) * angle_slope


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

    def _apply(self, ops: Elementwise, cosine: Array, quality: Array) -> tuple[Array, Array]:
        cos_m, sin_m = math.cos(self.margin), math.sin(self.margin)
        sine_squared = (1 - cosine) * (1 + cosine)
        ratio = ops.inverse_root(sine_squared) * sin_m
        applies = cosine > (0 if self.easy_margin else -cos_m)
        fallback = cosine if self.easy_margin else cosine - self.margin * sin_m
        value = ops.where(applies, cosine * cos_m - sine_squared * ratio, fallback)
        return value, (cosine * ratio + (cos_m - 1)) * applies + 1


@dataclass(frozen=True)
class CosFace(Margin):
    """Additive cosine margin: `cos θ - margin`."""

    margin: float = 0.4
    scale: float = 64

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("margin", 0)

    def _apply(self, ops: Elementwise, cosine: Array, quality: Array) -> tuple[Array, Array]:
        return cosine - self.margin, cosine * 0 + 1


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

    def _apply(self, ops: Elementwise, cosine: Array, quality: Array) -> tuple[Array, Array]:
        angle = ops.arccos(ops.clip(cosine, -1, 1)) * self.m1 + self.m2
        value, slope = _cosine_of(ops, angle, self.m1, cosine)
        last_angle = (math.pi - self.m2) / self.m1
        if last_angle <= math.pi:
            gap = math.pi - last_angle
            # The second term keeps the fallback below -1 for the wide gaps of a large m1.
            drop = max(gap * math.sin(gap), 1 - math.cos(gap))
            applies = cosine > math.cos(last_angle)
            value, slope = ops.where(applies, value, cosine - drop), (slope - 1) * applies + 1
        return value - self.m3, slope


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
    _INITIAL_STATISTICS = (20.0, 100.0)
    _RATE = 0.01
    _EPSILON = 1e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("margin", 0, math.pi / 2)
        self._check("h", 0)

    def _lengths(self, ops: Ops, x: Array) -> Array:
        squares = ops.row_dot(x, x)
        return ops.clip(squares * ops.inverse_root(squares), self._EPSILON, 100)

    def _track(self, ops: Ops, statistics: Array, lengths: Array, counted: Array) -> None:
        """Move the running (mean, std) toward those of the global batch's `counted` rows."""
        lengths, counted = lengths.reshape((-1, 1)), counted.reshape((-1, 1))
        count = ops.column_sum(counted)
        mean = ops.column_sum(lengths * counted) / count
        deviations = (lengths - mean) * counted
        variance = ops.column_sum(deviations * deviations) / (count - 1)
        batch = ops.concat([mean, variance * ops.inverse_root(variance)])
        moved = statistics + (batch - statistics) * self._RATE
        # One row, or a batch that overflowed, gives NaN and must leave no trace.
        ops.copy(ops.where(moved < math.inf, moved, statistics), statistics)

    def _quality(self, ops: Ops, statistics: Array, lengths: Array) -> Array:
        mean, std = statistics[0:1], statistics[1:2]
        return ops.clip((lengths - mean) / (std + self._EPSILON) * self.h, -1, 1)

    def _apply(self, ops: Elementwise, cosine: Array, quality: Array) -> tuple[Array, Array]:
        low, high = self._EPSILON, math.pi - self._EPSILON
        angle = ops.arccos(ops.clip(cosine, -1, 1)) - quality * self.margin
        inside = (angle > low) * (angle < high)
        value, slope = _cosine_of(ops, ops.clip(angle, low, high), inside, cosine)
        return value - (quality + 1) * self.margin, slope
