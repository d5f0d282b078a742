"""The head as a Symbol graph whose shards are `ctx_group`s, for `mx.mod.Module`.

On GPUs, MXNet fuses neighbouring pointwise operators into one CUDA kernel, which asks three things
of this graph. Fusion ignores groups, so `_border` stands on both sides of every edge between two.
It pastes scalars into the kernel's source, so none may be NaN or infinite. And it rounds scalars
and `floor` to float32, so labels go only through operators that it leaves alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpsoftmax.core.call import FLOOR
from mpsoftmax.core.initial import DEFAULT_STD
from mpsoftmax.core.margins import AdaFace
from mpsoftmax.core.partition import split_evenly
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.ndarray_ops import ElementwiseOps
from mpsoftmax.gluon.piece import Piece

sym = mx.sym
# MXNet sums the gradients of 8 or more consumers in place, and across groups that sum is wrong.
_FAN_OUT = 4


class SymbolForm:
    def __init__(self, pieces: Sequence[Piece], prefix: str) -> None:
        self._pieces, self._prefix = pieces, prefix
        self._options = pieces[0].shard.options
        self._ops = ElementwiseOps(sym)

    def _group(self, pieces: range) -> str:
        return f"{self._prefix}shards{pieces.start}to{pieces.stop - 1}"

    def _children(self, pieces: range) -> list[range]:
        return split_evenly(pieces, min(_FAN_OUT, len(pieces))) if len(pieces) > 1 else []

    def group2ctxs(self) -> dict[str, Any]:
        nodes = [range(len(self._pieces))]
        for node in nodes:
            nodes += self._children(node)
        return {self._group(node): self._pieces[node.start].ctx for node in nodes}

    def _spread(self, x: Any, pieces: range) -> list[Any]:
        """`x` in each piece's group, by a tree. Nodes without groups of their own would merge."""
        with mx.AttrScope(ctx_group=self._group(pieces)):
            x = _border(x)
        return [leaf for child in self._children(pieces) for leaf in self._spread(x, child)] or [x]

    def loss(self, data: Any, label: Any) -> Any:
        self._check(data, label)
        options, everyone = self._options, range(len(self._pieces))
        with mx.AttrScope(ctx_group=self._group(everyone)):
            x = sym.cast(data, "float32")
            x = (self._unit_rows(x) if options.unit_embeddings else x) * options.scale
            classes, counted, poison = self._labels(sym.reshape(sym.stop_gradient(label), (-1,)))
        reports = [
            self._report(number, copy, classes)
            for number, copy in enumerate(self._spread(x, everyone))
        ]
        with mx.AttrScope(ctx_group=self._group(everyone)):
            # `stack` is this group's border.
            negs, raws, sums = (sym.stack(*parts, axis=1) for parts in zip(*reports, strict=True))
            raw = target = sym.sum(raws, axis=1)
            if options.margin is not None:
                cosine = sym.stop_gradient(raw) / options.scale
                value, slope = options.margin._apply(self._ops, cosine, None)
                target = _with_slope(value * options.scale, slope, raw)
            gap = _log_sum_exp(negs) - target
            losses = _with_slope(self._ops.softplus(gap), sym.sigmoid(gap), gap)
            if options.label_smoothing:
                mean = (sym.sum(sums, axis=1) - raw + target) / options.num_classes
                losses = losses + (target - mean) * options.label_smoothing
            return losses * counted + poison

    def _check(self, data: Any, label: Any) -> None:
        for name, value in (("data", data), ("label", label)):
            if not isinstance(value, sym.Symbol):
                raise TypeError(f"{name} must be a Symbol, not {type(value).__name__}")
        options = self._options
        lacking = {
            f"sample_rate={options.sample_rate}": options.sample_rate < 1,
            "AdaFace": isinstance(options.margin, AdaFace),
            "engine='triton'": options.engine == "triton",
        }
        for name, asked in lacking.items():
            if asked:
                raise ValueError(f"the Symbol form does not support {name}: call the head instead")

    def _labels(self, label: Any) -> tuple[Any, Any, Any]:
        """Float64 classes or -1, 1 for each counted row, and NaN for each bad one or else 0."""
        num_classes, ignore_index = self._options.num_classes, self._options.ignore_index
        wide = sym.cast(label, "float64")
        valid = (wide >= 0) * (wide < num_classes) * (wide % 1 == 0)
        counted = valid if ignore_index is None else valid * (wide != ignore_index)
        good = valid if ignore_index is None else counted + (wide == ignore_index)
        # A type holds every class if it holds the largest odd one.
        odd = (num_classes - 2) | 1
        good = good * (sym.cast(sym.maximum(sym.zeros_like(label), odd), "float64") == odd)
        classes = sym.where(counted, wide, -sym.ones_like(wide))
        counted, good = sym.cast(counted, "float32"), sym.cast(good, "float32")
        poison = sym.zeros_like(good) / good
        return sym.stop_gradient(classes), sym.stop_gradient(counted), sym.stop_gradient(poison)

    def _unit_rows(self, a: Any) -> Any:
        return sym.broadcast_mul(a, self._ops.inverse_root(sym.sum(a * a, axis=1, keepdims=True)))

    def _report(self, number: int, x: Any, classes: Any) -> tuple[Any, Any, Any]:
        """Per row: the non-targets' log-sum-exp, the target's logit or 0, and the logits' sum."""
        piece, inits = (
            self._pieces[number],
            {"weight": mx.init.Normal(DEFAULT_STD), "bias": mx.init.Zero()},
        )
        rows = piece.shard.classes
        with mx.AttrScope(ctx_group=self._group(range(number, number + 1))):
            arrays = {
                role: sym.var(
                    p.name, shape=p.shape, dtype="float32", init=inits[role], lr_mult=p.lr_mult,
                    wd_mult=p.wd_mult,
                )
                for role, p in piece.parameters.items()
            }  # fmt: skip
            if self._options.unit_weights:
                arrays["weight"] = self._unit_rows(arrays["weight"])
            logits = sym.FullyConnected(
                x, **arrays, num_hidden=len(rows), no_bias="bias" not in arrays
            )
            places = sym.broadcast_sub(classes, sym.full((1,), rows.start, "float64"))
            target = sym.stop_gradient(sym.one_hot(sym.cast(places, "int64"), len(rows)))
            neg = _log_sum_exp(sym.where(target, target * FLOOR, logits))
            # A `sum` is a border already.
            return _border(neg), sym.sum(logits * target, axis=1), sym.sum(logits, axis=1)


def _border(a: Any) -> Any:
    """A copy that is never fused, and whose gradient stays in its group as well."""
    return sym.concat(a, dim=0)


def _log_sum_exp(a: Any) -> Any:
    top = sym.stop_gradient(sym.max(a, axis=1))
    return sym.log(sym.sum(sym.exp(sym.broadcast_sub(a, sym.expand_dims(top, 1))), axis=1)) + top


def _with_slope(value: Any, slope: Any, of: Any) -> Any:
    """`value`, whose derivative for `of` is `slope`."""
    return sym.stop_gradient(value) + sym.stop_gradient(slope) * (of - sym.stop_gradient(of))
