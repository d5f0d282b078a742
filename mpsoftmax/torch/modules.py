"""A trunk and its heads as one model, for functions that take one module or several."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mpsoftmax.torch.distributed.collectives import OneRank, Ranks, ranks_of
from mpsoftmax.torch.state import HeadState

Modules = torch.nn.Module | Iterable[torch.nn.Module]


def as_one_model(modules: Modules) -> torch.nn.Module:
    """Its names start with the class of the module that was given: `Trunk.conv1`."""
    model = torch.nn.ModuleDict()
    for place, module in enumerate([modules] if isinstance(modules, torch.nn.Module) else modules):
        name = type(module).__name__
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"modules must be torch.nn.Modules, not a {name}")
        model[f"{name}[{place}]" if hasattr(model, name) else name] = module
    return model


def ranks_beside(heads: Sequence[HeadState]) -> Ranks | OneRank:
    """Those that hold a model with these heads, or with none. `keep_sharded` may change them."""
    return heads[0].ranks if heads else ranks_of(None)


def trained_by(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> list[tuple[str, Tensor]]:
    """Its parameters, with their names. One from outside could be a shard, so it is refused."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
    names = {parameter: name for name, parameter in model.named_parameters()}
    trained = [p for group in optimizer.param_groups for p in group["params"]]
    for parameter in trained:
        if parameter not in names:
            raise ValueError(
                f"{type(optimizer).__name__} trains a parameter of shape "
                f"{tuple(parameter.shape)} that none of the given modules has"
            )
    return [(names[parameter], parameter) for parameter in trained]
