"""The sharded part of a call: each row's scores over all classes, and their gradients.

A row's loss depends on the classes only through its target's logit and `others`, the log-sum-exp
of the other logits. Nothing is subtracted from a denominator, so nothing cancels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import FLOOR, Sums
from mpsoftmax.core.shard import Shard, interleave

# Up to this many processes, each takes every shard's report. Beyond it the reports would outweigh
# the embeddings, so each process merges those of its own rows, and one more exchange follows.
FEW_PROCESSES = 32


class CallSettings(NamedTuple):
    options: Options
    dtype: str  # of the products' operands
    embedding_gradient: bool
    weight_gradient: bool
    # The integer that chooses the sample or the draws, on the host or on the device; or None.
    key: Index = None
    # The margin's running values, and whether this call updates them, in place.
    margin_state: Array = None
    tracking: bool = False
    # Whether the call is for `head.scores`, which has no margin and no smoothing.
    for_scores: bool = False


class Report(NamedTuple):
    """The (B,) columns that a shard sends, or that all shards' merge to."""

    others: Array
    counted: Array  # 1 if a shard owns the row's label; else the row is ignored
    target: Array
    # With label smoothing: the sum of all logits, and their number.
    logit_sum: Array = None
    class_count: Array = None
    highest: Array = None  # instead of those two, for `head.scores`


class ShardedCall:
    """One call over this process's shards. `inputs` has the global batch for each of them.

    The labels are (B,), or (B, K) for `head.scores`.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        exchange: Exchange,
        inputs: Sequence[tuple[Array, Index]],
        settings: CallSettings,
    ) -> None:
        self.shards, self.exchange, self.settings = shards, exchange, settings
        self.ops, self.embeddings = exchange.ops, inputs[0][0]
        options = settings.options
        if settings.for_scores and options.label_smoothing:
            options = replace(options, label_smoothing=0)
        self.forwards = [shard.new_pass(options, settings.dtype) for shard in shards]
        for shard, forward, batch in zip(shards, self.forwards, inputs, strict=True):
            forward.finds_highest = settings.for_scores
            if options.gradient_samples and settings.key is not None:
                forward.draw_key = shard.ops.index_range(1) + settings.key
            shard.engine.prepare(forward, *batch, settings.key if options.sample_rate < 1 else None)
        wanted = (settings.embedding_gradient, settings.weight_gradient)
        self._parts = [(s.engine, f, Sums(*wanted)) for s, f in zip(shards, self.forwards)]

    def targets(self) -> tuple[Array, Array]:
        """`Report.counted` and `Report.target` of each label, by one more small exchange."""
        batches = [(shard.ops, f.labelled) for shard, f in zip(self.shards, self.forwards)]
        parts = [ops.columns([batch.owned, batch.target]) for ops, batch in batches]
        counted, target = self.ops.split_columns(self.ops.column_sum(self.exchange.gather(parts)))
        return counted, target

    def scan(self) -> Array:
        """The (S, B, k) reports of all shards. One small exchange."""
        interleave(engine.scan(forward, sums) for engine, forward, sums in self._parts)
        reports, exchange = [sums.report for _, _, sums in self._parts], self.exchange
        if exchange.processes <= FEW_PROCESSES:
            return exchange.gather(reports)
        merged = [column for column in self.merge(exchange.collect(reports)) if column is not None]
        return self.ops.stack(exchange.share(self.ops.columns(merged))[:1])

    def merge(self, reports: Array) -> Report:
        ops = self.ops
        columns = ops.split_columns(reports)
        parts = ops.clip(columns[0], FLOOR, math.inf)
        top = ops.column_max(parts)
        others = ops.log(ops.column_sum(ops.exp(parts - top.reshape((1, -1))))) + top
        _, counted, target, *smoothing = ops.split_columns(ops.column_sum(reports))
        if self.settings.for_scores:
            return Report(others, counted, target, highest=ops.column_max(columns[3]))
        return Report(others, counted, target, *smoothing)

    def record(self, others: Array, slopes: Array) -> None:
        """Give every forward pass what its gradients need."""
        for shard, forward in zip(self.shards, self.forwards):
            forward.others, forward.slopes = shard.ops.fetch(others), shard.ops.fetch(slopes)

    def embedding_gradient(self) -> Array:
        """(b, D), for this process's rows. One exchange of (B, D) arrays."""
        parts = [engine.embedding_gradient(f, sums, f.slopes) for engine, f, sums in self._parts]
        return self.exchange.total(parts)

    def score_gradients(self) -> Array:
        """(b, K + 1, D): the same, for the slope of each target and that of `others` apart."""
        parts = []
        for shard, (engine, forward, sums) in zip(self.shards, self._parts):
            ops, (target, others) = shard.ops, forward.split_slopes(shard.ops, forward.slopes)
            zero, shape = ops.full(others.shape, 0), (others.shape[0], -1, forward.options.width)
            if forward.pairs is None:
                of_targets = engine.embedding_gradient(forward, sums, ops.columns([target, zero]))
            else:
                of_targets = engine.pair_gradients(forward, target)
            of_others = engine.embedding_gradient(forward, sums, ops.columns([zero, others]))
            parts.append(ops.beside([of_targets.reshape(shape), of_others.reshape(shape)]))
        return self.exchange.total(parts)
