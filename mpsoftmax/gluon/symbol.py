"""The head as a Symbol graph whose shards are `ctx_group`s, for `mx.mod.Module`.

On GPUs, MXNet fuses neighbouring pointwise operators into one CUDA kernel, which asks three things
of this graph. Fusion ignores groups, so `_border` stands on both sides of every edge between two.
It pastes scalars into the kernel's source, so none may be NaN or infinite. And it rounds scalars
and `floor` to float32, so labels go only through operators that it leaves alone.
"""

from __future__ import annotations

from typing import Any

from mpsoftmax.core.initial import DEFAULT_STD
from mpsoftmax.core.loss import row_losses
from mpsoftmax.core.margins import MarginInputs
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import split_evenly
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.core.sharded_call import Report
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.ndarray_ops import ElementwiseOps
from mpsoftmax.gluon.store import ShardStore

sym = mx.sym
# MXNet sums the gradients of 8 or more consumers in place, and across groups that sum is wrong.
_FAN_OUT = 4


class SymbolForm:
    def __init__(self, store: ShardStore, prefix: str) -> None:
        self._store, self._holders, self._prefix = store, store.holders, prefix
        self._ops = ElementwiseOps()

    @property
    def _options(self) -> Options:
        return self._store.options

    def _group(self, shards: range) -> str:
        return f"{self._prefix}shards{shards.start}to{shards.stop - 1}"

    def _children(self, shards: range) -> list[range]:
        return split_evenly(shards, min(_FAN_OUT, len(shards))) if len(shards) > 1 else []

    def group2ctxs(self) -> dict[str, Any]:
        nodes = [range(len(self._holders))]
        for node in nodes:
            nodes += self._children(node)
        return {self._group(node): self._holders[node.start].ctx for node in nodes}

    def _spread(self, x: Any, shards: range) -> list[Any]:
        """`x` in each shard's group, by a tree. Nodes without groups of their own would merge."""
        with mx.AttrScope(ctx_group=self._group(shards)):
            x = _border(x)
        return [leaf for child in self._children(shards) for leaf in self._spread(x, child)] or [x]

    def loss(self, data: Any, label: Any) -> Any:
        self._check(data, label)
        options, everyone = self._options, range(len(self._holders))
        with mx.AttrScope(ctx_group=self._group(everyone)):
            x = sym.cast(data, "float32")
            x = (self._unit_rows(x) if options.unit_embeddings else x) * options.scale
            classes, counted, nan_if_bad = self._labels(
                sym.reshape(sym.stop_gradient(label), (-1,))
            )
        reports = [
            self._report(number, copy, classes)
            for number, copy in enumerate(self._spread(x, everyone))
        ]
        with mx.AttrScope(ctx_group=self._group(everyone)):
            # `stack` is this group's border.
            others, targets, sums = (sym.stack(*parts, axis=1) for parts in zip(*reports))
            totals = (sym.sum(targets, axis=1), sym.sum(sums, axis=1), options.num_classes)
            scores = Report(_log_sum_exp(others), counted, *totals)
            return row_losses(self._ops, options, scores, MarginInputs()) + nan_if_bad

    def _check(self, data: Any, label: Any) -> None:
        for name, value in (("data", data), ("label", label)):
            if not isinstance(value, sym.Symbol):
                raise TypeError(f"{name} must be a Symbol, not {type(value).__name__}")
        options, margin = self._options, self._options.margin
        lacking = {
            **dict.fromkeys(options.nonlinear_options.values(), True),
            f"sample_rate={options.sample_rate}": options.sample_rate < 1,
            "gradient_samples": options.gradient_samples is not None,
            type(margin).__name__: margin is not None and (margin._reads_lengths or margin._state),
            f"engine={options.engine!r}": options.engine in ("cuda", "triton"),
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
        nan_if_bad = sym.zeros_like(good) / good
        return sym.stop_gradient(classes), sym.stop_gradient(counted), sym.stop_gradient(nan_if_bad)

    def _unit_rows(self, a: Any) -> Any:
        return sym.broadcast_mul(a, self._ops.inverse_root(sym.sum(a * a, axis=1, keepdims=True)))

    def _report(self, number: int, x: Any, classes: Any) -> tuple[Any, Any, Any]:
        """Per row: the non-targets' log-sum-exp, the target's logit or 0, and the logits' sum."""
        holder = self._holders[number]
        rows = holder.shard.classes
        with mx.AttrScope(ctx_group=self._group(range(number, number + 1))):
            arrays = {role: _variable(parameter) for role, parameter in holder.parameters.items()}
            if self._options.unit_weights:
                arrays["weight"] = self._unit_rows(arrays["weight"])
            logits = sym.FullyConnected(
                x, **arrays, num_hidden=len(rows), no_bias="bias" not in arrays
            )
            places = sym.broadcast_sub(classes, sym.full((1,), rows.start, "float64"))
            target = sym.stop_gradient(sym.one_hot(sym.cast(places, "int64"), len(rows)))
            others = _log_sum_exp(sym.where(target, target * FLOOR, logits))
            # A `sum` is a border already.
            return _border(others), sym.sum(logits * target, axis=1), sym.sum(logits, axis=1)


def _border(a: Any) -> Any:
    """A copy that is never fused, and whose gradient stays in its group as well."""
    return sym.concat(a, dim=0)


def _log_sum_exp(a: Any) -> Any:
    top = sym.stop_gradient(sym.max(a, axis=1))
    return sym.log(sym.sum(sym.exp(sym.broadcast_sub(a, sym.expand_dims(top, 1))), axis=1)) + top


def _variable(parameter: Any) -> Any:
    init = mx.init.Normal(DEFAULT_STD) if parameter.role == "weight" else mx.init.Zero()
    rates = {"lr_mult": parameter.lr_mult, "wd_mult": parameter.wd_mult}
    return sym.var(parameter.name, shape=parameter.shape, dtype="float32", init=init, **rates)
