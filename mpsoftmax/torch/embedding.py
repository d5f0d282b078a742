"""An input embedding that shares the head's weights."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.lookup import check_tied, checked_padding, look_up
from mpsoftmax.core.options import dtype_name
from mpsoftmax.core.passes import LookupPass
from mpsoftmax.core.shard import Shard
from mpsoftmax.torch.gradient import unstored_gradient
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.state import HeadState, heads
from mpsoftmax.torch.step import device_checks, graphs, inputs
from mpsoftmax.torch.step.function import refuse_second_derivative, stored_gradient
from mpsoftmax.torch.step.gradient_value import Term, Validity, one_or_nan
from mpsoftmax.torch.step.kind import LOOKUP, encode_mode


class ShardedEmbedding(torch.nn.Module):
    """Looks (...) tokens up in `head`'s shards and returns (..., D) vectors. Every rank calls it.

    It has no parameters of its own: move, save and optimize the head. The vectors have the type
    `dtype`, which changes when the trunk is cast, as an `Embedding`'s does. Looking up
    `padding_idx` gives its row no gradient.
    """

    # For one that was pickled by an earlier version.
    dtype = torch.float32
    padding_idx: int | None = None

    def __init__(
        self,
        head: ShardedSoftmaxHead,
        *,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if not isinstance(head, ShardedSoftmaxHead):
            raise TypeError(f"head must be a ShardedSoftmaxHead, not a {type(head).__name__}")
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be one of torch's floating-point types, not {dtype!r}")
        check_tied(heads[head].options)
        self.dtype, self.padding_idx = dtype, checked_padding(padding_idx, heads[head].options)
        # Not a child, so that a trunk that holds this module can go inside DDP.
        self.__dict__["_head"] = head

    @property
    def _tied_head(self) -> ShardedSoftmaxHead:
        held = self.__dict__["_head"]
        if (head := held() if isinstance(held, weakref.ref) else held) is None:
            raise ValueError(
                "this ShardedEmbedding was copied without its head, so nothing could update its "
                "weights: copy or average one module that holds both the trunk and the head"
            )
        return head

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def __deepcopy__(self, memo: dict[int, Any]) -> ShardedEmbedding:
        """The copy does not keep its head alive. A head that is part of no model would go stale."""
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        twin.__dict__["_head"] = weakref.ref(twin._tied_head)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_head": self._tied_head}

    @torch.compiler.disable
    def forward(self, tokens: Tensor) -> Tensor:
        head = self._tied_head
        learning = torch.is_grad_enabled() and head.weight.requires_grad

        def describe() -> inputs.LocalBatch:
            inputs.check_on_device("tokens", tokens, head.weight.device)
            checks.label_type(dtype_name(tokens.dtype), head.num_classes)
            mode = encode_mode(False, learning, learning, LOOKUP)
            return inputs.LocalBatch(tokens.numel(), False, tokens.is_floating_point(), mode)

        # A lookup's size is no part of `fixed_batch`'s promise, so the hosts always agree on it.
        whole = head._caller.start_agreeing(describe, graphs.capturing(head.weight.device))()
        shape = (*tokens.shape, head.in_features)
        if not any(whole.sizes):
            return head.weight.new_empty(shape, dtype=self.dtype)
        with heads[head].ranks.failures:
            tokens = inputs.widened(tokens, whole)
            vectors = _look_up(heads[head], tokens, self.padding_idx, whole, learning)
        return vectors.reshape(shape).to(self.dtype)


def _look_up(
    head: HeadState, tokens: Tensor, padding: int | None, whole: inputs.GlobalBatch, learning: bool
) -> Tensor:
    parameters, known = head.parameters, checks.Classes(head.options.num_classes, noun="token")
    shard, unstored = head.shard(parameters), learning and bool(head.deferral_for(parameters))
    exchange = head.ranks.exchange(shard.ops, whole.sizes)
    everyone = inputs.Labels(exchange.share(tokens)[0], known)
    classes, good = everyone.on_device()
    later = unstored and device_checks.reading_waits(tokens)
    check = None if later else device_checks.DeviceCheck(everyone.table, everyone.test)
    vectors, (rows,) = look_up([shard], exchange, [classes[:, 0]], padding)
    if check is None:
        head.later_checks.add_to_step(everyone.table, everyone.test)
    else:
        check.finish()
    if not learning:
        return vectors
    lookup = _Lookup(head, shard, exchange, rows, good if unstored else None)
    return _LookupFunction.apply(parameters[0], vectors, lookup)


class _Lookup(NamedTuple):
    head: HeadState
    shard: Shard
    exchange: Exchange
    rows: Tensor  # (B,) each token's row in the shard, or -1
    tokens_good: Tensor | None  # for an unstored gradient


class _LookupFunction(torch.autograd.Function):
    """Returns this rank's `vectors`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, vectors: Tensor, lookup: _Lookup) -> Tensor:
        ctx.lookup, ctx.weight = lookup, weight.detach()
        return vectors.detach()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        head, shard, exchange, rows, good = ctx.lookup
        # The objective is the mean over ranks, as in DDP.
        backward = LookupPass(rows, exchange.share(grad_output)[0] / exchange.processes)
        if good is None:
            return stored_gradient(shard, backward, ctx.weight, None).weight, None, None
        validity = Validity(one_or_nan(backward.grad_output, grad_output.new_zeros(())), good)
        return unstored_gradient(head, shard, ctx.weight, Term.of(backward, validity)), None, None
