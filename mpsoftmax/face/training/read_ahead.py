"""Takes the next batch from the loader while the trainer's thread is busy with this one."""

import threading
from collections.abc import Generator
from contextlib import closing
from queue import SimpleQueue
from typing import TypeVar

Item = TypeVar("Item")

# A read that hangs must not keep the job from ending.
_CLOSING_SECONDS = 1


def read_ahead(items: Generator[Item, None, None]) -> Generator[Item, None, None]:
    """The same items, which are not None, and the same error. A thread stays one item ahead."""
    wanted: SimpleQueue[bool] = SimpleQueue()
    ready: SimpleQueue[Item | BaseException | None] = SimpleQueue()

    def read() -> None:
        with closing(items):
            while wanted.get():
                try:
                    ready.put(next(items, None))
                except BaseException as error:
                    ready.put(error)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        wanted.put(True)
        while (item := ready.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            wanted.put(True)
            yield item
    finally:
        wanted.put(False)
        thread.join(_CLOSING_SECONDS)
