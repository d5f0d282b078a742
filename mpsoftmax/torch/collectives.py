"""Collectives between the ranks of a process group."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core.exchange import Exchange, LocalExchange
from mpsoftmax.core.ops import Ops
from mpsoftmax.core.team import Alone

# PyTorch 2.13 renamed it.
_all_gather: Any = getattr(dist, "all_gather_single", None) or getattr(
    dist, "all_gather_into_tensor", None
)

_host_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup] = (
    weakref.WeakKeyDictionary()
)


class OneRank(Alone):
    def allgather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)]

    def exchange(self, ops: Ops, sizes: Sequence[int]) -> Exchange:
        return LocalExchange([ops])


class Ranks:
    """A process group, and a gloo twin over which hosts agree without waiting for their GPUs."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        if "gloo" not in dist.get_backend(group) and group not in _host_groups:
            _host_groups[group] = dist.new_group(
                dist.get_process_group_ranks(group),
                backend="gloo",
                use_local_synchronization=group is not dist.group.WORLD,
            )
        self._host = _host_groups.get(group, group)

    def __deepcopy__(self, memo: object) -> Ranks:
        return self

    def allgather(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self._host)
        return values

    def allgather_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        everyone = torch.empty((self.size, len(numbers)), dtype=torch.int64, device="cpu")
        dist.all_gather(list(everyone), torch.tensor(numbers, device="cpu"), self._host)
        return everyone.tolist()

    def exchange(self, ops: Ops, sizes: Sequence[int]) -> Exchange:
        return _RankExchange(self.group, ops, list(sizes))


def ranks_of(group: dist.ProcessGroup | None) -> Ranks | OneRank:
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a group that holds this rank, not {group!r}")
    return OneRank() if group is None or group.size() == 1 else Ranks(group)


class _RankExchange:
    """Only moves data: sums happen afterwards, in rank order, so their bits never vary."""

    def __init__(self, group: dist.ProcessGroup, ops: Ops, sizes: list[int]) -> None:
        self.ops, self._group, self._sizes = ops, group, sizes
        self.processes = len(sizes)

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole.split(self._sizes)[self._group.rank()]

    def gather(self, parts: Sequence[Tensor]) -> Tensor:
        """One all-gather."""
        return _RankExchange(self._group, self.ops, [1] * self.processes).share(parts[0][None])[0]

    def share(self, rows: Tensor) -> list[Tensor]:
        """One all-gather, padded to the largest local batch."""
        largest, trailing = max(self._sizes), rows.shape[1:]
        if len(rows) < largest:
            rows = torch.cat([rows, rows.new_zeros((largest - len(rows), *trailing))])
        whole = rows.new_empty((len(self._sizes) * largest, *trailing))
        _all_gather(whole, rows.contiguous(), self._group)
        if min(self._sizes) == largest:
            return [whole]
        return [torch.cat([p[:n] for p, n in zip(whole.split(largest), self._sizes, strict=True)])]

    def collect(self, parts: Sequence[Tensor]) -> Tensor:
        """One all-to-all."""
        (part,), ranks, mine = parts, len(self._sizes), self._sizes[self._group.rank()]
        received = part.new_empty((ranks * mine, *part.shape[1:]))
        dist.all_to_all_single(
            received, part.contiguous(), [mine] * ranks, self._sizes, self._group
        )
        return received.view(ranks, mine, *part.shape[1:])

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        return self.collect(parts).sum(0)
