"""The head's own gloo connections between a group's processes, which do not wait for their GPUs.

A gloo thread frees a collective's tensors some time after the caller has its result. If Python is
ending by then, the process aborts. Only freeing a connection joins its threads, and a user's group
is not ours to free. So all that the head sends by gloo goes through these, which close at the exit.
"""

from __future__ import annotations

import atexit
import itertools
import os
import pickle
import secrets
import threading
import time
import weakref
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
# Gloo chooses a network interface by a message's tag. No other message has these.
_CLOSING_TAGS = range(2**30, 2**30 + 8)

_by_group: weakref.WeakKeyDictionary[dist.ProcessGroup, Hosts] = weakref.WeakKeyDictionary()
_open: weakref.WeakSet[Hosts] = weakref.WeakSet()
# A forked process has the connections' sockets, and none of their threads.
os.register_at_fork(after_in_child=_open.clear)


def _backends_of(group: dist.ProcessGroup) -> dict[str, str]:
    """By device type. `get_backend` says "undefined" if `init_process_group` was given none."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


def hosts_of(group: dist.ProcessGroup) -> Hosts:
    """Every rank calls it. The first call connects them."""
    if group not in _by_group:
        _by_group[group] = Hosts(group)
    return _by_group[group]


def stop_listening() -> None:
    """At the end of a job in which no rank saves a state dict. The store may soon be gone."""
    for hosts in list(_open):
        hosts.listener.stopped = True


@atexit.register
def _close_all() -> None:
    for hosts in list(_open):
        hosts.close()


class Hosts:
    """They connect through the group's own store, so they need no process outside the group.

    Every exchange begins with a *meeting* of one size, which shows ranks in different calls.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size, self.timeout = group.rank(), group.size(), compat.timeout_of(group)
        address: Any = dist.PrefixStore("mpsoftmax", compat.store_of(group))
        self.gloo, self._address = self._connect(address), address
        # A restarted job may find its old messages in the store, so they go under a new name.
        name = torch.tensor([secrets.randbits(62)], device="cpu")
        self.gloo.broadcast(name, 0).wait()
        self.backends = _backends_of(group)
        self.nccl = self.backends.get("cuda") == "nccl"
        # For a step's arrays. Gloo aborts if one rank sends those while another is in a meeting.
        self.gloo_for_arrays: Any = None
        if "gloo" in self.backends.values():
            self.gloo_for_arrays = self._connect(dist.PrefixStore(f"{name.item()} gloo", address))
        # The main thread may be waiting in the group's own connection to the store.
        store = dist.PrefixStore(str(name.item()), address.clone())
        self.listener = Listener(store, group, self.nccl)
        self.syncs = 0
        # A row from each rank, and a last row to send.
        self._table = np.zeros((self.size + 1, _COLUMNS), np.int64)
        with torch.inference_mode(False):
            self._rows = [torch.from_numpy(row) for row in self._table]
        self._work: Any = None
        self._senders: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        _open.add(self)

    def _connect(self, address: Any) -> Any:
        try:
            return dist.ProcessGroupGloo(address, self.rank, self.size, self.timeout)
        except RuntimeError as error:
            raise RuntimeError(
                f"the head's ranks could not connect over gloo ({error}). Every rank of the group "
                "must make the head. If this machine's name resolves to a loopback address, set "
                "GLOO_SOCKET_IFNAME to a network interface that the other machines can reach"
            ) from error

    def start_sender(self, send: Callable[[], None]) -> None:
        """In a thread, which must end once `gloo` or the listener raises."""
        thread = threading.Thread(target=send, daemon=True)
        thread.start()
        self._senders.add(thread)

    def close(self) -> None:
        """End all our threads, those too that wait for another rank."""
        self.listener.close()
        self._disconnect(self.gloo)
        self._disconnect(self.gloo_for_arrays)
        for thread in list(self._senders):
            thread.join()
        self.gloo = self.gloo_for_arrays = self._work = None

    def _disconnect(self, gloo: Any) -> None:
        """Gloo has no abort, but a receive that times out fails all that is under way."""
        peers = [rank for rank in range(self.size) if gloo is not None and rank != self.rank]
        for peer, tag in itertools.product(peers, _CLOSING_TAGS):
            with suppress(RuntimeError):
                gloo.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))

    def note_sync(self) -> None:
        """At each point of the program that no rank gets through until all have reached it."""
        self.syncs += 1
        if server := self.listener.server:
            server.note_sync(self.syncs)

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
