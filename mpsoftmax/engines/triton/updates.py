"""A Triton kernel for each rule of `tensor_updates.py`.

Each finishes a block's gradient, steps its rows, and may write the next step's operand rows.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.engines.rounding import MULTIPLIERS, NoiseKey
from mpsoftmax.engines.tensor_updates import SGD, TensorUpdate
from mpsoftmax.engines.triton.class_rows import gradient_of, locate, store_operand

_FIRST, _SECOND = map(tl.constexpr, MULTIPLIERS)


class _SGDStep(NamedTuple):
    lr: Tensor
    scale: Tensor
    enabled: Tensor
    rounding_key: NoiseKey | None
    velocities: Tensor | None
    momentum: float
    decay: float
    clip: float | None
    nesterov: tl.constexpr
    lr_in_velocity: tl.constexpr


class _AdamWStep(NamedTuple):
    lr: Tensor
    scale: Tensor
    enabled: Tensor
    rounding_key: NoiseKey | None
    means: Tensor
    squares: Tensor
    step_size: Tensor
    root_correction: Tensor
    mean_rate: float
    square_rate: float
    decay: float
    epsilon: float


def kernel_for(update: TensorUpdate) -> tuple[Any, _SGDStep | _AdamWStep]:
    """The kernel, and its `step` argument."""
    rule, scalars = update.rule, (update.lr, update.scale, update.enabled, update.rounding_key)
    if isinstance(rule, SGD):
        velocities = update.state[0] if update.state else None
        numbers = (float(rule.momentum), float(rule.decay), float(rule.clip) or None)
        forms = (tl.constexpr(rule.nesterov), tl.constexpr(rule.lr_in_velocity))
        return _sgd, _SGDStep(*scalars, velocities, *numbers, *forms)
    means, squares, count = update.state
    corrections = rule.corrections(update.lr, count)
    rates = (1.0 - rule.beta1, 1.0 - rule.beta2, float(rule.decay), float(rule.eps))
    return _adamw, _AdamWStep(*scalars, means, squares, *corrections, *rates)


@triton.jit
def _masks(
    step: tl.tuple, real: tl.tensor, columns: tl.tensor, TILING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Of the elements to read, and of those to write: none, in a skipped step."""
    inside, enabled = real & (columns < TILING.width), tl.load(step.enabled).to(tl.float32)
    return inside, inside & (tl.full((TILING.rows, 1), enabled, tl.float32) != 0)


@triton.jit
def _mix(numbers: tl.tensor) -> tl.tensor:
    mixed = numbers * _FIRST
    mixed = (mixed ^ (mixed >> 15)) * _SECOND
    return mixed ^ (mixed >> 16)


@triton.jit
def _noise(step: tl.tuple, at: tl.tensor) -> tl.tensor:
    """For stochastic rounding, as in `rounding.py`. Float32 arrays never use it."""
    noise = at.to(tl.uint32)
    if step.rounding_key is not None:
        count, seed, first_element = step.rounding_key
        key = _mix(_mix((tl.load(count).to(tl.int32) + seed).to(tl.uint32)))
        noise = _mix(noise + (key.to(tl.int32) + first_element).to(tl.uint32))
    return noise


@triton.jit
def _store(places: tl.tensor, values: tl.tensor, noise: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Returns the values as they were stored."""
    if places.dtype.element_ty == tl.bfloat16:
        bits = (values.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)) & 0xFFFF0000
        values = tl.where(values == values, bits.to(tl.float32, bitcast=True), values)
    tl.store(places, values, mask)
    return values


@triton.jit
def _renew_operand(w: tl.tensor, block: tl.tuple, tile: tl.tuple, TILING: tl.constexpr) -> None:
    """The `Operand` is of the block's rows or, where those are listed, of the whole weight."""
    rows, _, operand = block
    places, columns, real = tile
    if operand.matrix is not None:
        if rows.sample is not None:
            places = tl.load(rows.sample + places, real, 0)
        store_operand(w, rows, operand, (places, columns, real), TILING)


@triton.jit(do_not_specialize=["first", "count"])
def _sgd(
    block: tl.tuple, step: tl.tuple, first: tl.tensor, count: tl.tensor, TILING: tl.constexpr
) -> None:
    """`block` is the `ClassRows`, the `GradientTerms`, and an `Operand`."""
    rows, terms, _ = block
    places, columns, at, real = locate(rows, first, count, TILING)
    inside, stepping = _masks(step, real, columns, TILING)
    w, noise = tl.load(rows.weight + at, inside, 0.0).to(tl.float32), _noise(step, at)
    if step.velocities is not None:
        velocity = tl.load(step.velocities + at, inside, 0.0).to(tl.float32)
    change = gradient_of(w, rows, terms, (first, places, columns, real), TILING)
    change *= tl.load(step.scale)
    if step.clip is not None:
        change = tl.clamp(change, -step.clip, step.clip, propagate_nan=tl.PropagateNan.ALL)
    change = tl.fma(w, step.decay, change)
    if step.lr_in_velocity:
        change *= -tl.load(step.lr)
    if step.velocities is not None:
        velocity = tl.fma(velocity, step.momentum, change)
        _store(step.velocities + at, velocity, noise >> 16, stepping)
        change = tl.fma(velocity, step.momentum, change) if step.nesterov else velocity
    if not step.lr_in_velocity:
        change *= -tl.load(step.lr)
    w = _store(rows.weight + at, tl.where(stepping, w + change, w), noise, stepping)
    _renew_operand(w, block, (places, columns, real), TILING)


@triton.jit(do_not_specialize=["first", "count"])
def _adamw(
    block: tl.tuple, step: tl.tuple, first: tl.tensor, count: tl.tensor, TILING: tl.constexpr
) -> None:
    rows, terms, _ = block
    places, columns, at, real = locate(rows, first, count, TILING)
    inside, stepping = _masks(step, real, columns, TILING)
    w, noise = tl.load(rows.weight + at, inside, 0.0).to(tl.float32), _noise(step, at)
    mean = tl.load(step.means + at, inside, 0.0).to(tl.float32)
    square = tl.load(step.squares + at, inside, 0.0).to(tl.float32)
    gradient = gradient_of(w, rows, terms, (first, places, columns, real), TILING)
    gradient *= tl.load(step.scale)
    mean += (gradient - mean) * step.mean_rate
    square += (gradient * gradient - square) * step.square_rate
    _store(step.means + at, mean, noise >> 16, stepping)
    _store(step.squares + at, square, _mix(noise), stepping)
    root = tl.sqrt(square) / tl.load(step.root_correction) + step.epsilon
    change = -tl.load(step.step_size) * mean / root - tl.load(step.lr) * step.decay * w
    w = _store(rows.weight + at, tl.where(stepping, w + change, w), noise, stepping)
    _renew_operand(w, block, (places, columns, real), TILING)
