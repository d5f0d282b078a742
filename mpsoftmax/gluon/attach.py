"""Puts results that were computed outside autograd into its graph, in their inputs' shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.core.passes import BackwardPass
from mpsoftmax.core.sharded_call import ShardedCall
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.recording import RecordedCall, with_gradient
from mpsoftmax.gluon.store import ShardStore


def results(
    store: ShardStore, call: ShardedCall, xs: list[Any], values: Any, gradient: Any
) -> list[Any]:
    """The engine's (b,) or (b, K + 1) values as part of autograd's graph, on each context."""
    forwards, row_shape = call.forwards, tuple(values.shape[1:])
    parts = [(len(x), x.context) for x in xs]
    gradients = [mx.nd.empty((size, *row_shape, xs[0].shape[1]), ctx) for size, ctx in parts]
    inputs = list(zip(xs, gradients, strict=True))

    def make_pass(shard: int, upstream: Any) -> BackwardPass:
        return BackwardPass(forwards[shard], upstream)

    # The graph is recorded while the devices compute, and gets its values afterwards.
    if call.settings.weight_gradient:
        recorded = RecordedCall(make_pass, row_shape, call.exchange, forwards)
        outputs = store.recorder.record(recorded, store.grad_req(), parts, inputs)
    else:
        outputs = [with_gradient(*pair) for pair in inputs]
    with mx.autograd.pause():
        store.write((gradient, gradients), (values, outputs))
        if store.monitor is not None and xs:
            rows = store.from_engine(call.exchange.own_rows(call.embeddings))
            values = store.from_engine(values)
            # The -1e30 of an ignored row's `others` is no overflow.
            store.monitor.note_call(xs, rows, values.clip(-1e9, 1e38) if row_shape else values)
    return outputs


def scores(
    store: ShardStore, call: ShardedCall, xs: list[Any], found: tuple[Any, Any], labels: np.ndarray
) -> list[Any]:
    """As `results`, for the (b, K + 2) scores and their gradients. The last score has none."""
    (values, gradient), tables = found, []
    pairs = results(store, call, xs, values[:, :-1], gradient)
    with mx.autograd.pause():
        constants = store.scatter(values, [(len(x), x.context) for x in xs])
    for pair, constant, rows in zip(pairs, constants, consecutive(map(len, xs))):
        table = mx.nd.concat(pair, constant[:, -1:], dim=1)
        if not (counted := labels[as_slice(rows)] != store.options.ignore_index).all():
            # Unlike a factor of 0, this also stops a NaN that a loss makes of an ignored label.
            of_rows = counted.reshape(len(rows), -1).any(1)
            counted = np.column_stack([counted, of_rows, of_rows])
            table = mx.nd.where(mx.nd.array(counted, table.context), table, constant)
        tables.append(table)
    return tables


def score_columns(table: Any) -> list[Any]:
    """The targets, `others` and `highest`."""
    if table.shape[1] == 3:
        return table.split(3, axis=1, squeeze_axis=True)
    return [table.slice_axis(1, *columns) for columns in ((0, -2), (-2, -1), (-1, None))]


def shaped(
    parts: Sequence[Any],
    layout: Sequence[tuple[tuple[int, ...], mx.Context]],
    dtype: str = "float32",
) -> list[Any]:
    """An array of each (shape, context), given the `parts` for those that are not empty."""
    remaining, outputs = iter(parts), []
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
