"""The ranks check their inputs, agree on the global batch, and share it."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.arguments import ASSIGNABLE
from mpsoftmax.core.exchange import Exchange, LocalExchange
from mpsoftmax.core.options import Options, dtype_name
from mpsoftmax.core.team import raise_on_all_ranks, require_same
from mpsoftmax.torch.distributed.collectives import OneRank, Ranks
from mpsoftmax.torch.state import HeadState

_name_of = cache(dtype_name)


class LocalBatch(NamedTuple):
    """What one rank tells the others. Each field travels as an integer."""

    rows: int
    wants_gradient: bool = False
    float_labels: bool = False
    # Everything that decides which collectives follow, and so must be the same on every rank.
    mode: int = 0


class GlobalBatch(NamedTuple):
    sizes: tuple[int, ...]
    wants_gradient: bool
    float_labels: bool


@lru_cache(maxsize=16)
def fingerprint(options: Options) -> int:
    return zlib.crc32(repr(options.shared_settings).encode())


# Waits until the ranks have agreed, so that a caller can do other work meanwhile.
Agreement = Callable[[], GlobalBatch]


_CALL = "a call of the head"
# In place of a rank's number of rows: its input is bad, or it has no batch left.
_BAD, _IDLE = -1, -2


def start_agreeing(head: HeadState, describe: Callable[[], LocalBatch]) -> Agreement:
    """One small exchange between the hosts. If `describe` raises on any rank, every rank raises."""
    if isinstance(head.ranks, OneRank):
        mine = describe()
        return partial(GlobalBatch, (mine.rows,), mine.wants_gradient, mine.float_labels)
    try:
        mine = describe()
    except (ValueError, TypeError):
        mine = LocalBatch(_BAD)
    everyone = head.ranks.hosts.start_meeting(_CALL, [*mine, fingerprint(head.options), head.name])
    agreement = partial(_agreed, head, describe, everyone)
    if mine.rows == _BAD:
        agreement()
    return agreement


def call_of_the_busy_ranks(ranks: Ranks) -> tuple[int, int] | None:
    """Its head's name and its mode, or None if all are idle. They then repeat it for this rank."""
    table = ranks.hosts.start_meeting(_CALL, [*LocalBatch(_IDLE), 0, 0])()
    return next(((name, mode) for rows, _, _, mode, _, name in table if rows != _IDLE), None)


def _agreed(
    head: HeadState, describe: Callable[[], LocalBatch], everyone: Callable[[], list[list[int]]]
) -> GlobalBatch:
    ranks, options = head.ranks, head.options
    rows, gradients, floats, modes, fingerprints, _ = zip(*everyone(), strict=True)
    if _IDLE in rows:
        return start_agreeing(head, describe)()
    if _BAD in rows:
        raise_on_all_ranks(ranks, describe)
    if len(set(fingerprints)) > 1:
        require_same(ranks, options.shared_settings)
    if len(set(modes)) > 1:
        odd = next(rank for rank, mode in enumerate(modes) if mode != modes[0])
        raise ValueError(
            f"ranks 0 and {odd} call the head differently: the method, train or eval mode, grad "
            "mode, frozen weights, the reduction, k and the number of labels a row must be the "
            "same on every rank"
        )
    return GlobalBatch(rows, any(gradients), any(floats))


class FixedBatches:
    """With `fixed_batch=True`, the ranks agree once for each kind of training call."""

    def __init__(self) -> None:
        self._agreed: dict[int, tuple[LocalBatch, GlobalBatch]] = {}

    def start_agreeing(self, head: HeadState, describe: Callable[[], LocalBatch]) -> Agreement:
        with head.ranks.failures:
            mine = describe()
            promised, whole = self._agreed.get(mine.mode, (mine, None))
            if mine != promised:
                raise ValueError(
                    "fixed_batch=True promises training batches like the first, of "
                    f"{_words(promised)}, but this one has {_words(mine)}: drop a short last "
                    "batch, or leave fixed_batch off"
                )
        if whole is None:
            whole = start_agreeing(head, describe)()
            self._agreed[mine.mode] = (mine, whole)
        elif isinstance(head.ranks, Ranks):
            head.ranks.hosts.note_sync()
        return lambda: whole


