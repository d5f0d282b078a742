"""Turns SIGTERM and Ctrl-C into a request that the loop answers between two steps."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

# A terminal and a launcher both pass on one Ctrl-C. A later one is the user's second.
ECHO_SECONDS = 2


class Stopped(NamedTuple):
    """What a run returns when a signal has ended it."""

    signal: int
    message: str


@contextmanager
def handling(handler: Callable[[int], None]) -> Iterator[None]:
    def receive(number: int, frame: Any) -> None:
        handler(number)

    before = {number: signal.signal(number, receive) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)


class StopRequest:
    """A handler that remembers the first signal. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.signal, self._time = 0, 0.0

    def __call__(self, number: int) -> None:
        if not self.signal:
            self.signal, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > ECHO_SECONDS:
            raise KeyboardInterrupt
