"""Clipping by the norm of the whole model's gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from mpsoftmax.core.checks import real_number
from mpsoftmax.torch import compat
from mpsoftmax.torch.modules import Modules, as_one_model


@torch.no_grad()
def clip_grad_norm_(modules: Modules, max_norm: float) -> Tensor:
    """PyTorch's function for whole modules, which may also mix a head with an FSDP2 trunk.

    Every rank calls it. It returns the joint L2 norm, and does not wait for the GPU.
    """
    model = as_one_model(modules)
    if max_norm != float("inf"):
        real_number("max_norm", max_norm, 0)
    # PyTorch cannot take tensors of different device meshes in one call. Plain ones have None.
    by_mesh: dict[Any, list[Any]] = {}
    for parameter in model.parameters():
        if parameter.grad is not None:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    if not by_mesh:
        return torch.zeros(())
    norms: list[Any] = [
        torch.nn.utils.get_total_norm([p.grad for p in g]) for g in by_mesh.values()
    ]
    norms = [norm.full_tensor() if compat.is_dtensor(norm) else norm for norm in norms]
    total = torch.linalg.vector_norm(torch.stack([n.to(norms[0].device).float() for n in norms]))
    for group in by_mesh.values():
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, total)
    return total
