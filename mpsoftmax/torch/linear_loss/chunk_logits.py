"""What `linear_log_probs` takes from a chunk's logits, in each pass.

A class's gap is its capped logit less the row's largest, over the temperature.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.passes import FLOOR
from mpsoftmax.engines.tensor_ops import TensorOps

# Its exponential is 0 in float32. Gaps stop here, since 0 times minus infinity would be NaN.
LEAST_GAP = -200.0


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    cap: float | None
    scale: float  # one over the temperature

    def gaps(self, logits: Tensor, top: Tensor) -> Tensor:
        """In place."""
        return logits.sub_(top).mul_(self.scale).clamp_(min=LEAST_GAP)


class Summary(NamedTuple):
    """Of each row's logits for some of the classes."""

    top: Tensor  # the largest, after the cap
    total: Tensor  # the sum of exp(gap)
    moment: Tensor  # the sum of exp(gap) * gap
    argmax: Tensor


class Slopes(NamedTuple):
    """For each row. The derivative for a capped logit is `exp(gap) * (base + tilt * gap)`."""

    top: Tensor
    base: Tensor
    tilt: Tensor


def merged(parts: Summary, layer: Layer) -> Summary:
    """From the (parts, R) summaries of consecutive ranges of classes: of tiles, or of ranks."""
    top, best_part = parts.top.max(0)
    gaps = layer.gaps(parts.top, top)
    factors = gaps.exp()
    moment = (factors * parts.moment.addcmul(parts.total, gaps)).sum(0)
    argmax = parts.argmax.gather(0, best_part[None])[0].long()
    return Summary(top, (factors * parts.total).sum(0), moment, argmax)


def summarise(x: Tensor, layer: Layer, engine: str) -> Summary:
    if engine == "triton":
        from mpsoftmax.engines.triton.chunk_logits import tile_summaries

        return merged(tile_summaries(x, layer, Summary), layer)
    logits = _capped_logits(x, layer)
    top, argmax = logits.max(0)
    gaps = layer.gaps(logits, top.clamp_(min=FLOOR))
    values = gaps.exp()
    return Summary(top, values.sum(0), gaps.mul_(values).sum(0), argmax)


def store_gradient(x: Tensor, layer: Layer, slopes: Slopes, out: Tensor, engine: str) -> None:
    """Fill `out` (C, R) with the derivatives for the logits before the cap."""
    if engine == "triton":
        from mpsoftmax.engines.triton import chunk_logits

        chunk_logits.store_gradient(x, layer, slopes, out)
        return
    logits = _capped_logits(x, layer)
    cap_slopes = None if layer.cap is None else cap_slope(logits, layer.cap)
    gaps = layer.gaps(logits, slopes.top)
    values = gaps.exp() if cap_slopes is None else cap_slopes.mul_(gaps.exp())
    torch.mul(values, gaps.mul_(slopes.tilt).add_(slopes.base), out=out)


def cap_slope(capped: Tensor, cap: float) -> Tensor:
    return (capped / cap).square_().neg_().add_(1).clamp_(min=0)


def _capped_logits(x: Tensor, layer: Layer) -> Tensor:
    """(C, R). Minus infinity stays, since under a cap it stands for an absent class."""
    logits = TensorOps(x.device).matmul(layer.weight, x, flip="b")
    if layer.bias is not None:
        logits += layer.bias[:, None]
    if layer.cap is None:
        return logits
    absent = logits == -math.inf
    return logits.div_(layer.cap).tanh_().mul_(layer.cap).masked_fill_(absent, -math.inf)
