"""Label smoothing's terms, which are sums over all classes or over the whole batch."""

from __future__ import annotations

from mpsoftmax.core.ops import Array, Ops
from mpsoftmax.core.passes import ForwardPass, Sums
from mpsoftmax.engines.cuda.blocks import ClassRows
from mpsoftmax.engines.cuda.launch import ROW_TOTAL


def add_class_rows(
    ops: Ops, sums: Sums, forward: ForwardPass, block: range, rows: ClassRows
) -> None:
    """The sum is a product with a constant, which is small enough for float16 not to overflow."""
    constant = ROW_TOTAL / 2 ** len(block).bit_length()
    constants = ops.full((1, len(rows.operand)), constant).astype(forward.dtype, copy=False)
    total = ops.widen(ops.matmul(constants, rows.operand)).reshape((-1,))
    sums.rows = total[: forward.options.width] / constant + sums.rows
    if rows.biases is not None:
        sums.biases = rows.biases[: len(block)].sum() + sums.biases


def full_report(ops: Ops, sums: Sums, forward: ForwardPass) -> Array:
    """`sums.report` with each row's sum of all logits, and their number."""
    logit_sum = ops.row_dot(forward.batch.x, sums.rows.reshape((1, -1))) + sums.biases
    count = ops.full(logit_sum.shape, forward.blocks[-1].stop)
    return ops.columns([*ops.split_columns(sums.report), logit_sum, count])


def shared_gradient(ops: Ops, x: Array, slopes: Array) -> Array:
    """(D + 1,): what every class's row, and then its bias, gains from the (B, 3) slopes."""
    for_sum = ops.split_columns(slopes)[2]
    return ops.concat([ops.column_sum(ops.scale_rows(x, for_sum)), for_sum.sum()])