def _words(batch: LocalBatch) -> str:
    gradient = "a gradient" if batch.wants_gradient else "no gradient"
    labels = "float" if batch.float_labels else "integer"
    return f"{batch.rows} rows with {gradient} and {labels} labels"


def check_on_device(name: str, tensor: Tensor, device: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.device != device:
        raise ValueError(f"{name} are on {tensor.device}, and the head is on {device}")


def check_embeddings(embeddings: Tensor, options: Options, device: torch.device) -> int:
    """The number of rows."""
    check_on_device("embeddings", embeddings, device)
    checks.embedding_shape(embeddings.shape, options.width)
    options.product_dtype(_name_of(embeddings.dtype))
    return embeddings.numel() // options.width


def check_labels(
    labels: Tensor, embeddings: Tensor, options: Options, several: bool = False
) -> int:
    """How many each row has."""
    check_on_device("labels", labels, embeddings.device)
    count = checks.labels_per_row(labels.shape, embeddings.shape, several)
    checks.label_type(_name_of(labels.dtype), options.num_classes)
    return count


def product_dtype(embeddings: Tensor, options: Options, training: bool = False) -> str:
    kind = embeddings.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else embeddings.dtype
    return options.product_dtype(_name_of(dtype), training)


class Labels(NamedTuple):
    """All ranks' labels or tokens, and what they must be."""

    # Int64 or float64 (B, K). Where the hosts have not compared their options, one more column
    # holds the `fingerprint` of each row's rank.
    table: Tensor
    classes: checks.Classes
    per_row: int = 1

    def on_device(self) -> tuple[Tensor, Tensor]:
        """(B, K) int64, and whether all is well. No shard owns a bad label."""
        values = self.table[:, : self.per_row]
        bad = self.classes.bad(values)
        if self.table.shape[1] > self.per_row:
            bad |= self.table[:, -1:] != self.table[0, -1]
        if values.is_floating_point():
            values = values.masked_fill(bad, -1).long()
        return values, ~bad.any()

    def test(self, table: np.ndarray) -> None:
        self.classes.check(table[:, : self.per_row])
        if table.shape[1] > self.per_row and (table[:, -1] != table[0, -1]).any():
            raise ValueError(f"{', '.join(ASSIGNABLE)} must be the same on every rank")

    def test_unless(self, good: np.ndarray) -> None:
        """`good` is from `on_device`. Only a fault brings the labels to the host."""
        if not good:
            self.test(self.table.cpu().numpy())


def widened(labels: Tensor, whole: GlobalBatch, per_row: int = 1) -> Tensor:
    """(b, K), in the type that all ranks use."""
    return (labels.detach().double() if whole.float_labels else labels.long()).reshape(-1, per_row)


def share(
    exchange: Exchange, x: Tensor, labels: Tensor, stamp: int | None
) -> tuple[Tensor, Tensor]:
    """The (B, D) embeddings and `Labels.table` in one all-gather, given `widened` labels."""
    if isinstance(exchange, LocalExchange):
        return x, labels
    # A row is its labels and the stamp in 8 bytes each, and its embedding in a multiple of 8.
    count, width = labels.shape[1], x.shape[1]
    embedding = slice(2 * count + 2, 2 * count + 2 + width)
    message = x.new_empty((len(x), embedding.stop + width % 2), dtype=torch.float32)
    message[:, embedding] = x
    table = message.view(labels.dtype)
    table[:, :count] = labels
    if stamp is not None:
        table[:, count].fill_(stamp)
    (whole,) = exchange.share(message)
    return whole[:, embedding], whole.view(labels.dtype)[:, : count + (stamp is not None)]
