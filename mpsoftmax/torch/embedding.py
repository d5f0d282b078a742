"""An input embedding that shares the head's weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from mpsoftmax.core import checks
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.lookup import look_up
from mpsoftmax.core.options import dtype_name
from mpsoftmax.core.passes import LookupPass
from mpsoftmax.torch import batch
from mpsoftmax.torch.deferred import Validity
from mpsoftmax.torch.head import ShardedSoftmaxHead


class ShardedEmbedding(torch.nn.Module):
    """Looks (...) tokens up in `head`'s shards and returns float32 (..., D). Every rank calls it.

    It has no parameters of its own: move, save and optimize the head.
    """

    _head: ShardedSoftmaxHead

    def __init__(self, head: ShardedSoftmaxHead) -> None:
        super().__init__()
        if not isinstance(head, ShardedSoftmaxHead):
            raise TypeError(f"head must be a ShardedSoftmaxHead, not a {type(head).__name__}")
        # Not a child, so that a trunk that holds this module can go inside DDP.
        self.__dict__["_head"] = head

    @torch.compiler.disable
    def forward(self, tokens: Tensor) -> Tensor:
        head, deferred = self._head, self._head._deferred_gradient()
        learning = torch.is_grad_enabled() and head.weight.requires_grad

        def describe() -> batch.LocalBatch:
            batch.check_on_device("tokens", tokens, head.weight.device)
            checks.label_type(dtype_name(tokens.dtype), head.num_classes)
            return batch.LocalBatch(tokens.numel(), False, tokens.is_floating_point(), learning)

        whole, shape = batch.agree(head._ranks, describe), (*tokens.shape, head.in_features)
        shard, deferred = head._bound_shard(), deferred if learning else None
        if not any(whole.sizes):
            return shard.ops.empty(shape)
        exchange = head._ranks.exchange(shard.ops, whole.sizes)
        classes = checks.Classes(head.num_classes, noun="token")
        with batch.shared_classes(exchange, tokens, whole, classes, deferred) as shared:
            all_tokens, good = shared.as_int64()
            vectors, (rows,) = look_up([shard], exchange, [all_tokens])
        if not learning:
            return vectors.reshape(shape)
        if deferred is None:
            source = _Rows.apply(head.weight, shard.ops, rows)
        else:
            source = vectors.new_empty(()).expand(len(rows), head.in_features).requires_grad_()
            validity = Validity(vectors.new_zeros(()), good)
            source.register_hook(lambda up: deferred.add(LookupPass(rows, up), validity))
        return _Gathered.apply(source, vectors, exchange, head._ranks.size).reshape(shape)


class _Gathered(torch.autograd.Function):
    """Returns this rank's `vectors`. `source` gets the whole batch's (B, D) gradient."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, vectors: Tensor, exchange: Exchange, size: int) -> Tensor:
        ctx.exchange, ctx.size = exchange, size
        return vectors.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        # The objective is the mean over ranks, as in DDP.
        return ctx.exchange.share(upstream)[0] / ctx.size, None, None, None


class _Rows(torch.autograd.Function):
    """Stands for `weight[rows]` in the graph, and adds repeated rows in a fixed order."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ops: Any, rows: Tensor) -> Tensor:
        ctx.ops, ctx.rows, ctx.shape = ops, rows, weight.shape
        return weight.new_empty(()).expand(len(rows), weight.shape[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.ops.full(ctx.shape, 0)
        ctx.ops.add_rows(gradient, ctx.rows, upstream)
        return gradient, None, None
