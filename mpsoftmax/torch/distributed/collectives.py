"""Collectives between the ranks of a process group."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core.exchange import Exchange, LocalExchange
from mpsoftmax.core.ops import Ops
from mpsoftmax.core.team import Alone
from mpsoftmax.torch.distributed.hosts import hosts_of
from mpsoftmax.torch.distributed.listener import rerouted
from mpsoftmax.torch.step import graphs


class OneRank(Alone):
    failures: AbstractContextManager[None] = nullcontext()

    def named(self, call: str) -> OneRank:
        return self

    def exchange(self, ops: Ops, sizes: Sequence[int]) -> Exchange:
        return LocalExchange([ops])


class Ranks:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self._group_name = group.rank(), group.size(), group.group_name
        # `destroy_process_group` ends a group's threads only if nothing else holds it.
        self._group = weakref.ref(group)
        self.hosts = hosts_of(group)
        self.failures = self.hosts.listener
        self._call = "an exchange between the ranks"

    @property
    def group(self) -> Any:
        """None once it has been destroyed."""
        return self._group()

    def __deepcopy__(self, memo: object) -> Ranks:
        return self

    def __reduce__(self) -> Any:
        raise TypeError("a sharded head's optimizer cannot be pickled: save its state_dict()")

    def named(self, call: str) -> Ranks:
        """The same ranks, whose errors name this call if only some of them make it."""
        named = object.__new__(Ranks)
        vars(named).update(vars(self), _call=call)
        return named

    def allgather(self, value: Any) -> list[Any]:
        return self.hosts.allgather(self._call, value)

    def gather_number(self, number: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's scalar, by one all-gather on its device."""
        out = number.new_empty(self.size) if out is None else out
        self.all_gather(out, number.reshape(1))
        return out

    def exchange(self, ops: Ops, sizes: Sequence[int]) -> Exchange:
        return RankExchange(self, ops, list(sizes))

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        self._run(_all_gather, dist.distributed_c10d.AllgatherOptions, out, part)

    def all_to_all(self, out: Tensor, parts: Tensor, *splits: list[int]) -> None:
        self._run(_all_to_all, dist.AllToAllOptions, out, parts, *splits)

    def broadcast(self, tensor: Tensor) -> None:
        """Rank 0's, in place."""
        self._run(_broadcast, dist.BroadcastOptions, tensor)

    def _run(self, start: Callable[..., Any], options_type: type, out: Tensor, *rest: Any) -> None:
        """A collective of arrays. It never goes into a CUDA graph of the head's own."""
        on_stream = self.hosts.nccl and out.is_cuda
        by_gloo = not on_stream and self.hosts.backends.get(out.device.type) == "gloo"
        options = _collective_options(options_type, in_background=not on_stream)

        def issue() -> None:
            work = start(self._carrier(by_gloo), out, *rest, options)
            if not on_stream:
                self.hosts.wait(work)
            elif work is not None:
                work.wait()

        graphs.outside_graphs(issue)

    def _carrier(self, by_gloo: bool) -> Any:
        if by_gloo:
            rerouted[self._group_name] += 1
        if (carrier := self.hosts.gloo_for_arrays if by_gloo else self._group()) is None:
            raise RuntimeError("the head's process group has been destroyed")
        return carrier


# The functions of `torch.distributed` take the host half as long again as a group's methods.


def _all_gather(group: Any, out: Tensor, part: Tensor, options: Any) -> Any:
    if not isinstance(group, dist.ProcessGroup):
        return group.allgather([list(out.view(group.size(), len(part)))], [part], options)
    if hasattr(group, "all_gather_single"):  # Public since PyTorch 2.13.
        return group.all_gather_single(out, part, options)
    return dist.all_gather_into_tensor(out, part, group, async_op=options.asyncOp)


def _all_to_all(group: Any, *arguments: Any) -> Any:
    # PyTorch 2.13 renamed it.
    return (getattr(group, "all_to_all_single", None) or group.alltoall_base)(*arguments)


def _broadcast(group: Any, tensor: Tensor, options: Any) -> Any:
    return group.broadcast([tensor], options)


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
