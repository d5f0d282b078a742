"""Clipping by the norm of the whole model's gradient."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from mpsoftmax.core.checks import real_number
from mpsoftmax.torch.head import ShardedSoftmaxHead


@torch.no_grad()
def clip_grad_norm_(
    modules: torch.nn.Module | Iterable[torch.nn.Module], max_norm: float
) -> Tensor:
    """Scale the gradients so that their joint L2 norm is at most `max_norm`; return that norm.

    Replicated parameters count once, and so does each rank's shard of a head. Every rank calls it.
    It does not wait for the GPU. Under `ShardSGD` or `ShardAdamW`, a head's norm costs one more
    matrix product.
    """
    if max_norm != float("inf"):
        real_number("max_norm", max_norm, 0)
    given = [modules] if isinstance(modules, torch.nn.Module) else list(modules)
    for module in given:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"clip_grad_norm_ takes modules, not a {type(module).__name__}")
    model = torch.nn.ModuleList(given)
    heads = [m for m in model.modules() if isinstance(m, ShardedSoftmaxHead)]
    sharded = {id(p) for head in heads for p in head.parameters()}
    parameters = list(model.parameters())
    replicas = [p.grad for p in parameters if p.grad is not None and id(p) not in sharded]
    norms = [_head_norm(head) for head in heads]
    if replicas or not heads:
        norms.append(torch.nn.utils.get_total_norm(replicas))
    total = torch.linalg.vector_norm(torch.stack([n.to(norms[0].device).float() for n in norms]))
    deferreds = [deferred for head in heads if (deferred := head._deferred_gradient()) is not None]
    torch.nn.utils.clip_grads_with_norm_(
        [*parameters, *(deferred.proxy for deferred in deferreds)], max_norm, total
    )
    return total


def _head_norm(head: ShardedSoftmaxHead) -> Tensor:
    shard, deferred = head._bound_shard(), head._deferred_gradient()
    norms = [torch.linalg.vector_norm(p.grad) for p in head.parameters() if p.grad is not None]
    if deferred is not None and (queue := deferred.queue()):
        roles = [role for role, p in head.named_parameters() if p.requires_grad]
        with torch.autocast(head.weight.device.type, enabled=False):
            norms.append(queue.norm(shard, roles) * deferred.factor)
    mine = torch.linalg.vector_norm(torch.stack(norms)) if norms else shard.ops.full((), 0)
    everyone = head._ranks.exchange(shard.ops, [1] * head._ranks.size).share(mine[None])[0]
    return torch.linalg.vector_norm(everyone)
