"""The head's `predict` and `label_rank`. Labels and exclusions are checked and shared on hosts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.core import checks, label_rank, predict
from mpsoftmax.core.exclusions import Exclusions
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.torch.state import HeadState
from mpsoftmax.torch.step import inputs
from mpsoftmax.torch.step.caller import Caller

# `LocalBatch.mode` of `label_rank`. Those of `predict` are below it, and all others above.
RANK_MODE = -1


@torch.no_grad()
def best_classes(
    head: HeadState, caller: Caller, embeddings: Tensor, k: int, exclude: Tensor | None
) -> tuple[Tensor, Tensor]:
    options = head.options
    mine = cache(lambda: _exclusions(exclude, embeddings, options))

    def check() -> int:
        mine()
        return -2 * predict.checked_k(k, options) - (exclude is not None)

    sizes, shard = _agreed_sizes(head, caller, embeddings, check), head.shard(head.parameters)
    x, shape = embeddings.reshape(-1, options.width).float(), (*embeddings.shape[:-1], k)
    if not any(sizes):
        return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape)
    dtype = inputs.product_dtype(embeddings, options)
    with _scanning(head, shard):
        excluded = None if exclude is None else Exclusions.joined(head.ranks.allgather(mine()))
        exchange = head.ranks.exchange(shard.ops, sizes)
        classes, scores = predict.predict([shard], exchange, options, x, k, dtype, excluded)
    return classes.reshape(shape), scores.reshape(shape)


@torch.no_grad()
def label_ranks(
    head: HeadState, caller: Caller, embeddings: Tensor, labels: Tensor, exclude: Tensor | None
) -> Tensor:
    options = head.options
    mine = cache(
        lambda: (_labels(labels, embeddings, options), _exclusions(exclude, embeddings, options))
    )

    def check() -> int:
        mine()
        return RANK_MODE

    sizes, shard = _agreed_sizes(head, caller, embeddings, check), head.shard(head.parameters)
    x, shape = embeddings.reshape(-1, options.width).float(), embeddings.shape[:-1]
    if not any(sizes):
        return x.new_empty(shape, dtype=torch.int64)
    dtype = inputs.product_dtype(embeddings, options)
    with _scanning(head, shard):
        everyone, exclusions = zip(*head.ranks.allgather(mine()))
        exchange = head.ranks.exchange(shard.ops, sizes)
        batch = (x, np.concatenate(everyone), dtype, Exclusions.joined(exclusions))
        return label_rank.label_rank([shard], exchange, options, *batch).reshape(shape)


@contextmanager
def _scanning(head: HeadState, shard: Shard) -> Iterator[None]:
    """The next step can still replay its graphs, and so needs no second set of exponentials."""
    no_autocast = torch.autocast(shard.weight.device.type, enabled=False)
    with head.ranks.failures, no_autocast, operand_copy_of(shard).only_reading(shard.weight):
        yield


def _agreed_sizes(
    head: HeadState, caller: Caller, embeddings: Tensor, check: Callable[[], int]
) -> tuple[int, ...]:
    """Each rank's number of rows. `check` tests the other arguments, and returns the mode."""

    def describe() -> inputs.LocalBatch:
        rows = inputs.check_embeddings(embeddings, head.options, head.parameters[0].device)
        return inputs.LocalBatch(rows, mode=check())

    return caller.start_agreeing(describe, capturing=False)().sizes


def _labels(labels: Tensor, embeddings: Tensor, options: Options) -> np.ndarray:
    inputs.check_labels(labels, embeddings, options)
    options.labels.check(values := _on_host(labels).reshape(-1))
    return values.astype(np.int64)


def _exclusions(exclude: Tensor | None, embeddings: Tensor, options: Options) -> Exclusions:
    if exclude is None:
        return Exclusions(embeddings.numel() // options.width)
    if not isinstance(exclude, Tensor):
        raise TypeError(f"exclude must be a torch.Tensor, not {type(exclude).__name__}")
    checks.label_type(dtype_name(exclude.dtype), options.num_classes)
    return Exclusions.of(_on_host(exclude), embeddings.shape, options.num_classes)


def _on_host(classes: Tensor) -> np.ndarray:
    return classes.to("cpu", torch.float64 if classes.is_floating_point() else torch.int64).numpy()
