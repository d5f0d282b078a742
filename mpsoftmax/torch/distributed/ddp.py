"""`keep_sharded`, which also shards a head that was made before the process group."""

from __future__ import annotations

import weakref
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from mpsoftmax.core.partition import as_slice, shard_ranges
from mpsoftmax.core.team import require_same
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.collectives import Ranks, ranks_of
from mpsoftmax.torch.distributed.placement import placements, watch_steps
from mpsoftmax.torch.saving import state_dicts
from mpsoftmax.torch.state import HeadState, heads_in

Model = TypeVar("Model", bound=torch.nn.Module)
_BLOCK_ELEMENTS = 2**24


def keep_sharded(model: Model) -> Model:
    """Prepare `model` so that `DistributedDataParallel` leaves its heads alone, and return it.

    Every rank calls it, once the process group exists. A head that was made before the group is
    sharded now, from rank 0's weights. Its parameters stay the same objects.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"keep_sharded takes a torch.nn.Module, not a {type(model).__name__}")
    if any(isinstance(m, DistributedDataParallel) and heads_in(m) for m in model.modules()):
        raise ValueError("call keep_sharded before DistributedDataParallel wraps the head")
    names = []
    for prefix, head in heads_in(model).items():
        if head.follows_default_group and head.ranks.size == 1:
            _shard(head)
        # A head that stays whole on each of several ranks needs DDP.
        if head.ranks.size > 1 or (dist.is_initialized() and dist.get_world_size() == 1):
            module = head.module()
            names += [
                n for n, _ in (*module.named_parameters(prefix), *module.named_buffers(prefix))
            ]
        placements[head].model = weakref.ref(model)
    compat.make_ddp_ignore(model, names)
    return model


def _shard(head: HeadState) -> None:
    if not isinstance(ranks := ranks_of(None), Ranks):
        return
    team = ranks.named("keep_sharded")
    require_same(team, head.shared_settings)
    classes = as_slice(shard_ranges(head.options.num_classes, ranks.size)[ranks.rank])
    sampling = head.sampling
    sampling.seed, sampling.calls = team.allgather((sampling.seed, sampling.calls))[0]
    for tensor in (*head.parameters, *head.module().buffers()):
        if not tensor.is_meta:
            _broadcast(ranks, tensor.detach())
    head.move_to(ranks, [p.detach()[classes].clone() for p in head.parameters])
    watch_steps()
    for optimizer in list(state_dicts.watched):
        state_dicts.watch(optimizer)


def _broadcast(ranks: Ranks, rows: Tensor) -> None:
    """Rank 0's, through a small buffer on a device that the group takes."""
    on_host = rows.device.type == "cpu"
    device = "cuda" if on_host and "cpu" not in ranks.hosts.backends else rows.device
    for block in rows.split(max(1, _BLOCK_ELEMENTS // rows[0].numel())):
        buffer = block.to(device, copy=True, memory_format=torch.contiguous_format)
        ranks.broadcast(buffer)
        block.copy_(buffer)
