"""Puts results that were computed outside autograd into its graph, in their inputs' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpsoftmax.gluon.compat import mx


def with_gradient(x: Any, gradient: Any) -> Any:
    """(b,) or (b, k) numbers whose gradients for the rows of `x` are the (b, [k,] D) `gradient`.

    The caller may overwrite both the result and `gradient` before the backward pass.
    `autograd.Function` would lose `grad_req="add"`, and fails on a frozen trunk.
    """
    # MXNet runs a backward pass in bulks of operators, and a copy ends one. So the head can read
    # its upstream factors without waiting for the embeddings' gradient and the trunk's.
    if gradient.ndim == 3:
        return mx.nd.sum(mx.nd.broadcast_mul(x.expand_dims(1), gradient), axis=2).copy()
    return mx.nd.sum(mx.nd.elemwise_mul(x, gradient), axis=1).copy()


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
