"""Tells the other ranks when one has failed between two collectives, so that none waits for it."""

from __future__ import annotations

import atexit
import logging
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

POLL_SECONDS = 1.0
# Ranks that all fail within this time have failed at the same point, and may try again.
GRACE_SECONDS = 5.0


class PeerError(RuntimeError):
    """Another rank has failed, and the process group can no longer be used."""


class Failures:
    """A context in which an error is announced through the group's store.

    A thread listens, since under NCCL the main one may be stuck in any wait for the GPU.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, abort: Callable[[], None]) -> None:
        self._store, self._rank, self._size, self._abort = store, rank, size, abort
        self._message: str | None = None
        self._seen: tuple[int, float] = (0, 0.0)
        stop = threading.Event()
        thread = threading.Thread(target=_listen, args=(weakref.ref(self), stop), daemon=True)
        thread.start()
        # A thread that is inside PyTorch when Python exits would abort the process.
        atexit.register(thread.join, POLL_SECONDS)
        atexit.register(stop.set)

    def raise_if_any(self) -> None:
        if self._message is not None:
            raise PeerError(self._message)

    __enter__ = raise_if_any

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and not isinstance(error, PeerError):
            message = f"rank {self._rank} failed inside the head: {type(error).__name__}: {error}"
            with suppress(RuntimeError):  # The store may have gone with another rank.
                self._store.set("last", message)
                self._store.add("count", 1)

    def explain(self, error: RuntimeError) -> NoReturn:
        """A collective has broken, perhaps because a rank that announced its failure has exited."""
        with suppress(RuntimeError):
            if self._store.add("count", 0) % self._size:
                self._message = self._store.get("last").decode()
        if self._message is None:
            raise error
        raise PeerError(self._message) from error

    def poll(self) -> bool:
        """Whether to go on listening."""
        count, now = self._store.add("count", 0), time.monotonic()
        if count != self._seen[0]:
            self._seen = (count, now)
        if count % self._size == 0 or now - self._seen[1] < GRACE_SECONDS:
            return True
        self._message = self._store.get("last").decode()
        logging.getLogger("mpsoftmax").error("rank %d stops: %s", self._rank, self._message)
        self._abort()
        return False


def _listen(failures: weakref.ref[Failures], stop: threading.Event) -> None:
    with suppress(RuntimeError):  # The store ends with the job.
        while not stop.wait(POLL_SECONDS) and (alive := failures()) is not None and alive.poll():
            del alive
