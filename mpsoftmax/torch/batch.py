"""The ranks check their inputs and agree on the global batch, all on their hosts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.team import together
from mpsoftmax.torch.collectives import OneRank, Ranks
from mpsoftmax.torch.deferred import DeferredGradient
from mpsoftmax.torch.label_check import LabelCheck


class LocalBatch(NamedTuple):
    """What one rank tells the others. Each field travels as an integer."""

    rows: int
    wants_gradient: bool = False
    float_labels: bool = False
    # Everything that decides which collectives follow, and so must be the same on every rank.
    mode: int = 0


class GlobalBatch(NamedTuple):
    sizes: list[int]
    wants_gradient: bool
    float_labels: bool


def agree(ranks: Ranks | OneRank, describe: Callable[[], LocalBatch]) -> GlobalBatch:
    """One small all-gather. If `describe` raises on any rank, every rank raises."""
    try:
        mine = describe()
    except (ValueError, TypeError):
        mine = LocalBatch(rows=-1)
    rows, gradients, floats, modes = zip(*ranks.allgather_numbers(mine), strict=True)
    if min(rows) < 0:
        together(ranks, describe)
    if len(set(modes)) > 1:
        odd = next(rank for rank, mode in enumerate(modes) if mode != modes[0])
        raise ValueError(
            f"ranks 0 and {odd} call the head differently: train or eval mode, grad mode, frozen "
            "weights, the reduction and k must be the same on every rank"
        )
    return GlobalBatch(list(rows), any(gradients), any(floats))


def check_on_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} are on {tensor.device}, and the head is on {device}")


def check_embeddings(embeddings: Tensor, options: Options, device: torch.device) -> int:
    """The number of rows."""
    check_on_device("embeddings", embeddings, device)
    checks.embedding_shape(embeddings.shape, options.width)
    options.product_dtype(dtype_name(embeddings.dtype))
    return embeddings.numel() // options.width


def check_labels(labels: Tensor, embeddings: Tensor, options: Options) -> None:
    check_on_device("labels", labels, embeddings.device)
    checks.label_shape(labels.shape, embeddings.shape)
    checks.label_type(dtype_name(labels.dtype), options.num_classes)


class SharedClasses(NamedTuple):
    """The labels of all ranks, shape (B,), and their range if the GPU is still to check them."""

    values: Tensor
    unchecked: checks.Classes | None

    def as_int64(self) -> tuple[Tensor, Tensor | None]:
        """Also whether they are all good, if only the device knows."""
        if self.unchecked is None:
            return self.values.long(), None
        values, bad = self.values, self.unchecked.bad(self.values)
        return values.masked_fill(
            bad, -1
        ).long() if values.is_floating_point() else values, ~bad.any()


@contextmanager
def shared_classes(
    exchange: Exchange, mine: Tensor, whole: GlobalBatch, classes: checks.Classes,
    deferred: DeferredGradient | None, *, check_first: bool = False,
) -> Iterator[SharedClasses]:  # fmt: skip
    """A GPU's values are checked after a deferred step, or else once the body has queued its work.

    So the GPU never runs dry. No shard owns a bad value, but a body that changes state must ask
    for `check_first`.
    """
    wide = mine.detach().double() if whole.float_labels else mine.long()
    (values,) = exchange.share(wide.flatten())
    if not reading_waits(values) or (deferred is None and check_first):
        classes.check(values.cpu().numpy())
        yield SharedClasses(values, None)
    elif deferred is None:
        check = LabelCheck(values, classes)
        yield SharedClasses(values, None)
        check.finish()
    else:
        deferred.check_later(LabelCheck(values, classes))
        yield SharedClasses(values, classes)


def product_dtype(embeddings: Tensor, options: Options) -> str:
    kind = embeddings.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else embeddings.dtype
    return options.product_dtype(dtype_name(dtype))


def reading_waits(tensor: Tensor) -> bool:
    """Whether the host must wait for a GPU to see these values."""
    return tensor.is_cuda
