"""Ends every rank under torchrun when one fails, dies or falls silent.

A collective may wait half an hour for a lost machine. So each rank counts the seconds in
torchrun's store, where it can also leave the cause of its failure.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from mpsoftmax.run.errors import USER_ERRORS, describe, error_line, lost

BEAT_SECONDS = 0.5
SILENT_SECONDS = 45
# After a collective has failed, this much silence shows who broke it.
SUSPECT_SECONDS = 3


@contextmanager
def watching() -> Iterator[None]:
    watch = _Watch()
    beating = threading.Thread(target=watch.beat, daemon=True)
    beating.start()
    threading.Thread(target=watch.guard, daemon=True).start()
    patience = SUSPECT_SECONDS
    try:
        yield
        patience = SILENT_SECONDS
    except Exception as error:
        watch.excused.set()
        if not isinstance(error, USER_ERRORS):
            time.sleep(SUSPECT_SECONDS + 2 * BEAT_SECONDS)
            if cause := watch.cause(SUSPECT_SECONDS):
                raise ChildProcessError(cause) from error
        watch.own_failure = f"rank {watch.rank} failed: {describe(error)}"
        time.sleep(4 * BEAT_SECONDS)  # The store may end with this process.
        raise
    finally:
        watch.excused.set()
        watch.ended.set()
        # A thread that comes back from the store while Python ends would abort the process.
        beating.join(patience)


class _Watch:
    """The store is only used from `beat`, since a call to a lost machine may never return."""

    def __init__(self) -> None:
        store, self.rank, size = next(dist.rendezvous("env://"))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"mpsoftmax/{attempt}", store)
        self._keys = [str(rank) for rank in range(size)]
        for key in self._keys:
            self._store.add(key, 0)
        self.excused, self.ended = threading.Event(), threading.Event()
        self.own_failure, self._failure = "", ""
        # The last count of each rank that has started, and when it came.
        self._heard: dict[int, tuple[bytes, float]] = {}

    def beat(self) -> None:
        with suppress(dist.DistError):
            while True:
                self._store.add(str(self.rank), 1)
                self._failure = self._store.compare_set("failure", "", self.own_failure).decode()
                heard = dict(self._heard)
                for rank, count in enumerate(self._store.multi_get(self._keys)):
                    if count != heard.get(rank, (b"0", 0))[0]:
                        heard[rank] = count, time.monotonic()
                self._heard = heard
                if self.ended.wait(BEAT_SECONDS):
                    return

    def cause(self, patience: float) -> str:
        silent = [r for r, (_, when) in self._heard.items() if time.monotonic() - when > patience]
        if self._failure or not silent:
            return self._failure
        if self.rank in silent:
            return lost("the first machine no longer answers")
        return lost(f"rank {', '.join(map(str, sorted(silent)))} no longer answers")

    def guard(self) -> None:
        before = ""
        while not self.excused.wait(2 * BEAT_SECONDS):
            # Twice, so that a run that was suspended as a whole can wake up.
            cause = self.cause(SILENT_SECONDS)
            if cause and before:
                print(f"\n{error_line(ChildProcessError(cause))}", file=sys.stderr, flush=True)
                os._exit(1)
            before = cause
