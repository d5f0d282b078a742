"""Finds tensors that should be the same on every rank, and are not, or the reverse."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core.team import Team
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.collectives import Ranks
from mpsoftmax.torch.state import HeadState, heads_in

_SAMPLES = 64
# Copies have the same bits, unless their ranks' processors round differently.
_TOLERANCE = 1e-6
# How long to wait for a rank that may have no such tensors.
PATIENCE = timedelta(seconds=5)
_comparisons: Counter[tuple[str, str]] = Counter()


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // _SAMPLES | 1].abs().float()


def _differ(a: Sequence[float], b: Sequence[float]) -> bool:
    return bool(np.linalg.norm(np.subtract(a, b)) > _TOLERANCE * np.linalg.norm(a))


def compare_shards(head: HeadState, first: list[float] | None) -> list[float]:
    """Every rank raises if the shards have become copies of rank 0's. It waits for the GPU.

    They may start as copies, if one seed has filled each. The result is `first` for the next time.
    """
    rows = head.options.num_classes // head.ranks.size
    mine = _sample(head.parameters[0][:rows]).tolist()
    samples, changed = zip(*head.ranks.allgather((mine, first not in (None, mine))))
    if any(changed) and len(set(mine)) > 1 and all(sample == mine for sample in samples):
        raise ValueError(
            "the head's shards have become copies of rank 0's, so most classes are lost. Something "
            "has broadcast or averaged its weight, as DeepSpeed and Horovod do with every "
            "parameter: keep the head outside it"
        )
    return first or mine


def compare_trunks(model: torch.nn.Module, team: Team) -> None:
    """Every rank raises if the parameters outside the heads differ. It waits for the GPU."""
    shards = {id(p) for head in heads_in(model).values() for p in head.parameters}
    own = compat.ignored_by_ddp(model)
    samples = {
        name: _sample(p).to("cpu")
        for name, p in model.named_parameters()
        if p.requires_grad and not (id(p) in shards or name in own or compat.is_dtensor(p))
    }
    first, *others = team.allgather({name: sample.tolist() for name, sample in samples.items()})
    for rank, theirs in enumerate(others, 1):
        for name in first:
            if name in theirs and _differ(first[name], theirs[name]):
                raise ValueError(
                    f"{name} has drifted apart on ranks 0 and {rank}. The usual cause is a clip "
                    "over each gradient's .norm(), which covers only this rank's shard of the "
                    "head: use torch.nn.utils.clip_grad_norm_ or torch.linalg.vector_norm"
                )


def ranks_agree(tensors: Sequence[Tensor], group: Any) -> list[bool]:
    """For each other rank that asks this about tensors of the same shapes: has it the same values?

    Perhaps no other rank will ask, so this is no collective: they meet in the group's store.
    """
    kind = str([tuple(tensor.shape) for tensor in tensors])
    _comparisons[group.group_name, kind] += 1
    prefix = f"mpsoftmax {kind} {_comparisons[group.group_name, kind]}"
    store = dist.PrefixStore(prefix, compat.store_of(group))
    # The norm shows a gradient's few large rows, which a sample would miss.
    mine = [[*_sample(t).tolist(), t.detach().norm().item()] for t in tensors]
    store.set(str(group.rank()), json.dumps(mine))
    ranks = [str(rank) for rank in range(group.size()) if rank != group.rank()]
    with suppress(RuntimeError):
        store.wait(ranks, PATIENCE)
    others = [json.loads(store.get(rank)) for rank in ranks if store.check([rank])]
    return [not any(map(_differ, mine, theirs)) for theirs in others]


def is_another_ranks(head: HeadState, arrays: Sequence[Tensor]) -> bool:
    """Whether a rank of the head has the same arrays, which have not merely been filled alike."""
    varied = [array for array in arrays if array.min() != array.max()]
    return (
        isinstance(head.ranks, Ranks)
        and bool(varied)
        and any(ranks_agree(varied, head.ranks.group))
    )
