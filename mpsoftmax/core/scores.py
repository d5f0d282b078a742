"""What `head.scores` returns, for losses that users write themselves."""

from __future__ import annotations

import math
from typing import NamedTuple

from mpsoftmax.core.loss import soft_cap
from mpsoftmax.core.ops import Array, Ops
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.core.sharded_call import ShardedCall


class RowScores(NamedTuple):
    """`target` has the labels' shape, and the others have a number for each row.

    With one label a row, the plain loss is `softplus(others - target)`. An ignored row has
    0, -1e30 and 0, so that it has no loss and is not counted as right.
    """

    target: Array  # the label's logit, scaled but without the margin
    others: Array  # the log-sum-exp of the logits that are none of the row's labels
    highest: Array  # the largest other logit before any filtering; it has no gradient


def scores_and_gradients(call: ShardedCall) -> tuple[Array, Array]:
    """The (B, K + 2) columns of `RowScores` and, if asked for, this process's gradients.

    Those are (b, K + 1, D), of each `target` and of `others`. The backward pass combines them.
    """
    ops, settings, report = call.ops, call.settings, call.merge(call.scan())
    target, highest, counted = report.target, report.highest, report.counted
    target_slope = counted
    if call.forwards[0].pairs is not None:
        target_slope, target = (a.reshape((counted.shape[0], -1)) for a in call.targets())
        counted = ops.column_max(ops.transpose(target_slope))
    if (cap := settings.options.softcap) is not None:
        if settings.embedding_gradient or settings.weight_gradient:
            _, (slope,) = ops.differentiate(lambda z: soft_cap(ops, z, cap), [target])
            target_slope = slope * target_slope
        target, highest = soft_cap(ops, target, cap), soft_cap(ops, highest, cap)
    others = report.others * counted + (1 - counted) * FLOOR
    values = _table(ops, target, others, ops.clip(highest, FLOOR, math.inf) * counted)
    call.record(report.others, _table(ops, target_slope, counted))
    return values, call.score_gradients() if settings.embedding_gradient else None


def _table(ops: Ops, targets: Array, *columns: Array) -> Array:
    if targets.ndim == 1:
        return ops.columns([targets, *columns])
    return ops.beside([targets, ops.columns(columns)])
