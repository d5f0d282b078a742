"""A thread on each rank that reads the others' messages, since the main one may be stuck.

Messages go through the group's store. They say that a rank has failed, that it has ended, or that
it has waited for a while, so that no rank waits for one that will never come.
"""

from __future__ import annotations

import logging
import pickle
import sys
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn, Protocol

import torch.distributed as dist

from mpsoftmax.torch import compat

POLL_SECONDS = 0.25
# Ranks that all fail within this time have failed at the same point, and may try again.
GRACE_SECONDS = 5.0
# A rank that has been past a call for this long is not about to make it.
ABSENT_SECONDS = 2.0
# An ending rank gives up on a store, or on other ranks, that have been silent for this long.
_SILENT_SECONDS = 30.0

# By the group's name: the collectives that have gone through our own connections in its place.
rerouted: Counter[str] = Counter()


class PeerError(RuntimeError):
    """Another rank has failed or gone, and the process group can no longer be used."""


class Failed(NamedTuple):
    text: str


class Stop(NamedTuple):
    text: str


class Waiting(NamedTuple):
    rank: int
    call: str | None  # None if its program has ended
    meeting: int  # the number of the meeting of hosts that it is in
    collectives: dict[str, int]  # that it has issued, by group


class Server(Protocol):
    """What hands this rank's rows to the others."""

    def start_serving(self, request: Any) -> None: ...
    def note_sync(self, syncs: int) -> None: ...
    def release(self) -> None: ...


