"""Triton kernels over whole class rows: normalising, finishing the gradient, and the update."""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mpsoftmax.kernels.rules import SGD, Update
from mpsoftmax.kernels.whole_rows import inverse_norms, row_tiling


class RowBlock(NamedTuple):
    """Consecutive rows of `weight` from `first`, or those that `rows[first:]` lists."""

    weight: Tensor
    rows: Tensor | None
    live: Tensor | None
    first: int
    size: int
    normalize: bool


class ExtraTerms(NamedTuple):
    """What a gradient has besides the product: `sums[owners[class]]` and one row for all."""

    owners: Tensor
    sums: Tensor
    uniform: Tensor | None


def _launch(kernel: Any, block: RowBlock, *arguments: Any) -> None:
    grid, tiling = row_tiling(block.size, block.weight.shape[1])
    kernel[grid](
        block.weight, block.rows, block.first, block.size, *arguments, NORMALIZE=block.normalize,
        **tiling,
    )  # fmt: skip


@triton.jit
def _locate(
    rows: tl.tensor, first: tl.tensor, size: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """This program's places in the block, its columns, its offsets in the weight, and a mask."""
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    classes = first + places if rows is None else tl.load(rows + first + places, places < size, 0)
    inside = (places < size) & (columns < WIDTH)
    return places, columns, classes.to(tl.int64) * WIDTH + columns, inside


@triton.jit(do_not_specialize=["first", "size"])
def _operand(
    weight: tl.tensor, rows: tl.tensor, first: tl.tensor, size: tl.tensor, out: tl.tensor,
    stride: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    places, columns, at, inside = _locate(rows, first, size, WIDTH, ROWS, COLUMNS)
    w = tl.load(weight + at, inside, 0.0)
    if NORMALIZE:
        w *= inverse_norms(w)
    tl.store(out + places * stride + columns, w, inside)


def operand_rows(block: RowBlock, out: Tensor) -> Tensor:
    """Gather, normalise and narrow in one pass."""
    _launch(_operand, block, out, out.stride(0))
    return out


@triton.jit
def _gradient(
    w: tl.tensor, product: tl.tensor, owners: tl.tensor, sums: tl.tensor, uniform: tl.tensor,
    columns: tl.tensor, rows_inside: tl.tensor, WIDTH: tl.constexpr, NORMALIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The gradient for `w`, given pointers to these rows' product and owners."""
    inside = rows_inside & (columns < WIDTH)
    gradient = tl.load(product, inside, 0.0).to(tl.float32)
    owner = tl.load(owners, rows_inside, -1)
    gradient += tl.load(sums + owner.to(tl.int64) * WIDTH + columns, inside & (owner >= 0), 0.0)
    if uniform is not None:
        gradient += tl.where(inside, tl.load(uniform + columns, columns < WIDTH, 0.0), 0.0)
    if NORMALIZE:
        inverse = inverse_norms(w)
        gradient = (gradient - w * (tl.sum(gradient * w, 1)[:, None] * inverse * inverse)) * inverse
    return gradient


@triton.jit
def _real(live: tl.tensor, first: tl.tensor, size: tl.tensor, places: tl.tensor) -> tl.tensor:
    real = places < size
    if live is not None:
        real &= tl.load(live + first + places, real, 0.0) > 0
    return real


@triton.jit(do_not_specialize=["first", "size"])
def _finish(
    weight: tl.tensor, rows: tl.tensor, first: tl.tensor, size: tl.tensor, live: tl.tensor,
    product: tl.tensor, stride: tl.tensor, owners: tl.tensor, sums: tl.tensor, uniform: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    places, columns, at, inside = _locate(rows, first, size, WIDTH, ROWS, COLUMNS)
    mine, real = product + places * stride + columns, _real(live, first, size, places)
    if not NORMALIZE and uniform is None:
        # Only the targets' rows change.
        real &= tl.load(owners + first + places, real, -1) >= 0
        inside &= real
    w = tl.load(weight + at, inside, 0.0)
    gradient = _gradient(
        w, mine, owners + first + places, sums, uniform, columns, real, WIDTH, NORMALIZE
    )
    tl.store(mine, gradient, inside)


def finish_gradient(block: RowBlock, product: Tensor, terms: ExtraTerms) -> None:
    """Turn a float32 product into the gradient, in place."""
    _launch(_finish, block, block.live, product, product.stride(0), *terms)


@triton.jit(do_not_specialize=["first", "size"])
def _update(
    weight: tl.tensor, rows: tl.tensor, first: tl.tensor, size: tl.tensor, live: tl.tensor,
    product: tl.tensor, stride: tl.tensor, owners: tl.tensor, sums: tl.tensor, uniform: tl.tensor,
    operand: tl.tensor, lr: tl.tensor, scale: tl.tensor, go: tl.tensor, means: tl.tensor,
    squares: tl.tensor, step_size: tl.tensor, root: tl.tensor, decay: tl.tensor,
    momentum: tl.tensor, second: tl.tensor, bound: tl.tensor, NESTEROV: tl.constexpr,
    LR_IN_VELOCITY: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Finish the gradient, step SGD or AdamW, and write the next step's operand rows."""
    places, columns, at, inside = _locate(rows, first, size, WIDTH, ROWS, COLUMNS)
    real = _real(live, first, size, places)
    inside &= real
    stepping = inside & (tl.full((ROWS, 1), tl.load(go).to(tl.float32), tl.float32) != 0)
    w = tl.load(weight + at, inside, 0.0)
    if means is not None:
        mean = tl.load(means + at, inside, 0.0)
    if squares is not None:
        square = tl.load(squares + at, inside, 0.0)
    mine = places * stride + columns
    gradient = tl.load(scale) * _gradient(
        w, product + mine, owners + first + places, sums, uniform, columns, real, WIDTH, NORMALIZE
    )
    if squares is not None:
        # For AdamW, `momentum` and `second` are 1 - beta1 and 1 - beta2, and `bound` is epsilon.
        mean += (gradient - mean) * momentum
        square += (gradient * gradient - square) * second
        tl.store(squares + at, square, stepping)
        change = -tl.load(step_size) * mean / (tl.sqrt(square) / tl.load(root) + bound)
        change -= tl.load(lr) * decay * w
    else:
        if bound is not None:
            gradient = tl.clamp(gradient, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
        change = gradient + decay * w
        if LR_IN_VELOCITY:
            change *= -tl.load(lr)
        if means is not None:
            mean = momentum * mean + change
            change = change + momentum * mean if NESTEROV else mean
        if not LR_IN_VELOCITY:
            change *= -tl.load(lr)
    if means is not None:
        tl.store(means + at, mean, stepping)
    w = tl.where(stepping, w + change, w)
    tl.store(weight + at, w, stepping)
    if operand is not None:
        tl.store(operand + mine, w * inverse_norms(w) if NORMALIZE else w, inside)


def rule_arguments(update: Update) -> tuple[Any, ...]:
    """`update` as the kernel takes it, from `lr` on."""
    rule, scalars = update.rule, (update.lr, update.scale, update.go)
    if isinstance(rule, SGD):
        arrays = [*update.state, None, None, None, None][:4]
        numbers = (float(rule.decay), float(rule.momentum), None, float(rule.clip) or None)
        return (*scalars, *arrays, *numbers, rule.nesterov, rule.lr_in_velocity)
    means, squares, count = update.state
    floats = map(float, (rule.decay, 1 - rule.beta1, 1 - rule.beta2, rule.eps))
    return (*scalars, means, squares, *rule.corrections(update.lr, count), *floats, False, False)


def update_rows(
    block: RowBlock, product: Tensor, terms: ExtraTerms, operand: Tensor | None,
    arguments: tuple[Any, ...],
) -> None:  # fmt: skip
    """`operand`, if given, has the product's row stride."""
    _launch(_update, block, block.live, product, product.stride(0), *terms, operand, *arguments)
