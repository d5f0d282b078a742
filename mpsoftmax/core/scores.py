"""What `head.scores` returns, for losses that users write themselves."""

from __future__ import annotations

import math
from typing import NamedTuple

from mpsoftmax.core.loss import soft_cap
from mpsoftmax.core.ops import Array
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.core.sharded_call import ShardedCall


class RowScores(NamedTuple):
    """Each has the labels' shape. The plain loss is `softplus(others - target)`.

    An ignored row has 0, -1e30 and 0, so that it has no loss and is not counted as right.
    """

    target: Array  # the label's logit, scaled but without the margin
    others: Array  # the log-sum-exp of all other logits
    highest: Array  # the largest other logit before any filtering; it has no gradient


def scores_and_gradients(call: ShardedCall) -> tuple[Array, Array]:
    """The (B, 3) columns of `RowScores` and, if asked for, this process's (b, 2, D) gradients.

    Those are of each row's `target` and `others`, so the backward pass only has to combine them.
    """
    ops, settings, report = call.ops, call.settings, call.merge(call.scan())
    target, highest, counted = report.target, report.highest, report.counted
    target_slope = counted
    if (cap := settings.options.softcap) is not None:
        if settings.embedding_gradient or settings.weight_gradient:
            _, (slope,) = ops.differentiate(lambda z: soft_cap(ops, z, cap), [target])
            target_slope = slope * counted
        target, highest = soft_cap(ops, target, cap), soft_cap(ops, highest, cap)
    others = report.others * counted + (1 - counted) * FLOOR
    values = ops.columns([target, others, ops.clip(highest, FLOOR, math.inf) * counted])
    call.record(report.others, ops.columns([target_slope, counted]))
    return values, call.score_gradients() if settings.embedding_gradient else None
