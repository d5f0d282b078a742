"""Draws classes from a chunk's exponentials, and adds up the rows of what was drawn."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Children of each node in the tree of sums over the classes.
FAN = 32
# Points that PyTorch's operators take down that tree at a time.
_POINTS = 2**13


def draw(masses: Tensor, starts: Tensor, count: int, engine: str) -> tuple[Tensor, Tensor]:
    """Each row's sum of (C, R) `masses`, and (R, count) classes in order, drawn by their share.

    A row's points are evenly spaced from its random start in [0, 1), which varies less than free
    draws do. A tree of sums finds each point's class, so the masses are read about once.
    """
    levels = [_parents(masses), masses]
    while len(levels[0]) > FAN:
        levels.insert(0, _parents(levels[0]))
    total = levels[0].sum(0, dtype=torch.float32)
    places = torch.arange(count, device=starts.device) + starts[:, None]
    points = places * (total / count)[:, None]
    classes = torch.empty_like(points, dtype=torch.int64)
    if engine == "triton":
        from mpsoftmax.engines.triton.chunk_draws import descend

        descend(levels, points, FAN, classes)
    else:
        size = max(1, _POINTS // count)
        for rows in (slice(first, first + size) for first in range(0, len(points), size)):
            classes[rows] = _descend(levels[-2][:, rows].T, masses[:, rows].T, points[rows])
    return total, classes


def _parents(level: Tensor) -> Tensor:
    full, rest = divmod(len(level), FAN)
    sums = level.new_empty((full + bool(rest), level.shape[1]), dtype=torch.float32)
    torch.sum(level[: full * FAN].unflatten(0, (full, FAN)), 1, dtype=sums.dtype, out=sums[:full])
    if rest:
        torch.sum(level[-rest:], 0, dtype=sums.dtype, out=sums[-1])
    return sums


def _descend(parents: Tensor, leaves: Tensor, points: Tensor) -> Tensor:
    """The leaves at (R, k) `points`, from the tree's last two levels, which are (R, nodes)."""
    nodes, points = _find(parents, points)
    children = nodes[..., None] * FAN + torch.arange(FAN, device=nodes.device)
    last = leaves.shape[1] - 1
    masses = leaves.gather(1, children.clamp(max=last).flatten(1)).view(children.shape)
    places, _ = _find(masses.masked_fill_(children > last, 0), points[..., None])
    return (nodes * FAN + places[..., 0]).clamp_(max=last)


def _find(masses: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Along the last axis: the place that holds each point, and how far into its mass that lies."""
    ends = masses.to(torch.float64, memory_format=torch.contiguous_format).cumsum(-1)
    # However it was rounded, a point must not fall where there is no mass.
    points = points.clamp(min=0).minimum(ends[..., -1:] * (1 - 2**-40))
    places = torch.searchsorted(ends, points, right=True).clamp_(max=ends.shape[-1] - 1)
    return places, points - ends.gather(-1, places) + masses.gather(-1, places)


def multiplicities(classes: Tensor) -> Tensor:
    """How often each of a row's sorted classes occurs, at its first place, and 0 at its others."""
    places = torch.arange(classes.shape[1], device=classes.device)
    first = torch.searchsorted(classes, classes) == places
    return (torch.searchsorted(classes, classes, right=True) - places) * first


class Bags(NamedTuple):
    """Sums of a table's rows. Sum i has the terms from `bounds[i]` to `bounds[i + 1]`."""

    picks: Tensor
    factors: Tensor
    bounds: Tensor

    @classmethod
    def by_row(cls, classes: Tensor, slopes: Tensor) -> Bags:
        """A sum for each row of the batch, over its classes."""
        bounds = torch.arange(0, classes.numel() + 1, classes.shape[1], device=classes.device)
        return cls(classes.flatten(), slopes.flatten(), bounds)

    @classmethod
    def by_class(cls, classes: Tensor, slopes: Tensor, count: int) -> Bags:
        """A sum for each of `count` classes, over the rows that have it."""
        # A radix sort's time follows its keys' width.
        keys, order = classes.where(slopes != 0, count).flatten().int().sort(stable=True)
        every_class = torch.arange(count + 1, dtype=keys.dtype, device=keys.device)
        bounds = torch.searchsorted(keys, every_class)
        return cls(order // classes.shape[1], slopes.flatten()[order], bounds)

    def sums(self, table: Tensor, dtype: torch.dtype, engine: str) -> Tensor:
        """Each is added up in float32 and in order, without atomics."""
        if engine == "triton":
            from mpsoftmax.engines.triton.chunk_draws import sum_rows

            out = table.new_empty((len(self.bounds) - 1, table.shape[1]), dtype=dtype)
            sum_rows(table.contiguous(), *self, out)
            return out
        # One more bag takes the terms after the last bound.
        return functional.embedding_bag(
            self.picks, table.float(), self.bounds, mode="sum", per_sample_weights=self.factors
        )[:-1].to(dtype)
