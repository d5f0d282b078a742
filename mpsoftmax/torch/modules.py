"""A trunk and its heads as one model: what is replicated, what is sharded, and their names."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from mpsoftmax.torch.distributed.collectives import OneRank, Ranks, ranks_of
from mpsoftmax.torch.state import heads

Modules = torch.nn.Module | Iterable[torch.nn.Module]


class ModuleSet:
    """Names start with the class of the module that was given: `Trunk.conv1`."""

    def __init__(self, modules: Modules) -> None:
        given = [modules] if isinstance(modules, torch.nn.Module) else list(modules)
        names: dict[torch.nn.Module, str] = {}
        for root in given:
            if not isinstance(root, torch.nn.Module):
                raise TypeError(f"modules must be torch.nn.Modules, not a {type(root).__name__}")
            prefix = type(root).__name__
            if prefix in names.values():
                prefix += f"[{given.index(root)}]"
            for name, module in root.named_modules(prefix=prefix):
                names.setdefault(module, name)
        self.modules = {name: module for module, name in names.items()}
        self.heads = [heads[module] for module in names if module in heads]
        self._default_ranks = OneRank() if self.heads else ranks_of(None)

    @property
    def ranks(self) -> Ranks | OneRank:
        """`keep_sharded` may change a head's."""
        return self.heads[0].ranks if self.heads else self._default_ranks

    def parameters(self) -> dict[int, tuple[str, Tensor]]:
        """With their names, by `id`."""
        found: dict[int, tuple[str, Tensor]] = {}
        for owner, module in self.modules.items():
            for name, parameter in module.named_parameters(owner, recurse=False):
                found.setdefault(id(parameter), (name, parameter))
        return found

    def trained_by(self, optimizer: torch.optim.Optimizer) -> list[tuple[str, Tensor]]:
        """A parameter from outside the modules could be a shard, so it is refused."""
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}")
        known = self.parameters()
        trained = [p for group in optimizer.param_groups for p in group["params"]]
        for parameter in trained:
            if id(parameter) not in known:
                raise ValueError(
                    f"{type(optimizer).__name__} trains a parameter of shape "
                    f"{tuple(parameter.shape)} that none of the given modules has"
                )
        return [known[id(parameter)] for parameter in trained]
