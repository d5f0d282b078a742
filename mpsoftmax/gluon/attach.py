"""Puts results that were computed outside autograd into its graph, in their inputs' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpsoftmax.gluon.compat import mx


def with_gradient(losses: Any, x: Any, gradient: Any) -> Any:
    """`losses`, plus zeros that give each row of `x` its finished `gradient`.

    `autograd.Function` would lose `grad_req="add"`, and fails on a frozen trunk.
    """
    products = mx.nd.batch_dot(mx.nd.expand_dims(x, 1), gradient.reshape((*gradient.shape, 1)))
    linear = mx.nd.reshape(products, (-1,))
    return losses + (linear - mx.nd.stop_gradient(linear))


def shaped(
    results: Sequence[Any], layout: Sequence[tuple[tuple[int, ...], mx.Context]],
    dtype: str = "float32",
) -> list[Any]:  # fmt: skip
    """An array of each (shape, context), given the `results` of those that are not empty."""
    remaining, outputs = iter(results), []
    for shape, ctx in layout:
        if 0 in shape:
            outputs.append(_empty(shape, ctx, dtype))
        else:
            result = next(remaining)
            outputs.append(result if result.shape == shape else mx.nd.reshape(result, shape))
    return outputs


def _empty(shape: tuple[int, ...], ctx: mx.Context, dtype: str) -> Any:
    """Under `record` it is part of a graph, so that `backward` accepts it."""
    leaf = mx.nd.empty(shape, ctx, dtype)
    if not mx.autograd.is_recording():
        return leaf
    leaf.attach_grad()
    return leaf + 0
