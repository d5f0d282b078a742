"""Collectives between the ranks of a process group."""

from __future__ import annotations

import os
import pickle
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core.exchange import Exchange, LocalExchange
from mpsoftmax.core.ops import Ops
from mpsoftmax.core.team import Alone
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.failures import Failures
from mpsoftmax.torch.step import graphs

_WAIT_SLICE = timedelta(seconds=1)
# A thread that sleeps takes longer to wake than the hosts take to exchange a few numbers.
_POLLING_SECONDS = 1e-3


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """By device type. `get_backend` says "undefined" if `init_process_group` was given none."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


class OneRank(Alone):
    failures: AbstractContextManager[None] = nullcontext()

    def exchange(self, ops: Ops, sizes: Sequence[int]) -> Exchange:
        return LocalExchange([ops])


class _Table:
    """Room for a row of integers from each rank, and a last row to send."""

    def __init__(self, ranks: int, columns: int) -> None:
        self.values = np.zeros((ranks + 1, columns), np.int64)
        with torch.inference_mode(False):
            self.rows = [torch.from_numpy(row) for row in self.values]


class _Hosts:
    """A gloo connection between a group's processes, which does not wait for their GPUs.

    It meets in the group's own store, so it needs no name, and no process outside the group.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        store, rank, self._size = compat.store_of(group), group.rank(), group.size()
        address = dist.PrefixStore("mpsoftmax", store)
        try:
            gloo: Any = dist.ProcessGroupGloo(address, rank, self._size, compat.timeout_of(group))
        except RuntimeError as error:
            raise RuntimeError(
                f"the head's ranks could not connect over gloo ({error}). Every rank of the group "
                "must make the head. If this machine's name resolves to a loopback address, set "
                "GLOO_SOCKET_IFNAME to a network interface that the other machines can reach"
            ) from error
        self._gloo = gloo
        # A restarted job may find its old failures in the store, so they go under a new name.
        name = torch.tensor([secrets.randbits(62)], device="cpu")
        self._gloo.broadcast(name, 0).wait()
        store = dist.PrefixStore(str(name.item()), address)
        self.nccl = backends_of(group).get("cuda") == "nccl"
        abort = partial(_abort, weakref.ref(group), self.nccl)
        self.failures = Failures(store, rank, self._size, abort)
        self._table: _Table | None = None
        self._work: Any = None

    def start_allgather(self, numbers: Sequence[int]) -> Callable[[], list[list[int]]]:
        """For a few integers, as many each time. The result waits for every rank's."""
        table = self._table = self._table or _Table(self._size, len(numbers))
        if self._work is not None:
            self._finish_allgather(table)
        table.values[-1] = numbers
        self._work = self._gloo.allgather([table.rows[:-1]], table.rows[-1:])
        return partial(self._finish_allgather, table)

    def _finish_allgather(self, table: _Table) -> list[list[int]]:
        work, self._work, deadline = self._work, None, time.perf_counter() + _POLLING_SECONDS
        while self.nccl and not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()
        self.wait(work)
        return table.values[:-1].tolist()

    def allgather(self, mine: Tensor) -> Tensor:
        everyone = mine.new_empty((self._size, len(mine)))
        self.wait(self._gloo.allgather([list(everyone)], [mine]))
        return everyone

    def wait(self, work: Any) -> None:
        """For a gloo collective, unless a rank that it needs has failed."""
        while not work.is_completed():
            try:
                work.wait(_WAIT_SLICE)
                return
            except RuntimeError:
                self.failures.raise_if_any()
        try:
            work.wait()
        except RuntimeError as error:
            self.failures.explain(error)


def _abort(group: weakref.ref[dist.ProcessGroup], nccl: bool) -> None:
    """Frees a GPU that is stuck in a collective."""
    if nccl and (alive := group()) is not None:
        alive.abort()


_hosts: weakref.WeakKeyDictionary[dist.ProcessGroup, _Hosts] = weakref.WeakKeyDictionary()