class Listener:
    """As a context, it announces an error to the other ranks."""

    def __init__(self, store: Any, group: dist.ProcessGroup, nccl: bool) -> None:
        self.store, self.rank, self.size = store, group.rank(), group.size()
        self._group, self._nccl = weakref.ref(group), nccl
        self.meetings, self.ended, self.stopped = 0, False, False
        # While it has one, this rank stays at its program's end until the others have ended too.
        self.server: Server | None = None
        self._error: str | None = None
        self._read, self._reading, self._polled = 0, threading.Lock(), time.monotonic()
        self._failures, self._last_failure = 0, ("", 0.0)
        # Each with the last time at which this rank could still have joined it.
        self._waiting: list[tuple[Waiting, float]] = []
        self._thread = threading.Thread(target=_listen, args=(weakref.ref(self),), daemon=True)
        self._thread.start()
        # Python waits for this one, so a rank that stays goes on listening.
        threading.Thread(target=_outlast, args=(self._thread, weakref.ref(self))).start()

    def close(self) -> None:
        """A thread that comes back from PyTorch while Python ends would abort the process."""
        self._error = self._error or "the program has ended"
        self._thread.join(GRACE_SECONDS)

    def post(self, message: Any) -> None:
        self.store.set(f"message {self.store.add('messages', 1)}", pickle.dumps(message))

    def raise_if_any(self) -> None:
        if self._error is not None:
            raise PeerError(self._error)

    __enter__ = raise_if_any

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, PeerError):
            text = f"rank {self.rank} failed inside the head: {type(error).__name__}: {error}"
            with suppress(RuntimeError):  # The store may have gone with another rank.
                self.post(Failed(text))

    def explain(self, error: RuntimeError, call: str) -> NoReturn:
        """A collective has broken, perhaps because a rank that announced its failure has exited."""
        with suppress(RuntimeError):
            self._read_messages()
        if self._failures % self.size:
            self._error = self._last_failure[0]
        lost = f"rank {self.rank} waited in {call} for a rank that never came: {error}"
        raise PeerError(self._error or lost) from error

    def say_waiting(self, call: str | None) -> None:
        """The first rank that waits speaks for all."""
        with suppress(RuntimeError):
            if self.store.add(f"waiting {call and self.meetings}", 1) == 1:
                self.post(Waiting(self.rank, call, self.meetings, self.collectives()))

    def collectives(self) -> dict[str, int]:
        own = {f"mpsoftmax {name}": count for name, count in rerouted.copy().items()}
        return compat.collectives_issued() | own

    def is_past(self, collectives: dict[str, int]) -> bool:
        """Whether this rank has ended, or has gone on to a collective that needs the other."""
        mine = self.collectives()
        ahead = any(mine.get(group, 0) > count for group, count in collectives.items())
        # Gloo also counts each send and receive, so there a higher count alone proves nothing.
        return self.ended or (ahead and (self._nccl or not compat.gloo_is_idle()))

    def _read_messages(self) -> None:
        with self._reading:
            while self.store.check([key := f"message {self._read + 1}"]):
                message, self._read = pickle.loads(self.store.get(key)), self._read + 1
                if isinstance(message, Failed):
                    self._failures += 1
                    self._last_failure = (message.text, time.monotonic())
                elif isinstance(message, Stop):
                    self._error = self._error or message.text
                elif isinstance(message, Waiting):
                    self._waiting.append((message, time.monotonic()))
                elif server := self.server:
                    server.start_serving(message)

    def _check_those_that_wait(self) -> None:
        waiting, self._waiting, now = self._waiting, [], time.monotonic()
        for other, since in waiting:
            if other.rank == self.rank or (
                self.meetings >= other.meeting if other.call else self.ended
            ):
                continue
            if not self.is_past(other.collectives):
                self._waiting.append((other, now))
            elif now - since < ABSENT_SECONDS:
                self._waiting.append((other, since))
            elif other.call is None:
                self.post(Stop(f"rank {other.rank} has ended, and rank {self.rank} waits for it"))
            else:
                instead = "has ended" if self.ended else "has gone on to another collective"
                text = f"rank {other.rank} is in {other.call}, but rank {self.rank} {instead}"
                self.post(Stop(f"{text}: every rank must make this call"))
                # If this rank has failed, it must exit first, or a launcher would blame the other.
                self._read_messages()

    def poll(self) -> bool:
        """Whether to go on listening."""
        self._read_messages()
        self._check_those_that_wait()
        if server := self.server:
            server.release()
        if not self.ended and any(other.call is None for other, _ in self._waiting):
            self.store.add("pulse", 1)
        self._polled, (text, when) = time.monotonic(), self._last_failure
        if self._failures % self.size and self._polled - when >= GRACE_SECONDS:
            self._error = text
            logging.getLogger("mpsoftmax").error("rank %d stops: %s", self.rank, text)
            # This frees a GPU that is stuck in a collective.
            if self._nccl and (group := self._group()) is not None:
                group.abort()
        return self._error is None

    def end(self) -> None:
        """The program has ended. Another rank may yet need this one's rows for its last save."""
        # That name is set by an uncaught exception. `sys.exit(1)` leaves no trace, so such a rank
        # goes when another waits for it.
        if hasattr(sys, "last_value"):
            self.post(Stop(f"rank {self.rank} has failed: {sys.last_value!r}"))
            return
        self.ended = True
        self.say_waiting(None)
        self.store.add("ended", 1)
        pulse, heard = 0, time.monotonic()
        while self.server and self.store.add("ended", 0) < self.size:
            if pulse != (pulse := self.store.add("pulse", 0)):
                heard = time.monotonic()
            if not self.poll() or time.monotonic() - heard > _SILENT_SECONDS:
                return
            time.sleep(POLL_SECONDS / 2)
        # The store may live in rank 0's process, so that goes last.
        gone, deadline = self.store.add("gone", 1), time.monotonic() + ABSENT_SECONDS
        while self.rank == 0 and gone < self.size and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 10)
            gone = self.store.add("gone", 0)


def _listen(listener: weakref.ref[Listener]) -> None:
    main = threading.main_thread()
    with suppress(RuntimeError):  # The store ends with the job.
        while (alive := listener()) is not None and not alive.stopped and alive.poll():
            if not main.is_alive():
                return alive.end() if alive.server else None
            del alive
            main.join(POLL_SECONDS)


def _outlast(thread: threading.Thread, listener: weakref.ref[Listener]) -> None:
    while thread.is_alive():
        thread.join(1)
        silence = time.monotonic() - getattr(listener(), "_polled", 0)
        if not threading.main_thread().is_alive() and silence > _SILENT_SECONDS:
            return
