"""The sharded part of a call: each row's scores over all classes, and their gradients.

A row's loss depends on the classes only through its target's logit and `others`, the log-sum-exp
of the other logits. Nothing is subtracted from a denominator, so nothing cancels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.ops import Array, Index
from mpsoftmax.core.options import Options
from mpsoftmax.core.passes import FLOOR, Sums
from mpsoftmax.core.shard import Shard, in_turn

# Up to this many processes, each takes every shard's report. Beyond it the reports would outweigh
# the embeddings, so each process merges those of its own rows, and one more exchange follows.
FEW_PROCESSES = 32


class CallSettings(NamedTuple):
    options: Options
    dtype: str  # of the products' operands
    training: bool
    embedding_gradient: bool
    weight_gradient: bool
    # The integer that chooses the sample, on the host or on the device.
    key: Index = 0
    # The margin's running values, which a training call updates in place.
    margin_state: Array = None


class Report(NamedTuple):
    """The (B,) columns that a shard sends, or that all shards' merge to."""

    others: Array
    counted: Array  # 1 if a shard owns the row's label; else the row is ignored
    target: Array
    # With label smoothing: the sum of all logits, and their number.
    logit_sum: Array = None
    class_count: Array = None


class ShardedCall:
    """One call over this process's shards. `inputs` has the global batch for each of them."""

    def __init__(
        self,
        shards: Sequence[Shard],
        exchange: Exchange,
        inputs: Sequence[tuple[Array, Index]],
        settings: CallSettings,
    ) -> None:
        self.shards, self.exchange, self.settings = shards, exchange, settings
        self.ops, self.embeddings = exchange.ops, inputs[0][0]
        key = settings.key if settings.training and settings.options.sample_rate < 1 else None
        self.forwards = [shard.new_pass(settings.options, settings.dtype) for shard in shards]
        for shard, forward, batch in zip(shards, self.forwards, inputs, strict=True):
            shard.engine.prepare(forward, *batch, key)
        wanted = (settings.embedding_gradient, settings.weight_gradient)
        self._parts = [(s.engine, f, Sums(*wanted)) for s, f in zip(shards, self.forwards)]

    def scan(self) -> Array:
        """The (S, B, k) reports of all shards. One small exchange."""
        in_turn(engine.scan(forward, sums) for engine, forward, sums in self._parts)
        reports, exchange = [sums.report for _, _, sums in self._parts], self.exchange
        if exchange.processes <= FEW_PROCESSES:
            return exchange.gather(reports)
        merged = [column for column in self.merge(exchange.collect(reports)) if column is not None]
        return self.ops.stack(exchange.share(self.ops.columns(merged))[:1])

    def merge(self, reports: Array) -> Report:
        ops = self.ops
        parts = ops.clip(ops.split_columns(reports)[0], FLOOR, math.inf)
        top = ops.column_max(parts)
        others = ops.log(ops.column_sum(ops.exp(parts - top.reshape((1, -1))))) + top
        return Report(others, *ops.split_columns(ops.column_sum(reports))[1:])

    def record(self, others: Array, slopes: Array) -> None:
        """Give every forward pass what its gradients need."""
        for shard, forward in zip(self.shards, self.forwards):
            forward.others, forward.slopes = shard.ops.fetch(others), shard.ops.fetch(slopes)

    def embedding_gradient(self) -> Array:
        """(b, D), for this process's rows. One exchange of (B, D) arrays."""
        parts = [engine.embedding_gradient(f, sums, f.slopes) for engine, f, sums in self._parts]
        return self.exchange.total(parts)
