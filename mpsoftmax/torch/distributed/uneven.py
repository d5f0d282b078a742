"""Lets a rank that has run out of batches join the calls that the others still make."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from mpsoftmax.torch.distributed.collectives import Ranks
from mpsoftmax.torch.embedding import ShardedEmbedding
from mpsoftmax.torch.state import HeadState
from mpsoftmax.torch.step import inputs
from mpsoftmax.torch.step.kind import LOOKUP, REDUCTIONS, decode_mode
from mpsoftmax.torch.step.ranking import RANK_MODE


def join_until_all_finish(heads: Iterable[HeadState]) -> None:
    """Every rank calls it after its last batch of an evaluation. The heads share one group."""
    by_name = {head.name: head for head in heads}
    ranks = next((head.ranks for head in by_name.values()), None)
    while isinstance(ranks, Ranks) and (asked := inputs.call_of_the_busy_ranks(ranks)):
        _call_without_rows(by_name[asked[0]], asked[1])


def _call_without_rows(head: HeadState, mode: int) -> None:
    module = head.module()
    x = torch.empty((0, head.options.width), dtype=torch.float32, device=module.device)
    labels, (recording, result) = x.new_empty(0, dtype=torch.int64), decode_mode(mode)
    with torch.set_grad_enabled(recording):
        if mode == RANK_MODE:
            module.label_rank(x, labels)
        elif mode < 0:
            k, excludes = divmod(-mode, 2)
            module.predict(x, k, labels[:, None] if excludes else None)
        elif result == LOOKUP:
            ShardedEmbedding(module)(labels)
        elif result < LOOKUP:
            module(x, labels, REDUCTIONS[result])
        else:
            module.scores(x, labels.view(0, result - LOOKUP))