class Ranks:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        if group not in _hosts:
            _hosts[group] = _Hosts(group)
        self._hosts = _hosts[group]
        self.failures, self.start_allgather = self._hosts.failures, self._hosts.start_allgather
        self._all_gather = _all_gather_of(group)
        # PyTorch 2.13 renamed it.
        self._all_to_all = getattr(group, "all_to_all_single", None) or group.alltoall_base

    def __deepcopy__(self, memo: object) -> Ranks:
        return self

    def allgather(self, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        longest = int(self._hosts.allgather(torch.tensor([len(data)], device="cpu")).max())
        mine = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        return [pickle.loads(row.numpy().data) for row in self._hosts.allgather(mine)]

    def gather_number(self, number: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's scalar, by one all-gather on its device."""
        out = number.new_empty(self.size) if out is None else out
        self.all_gather(out, number.reshape(1))
        return out

    def exchange(self, ops: Ops, sizes: Sequence[int]) -> Exchange:
        return RankExchange(self, ops, list(sizes))

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        self._run(self._all_gather, dist.distributed_c10d.AllgatherOptions, out, part)

    def all_to_all(self, out: Tensor, parts: Tensor, *splits: list[int]) -> None:
        self._run(self._all_to_all, dist.AllToAllOptions, out, parts, *splits)

    def _run(self, method: Callable[..., Any], options_type: type, out: Tensor, *rest: Any) -> None:
        """A collective of the group itself. It never goes into a CUDA graph of the head's own.

        The functions of `torch.distributed` take the host half as long again as these methods.
        """
        on_stream = self._hosts.nccl and out.is_cuda
        options = _collective_options(options_type, in_background=not on_stream)

        def issue() -> None:
            work = method(out, *rest, options)
            if not on_stream:
                self._hosts.wait(work)
            elif work is not None:
                work.wait()

        graphs.outside_graphs(issue)


def _all_gather_of(group: dist.ProcessGroup) -> Callable[..., Any]:
    """The group's method, which is public since PyTorch 2.13, or the function in its place."""

    def by_function(out: Tensor, part: Tensor, options: Any) -> Any:
        return dist.all_gather_into_tensor(out, part, group, async_op=options.asyncOp)

    return getattr(group, "all_gather_single", by_function)


@cache
def _collective_options(options_type: type, in_background: bool) -> Any:
    options = options_type()
    options.asyncOp = in_background
    return options


def ranks_of(group: dist.ProcessGroup | None) -> Ranks | OneRank:
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"process_group must be a group that holds this rank, not {group!r}")
    return OneRank() if group is None or group.size() == 1 else Ranks(group)


def share_other_ranks(ranks: Ranks | OneRank, group: dist.ProcessGroup) -> bool:
    """Beside this one. If not, `group` joins copies of the same shard."""
    if not isinstance(ranks, Ranks):
        return False
    return (
        len({*dist.get_process_group_ranks(ranks.group)} & {*dist.get_process_group_ranks(group)})
        > 1
    )


class RankExchange:
    """Only moves data: sums happen afterwards, in rank order, so their bits never vary."""

    def __init__(self, ranks: Ranks, ops: Ops, sizes: list[int]) -> None:
        self.ops, self.processes, self._ranks, self._sizes = ops, ranks.size, ranks, sizes

    def own_rows(self, whole: Tensor) -> Tensor:
        return whole.narrow(0, sum(self._sizes[: self._ranks.rank]), self._sizes[self._ranks.rank])

    def gather(self, parts: Sequence[Tensor]) -> Tensor:
        """One all-gather."""
        (part,) = parts
        whole = part.new_empty((self.processes, *part.shape))
        self._ranks.all_gather(whole.view(-1), part.contiguous().view(-1))
        return whole

    def share(self, rows: Tensor) -> list[Tensor]:
        """One all-gather, padded to the largest local batch."""
        largest = max(self._sizes)
        if len(rows) < largest:
            rows = torch.cat([rows, rows.new_zeros((largest - len(rows), *rows.shape[1:]))])
        whole = self.gather([rows])
        if min(self._sizes) == largest:
            return [whole.flatten(0, 1)]
        return [torch.cat([part[:size] for part, size in zip(whole, self._sizes, strict=True)])]

    def collect(self, parts: Sequence[Tensor]) -> Tensor:
        """One all-to-all."""
        (part,), ranks, mine = parts, self.processes, self._sizes[self._ranks.rank]
        received = part.new_empty((ranks * mine, *part.shape[1:]))
        splits = ([mine] * ranks, self._sizes)
        self._ranks.all_to_all(received, part.contiguous(), *splits)
        return received.view(ranks, mine, *part.shape[1:])

    def total(self, parts: Sequence[Tensor]) -> Tensor:
        return self.collect(parts).sum(0)
