"""A gloo connection between a group's processes, which does not wait for their GPUs."""

from __future__ import annotations

import os
import pickle
import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.listener import Listener

_WAIT_SLICE = timedelta(seconds=1)
# A thread that sleeps takes longer to wake than the hosts take to exchange a few numbers.
_POLLING_SECONDS = 1e-3
# Of a meeting's table: the call's code, and up to six numbers.
_COLUMNS = 7


def backends_of(group: dist.ProcessGroup | None) -> dict[str, str]:
    """By device type. `get_backend` says "undefined" if `init_process_group` was given none."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


class Hosts:
    """They connect through the group's own store, so they need no process outside the group.

    Every exchange begins with a *meeting* of one size, which shows ranks in different calls.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self.timeout = group.rank(), group.size(), compat.timeout_of(group)
        address: Any = dist.PrefixStore("mpsoftmax", compat.store_of(group))
        try:
            gloo: Any = dist.ProcessGroupGloo(address, self.rank, self.size, self.timeout)
        except RuntimeError as error:
            raise RuntimeError(
                f"the head's ranks could not connect over gloo ({error}). Every rank of the group "
                "must make the head. If this machine's name resolves to a loopback address, set "
                "GLOO_SOCKET_IFNAME to a network interface that the other machines can reach"
            ) from error
        self.gloo, self._address = gloo, address
        # A restarted job may find its old messages in the store, so they go under a new name.
        name = torch.tensor([secrets.randbits(62)], device="cpu")
        self.gloo.broadcast(name, 0).wait()
        # The main thread may be waiting in the group's own connection to the store.
        store = dist.PrefixStore(str(name.item()), address.clone())
        self.nccl = backends_of(group).get("cuda") == "nccl"
        self.listener = Listener(store, group, self.nccl)
        self.syncs = 0
        self.on_sync: Callable[[int], None] | None = None
        # A row from each rank, and a last row to send.
        self._table = np.zeros((self.size + 1, _COLUMNS), np.int64)
        with torch.inference_mode(False):
            self._rows = [torch.from_numpy(row) for row in self._table]
        self._work: Any = None

    def note_sync(self) -> None:
        """At each point of the program that no rank gets through until all have reached it."""
        self.syncs += 1
        if (on_sync := self.on_sync) is not None:
            on_sync(self.syncs)

    def start_meeting(self, call: str, numbers: Sequence[int]) -> Callable[[], list[list[int]]]:
        """The result waits for every rank's numbers."""
        if self._work is not None:
            self.wait(self._work)
        self.listener.raise_if_any()
        self.listener.meetings += 1
        self.note_sync()
        self._table[-1, : len(numbers) + 1] = (zlib.crc32(call.encode()), *numbers)
        self._work = self.gloo.allgather([self._rows[:-1]], self._rows[-1:])
        return partial(self._finish_meeting, call, len(numbers))

    def _finish_meeting(self, call: str, count: int) -> list[list[int]]:
        work, self._work, deadline = self._work, None, time.perf_counter() + _POLLING_SECONDS
        while self.nccl and not work.is_completed() and time.perf_counter() < deadline:
            os.sched_yield()
        self.wait(work, call)
        table = self._table[:-1, : count + 1].tolist()
        codes = [row.pop(0) for row in table]
        if len(set(codes)) > 1:
            calls = self.allgather("the comparison of calls", call)
            odd = next(rank for rank, other in enumerate(calls) if other != calls[0])
            raise ValueError(
                f"rank 0 is in {calls[0]} and rank {odd} in {calls[odd]}: every rank must make the "
                "same calls of the head, in the same order"
            )
        return table

    def allgather(self, call: str, value: Any) -> list[Any]:
        data = pickle.dumps(value)
        (longest,) = max(self.start_meeting(call, [len(data)])())
        mine = torch.frombuffer(bytearray(data.ljust(longest)), dtype=torch.uint8)
        everyone = mine.new_empty((self.size, longest))
        self.wait(self.gloo.allgather([list(everyone)], [mine]))
        return [pickle.loads(row.numpy().data) for row in everyone]

    def wait(self, work: Any, meeting: str | None = None) -> None:
        """For a gloo collective, unless a rank that it needs has failed or will not come."""
        said = meeting is None
        while not work.is_completed():
            with suppress(RuntimeError):
                work.wait(_WAIT_SLICE)
                return
            self.listener.raise_if_any()
            if not said:
                said = True
                self.listener.say_waiting(meeting)
        try:
            work.wait()
        except RuntimeError as error:
            self.listener.explain(error, meeting or "a call of the head")
