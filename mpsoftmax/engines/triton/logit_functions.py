"""Functions of a single non-target logit, with their slopes. `native.py` states them plainly."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from mpsoftmax.core.passes import ForwardPass

_SOFTCAP, _FILTER, _CURRICULUM = (tl.constexpr(number) for number in (1, 2, 3))
_MINUS_INFINITY, _LOG2_E = tl.constexpr(-math.inf), tl.constexpr(math.log2(math.e))


def function_of(forward: ForwardPass) -> tuple[int, float]:
    """The function's number, or 0 for none, and the one value that it needs."""
    options = forward.options
    if options.softcap is not None:
        return _SOFTCAP.value, options.softcap
    if options.interclass_threshold is not None:
        return _FILTER.value, options.interclass_threshold * options.scale
    return 0 if forward.curriculum is None else _CURRICULUM.value, options.scale


@triton.jit
def tanh(u: tl.tensor) -> tl.tensor:
    """Near 0 the quotient would lose its digits, so there it is the series."""
    square = u * u
    series = u * (1 - square * (1 / 3 - square * (2 / 15)))
    return tl.where(square < 0.01, series, 1 - 2 / (tl.exp2(u * (2 * _LOG2_E)) + 1))


@triton.jit
def apply_function(
    logits: tl.tensor, terms: tl.tuple, rows: tl.tensor, real: tl.tensor, FUNCTION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The new logits and their slopes. Minus infinity stays, with a finite slope."""
    slopes = 1.0
    if FUNCTION == _SOFTCAP:
        ratio = tanh(logits * (1 / terms.limit))
        slopes = 1 - ratio * ratio
        logits = tl.where(logits == _MINUS_INFINITY, logits, ratio * terms.limit)
    elif FUNCTION == _FILTER:
        dropped = logits > terms.limit
        logits, slopes = tl.where(dropped, 0.0, logits), tl.where(dropped, 0.0, 1.0)
    elif FUNCTION == _CURRICULUM:
        hard = logits > tl.load(terms.curriculum + rows * 2, real, 0.0)[:, None]
        cosine = logits * (1 / terms.limit)
        factor = tl.load(terms.curriculum + rows * 2 + 1, real, 0.0)[:, None] + cosine
        slopes = tl.where(hard, factor + cosine, 1.0)
        logits = tl.where(hard, logits * factor, logits)
    return logits, slopes
