"""Clipping by the norm of the whole model's gradient."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mpsoftmax.core.checks import real_number
from mpsoftmax.torch import compat
from mpsoftmax.torch.head import ShardedSoftmaxHead
from mpsoftmax.torch.modules import Modules


def clip_grad_norm_(modules: Modules, max_norm: float) -> Tensor:
    """Scale the gradients so that their joint L2 norm is at most `max_norm`; return that norm.

    Replicated parameters count once, and so does each rank's shard of a head or of an FSDP2 trunk.
    Every rank calls it. It does not wait for the GPU. Under `ShardSGD` or `ShardAdamW`, a head's
    norm costs one more matrix product.
    """
    given = [modules] if isinstance(modules, torch.nn.Module) else list(modules)
    for module in given:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"clip_grad_norm_ takes modules, not a {type(module).__name__}")
    model = torch.nn.ModuleList(given)
    heads = [m for m in model.modules() if isinstance(m, ShardedSoftmaxHead)]
    return clip_parameters(model.parameters(), heads, max_norm)


@torch.no_grad()
def clip_parameters(
    parameters: Iterable[Tensor], heads: Sequence[ShardedSoftmaxHead], max_norm: float
) -> Tensor:
    """The same for some of a model's parameters, given all of its heads."""
    if max_norm != float("inf"):
        real_number("max_norm", max_norm, 0)
    others = {id(p): p for p in parameters}
    norms: list[Tensor] = []
    # PyTorch cannot take tensors of different device meshes in one call. Plain ones have None.
    by_mesh: dict[Any, list[Tensor]] = {}
    shards = []
    for head in heads:
        own = {role: p for role, p in head.named_parameters() if id(p) in others}
        if own:
            norms.append(head_norm(head, own))
            shards += [others.pop(id(p)) for p in own.values()]
            if deferred := head._deferred_gradient():
                shards.append(others.pop(id(deferred.proxy), deferred.proxy))
    for p in others.values():
        if p.grad is not None:
            by_mesh.setdefault(getattr(p.grad, "device_mesh", None), []).append(p)
    for group in by_mesh.values():
        norm: Any = torch.nn.utils.get_total_norm([p.grad for p in group if p.grad is not None])
        norms.append(norm.full_tensor() if compat.is_dtensor(norm) else norm)
    if not norms:
        return torch.zeros(())
    total = torch.linalg.vector_norm(torch.stack([n.to(norms[0].device).float() for n in norms]))
    by_mesh.setdefault(None, []).extend(p for p in shards if p.grad is not None)
    for group in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total


def head_norm(head: ShardedSoftmaxHead, parameters: Mapping[str, Tensor]) -> Tensor:
    """Of the gradient of these parameters of the head, over all its ranks."""
    shard, deferred = head._bound_shard(), head._deferred_gradient()
    norms = [torch.linalg.vector_norm(p.grad) for p in parameters.values() if p.grad is not None]
    if deferred is not None and (queue := deferred.queue()):
        roles = [role for role, p in parameters.items() if p.requires_grad]
        with torch.autocast(head.weight.device.type, enabled=False):
            norms.append(queue.norm(shard, roles) * deferred.factor)
    mine = torch.linalg.vector_norm(torch.stack(norms)) if norms else shard.ops.full((), 0)
    everyone = head._ranks.exchange(shard.ops, [1] * head._ranks.size).share(mine[None])[0]
    return torch.linalg.vector_norm(everyone)
