"""Processes that decode batches into shared memory.

They are fresh interpreters. Forking is unsafe once MXNet or CUDA has started its threads, and
multiprocessing's other start methods import the main script, framework and all, in every worker.
"""

import mmap
import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing, suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    f"from {__name__} import serve; serve(int(sys.argv[1]), int(sys.argv[2]))"
)
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

Task = TypeVar("Task")
Result = TypeVar("Result")


class _Failure(NamedTuple):
    traceback: str


def run_tasks(
    work: Callable[[Task, np.ndarray], Result],
    tasks: Iterable[Task],
    workers: int,
    prefetch: int = 2,
    shape: tuple[int, ...] = (1,),
) -> Generator[tuple[Task, np.ndarray, Result], None, None]:
    """Yield (task, buffer, `work(task, buffer)`) in order, with `prefetch` ahead for each worker.

    The buffer, uint8 of `shape`, carries pixels back with no pickling. It is valid until the next
    item is taken.
    """
    if workers == 0:
        buffer = np.empty(shape, np.uint8)
        yield from ((task, buffer, work(task, buffer)) for task in tasks)
        return
    with ExitStack() as stack:
        pool = [stack.enter_context(closing(_Worker((prefetch, *shape)))) for _ in range(workers)]
        places = cycle([(worker, slot) for slot in range(prefetch) for worker in pool])
        waiting = zip(tasks, places, strict=False)
        running: deque[tuple[Task, _Worker, int]] = deque()
        while True:
            for task, (worker, slot) in islice(waiting, workers * prefetch - len(running)):
                worker.talk(worker.connection.send, (work, task, worker.buffers.shape, slot))
                running.append((task, worker, slot))
            if not running:
                return
            task, worker, slot = running.popleft()
            result = worker.talk(worker.connection.recv)
            if isinstance(result, _Failure):
                raise RuntimeError(f"a data worker failed:\n{result.traceback}")
            yield task, worker.buffers[slot], result


class _Worker:
    def __init__(self, shape: tuple[int, ...]) -> None:
        ours, theirs = socket.socketpair()
        with theirs, _nameless_file() as memory:
            memory.truncate(int(np.prod(shape)))
            self.buffers = _map(memory.fileno()).reshape(shape)
            descriptors = (theirs.fileno(), memory.fileno())
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, descriptors), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | _ONE_THREAD,
                start_new_session=True,  # Ctrl-C is the trainer's to handle.
            )
        self.connection = Connection(ours.detach())

    def talk(self, verb: Callable[..., Any], *message: object) -> Any:
        try:
            return verb(*message)
        except (EOFError, ConnectionError):
            status = self.process.wait()
            raise ChildProcessError(f"a data worker died with status {status}") from None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def _nameless_file() -> IO[bytes]:
    # Unlike /dev/shm, this has no small quota in containers and leaves nothing after kill -9.
    if sys.platform == "linux":
        return open(os.memfd_create("batches"), "r+b")
    return tempfile.TemporaryFile()


def _map(descriptor: int) -> np.ndarray:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def serve(socket_descriptor: int, memory_descriptor: int) -> None:
    """A worker's main function."""
    # Schedulers signal every process of a job, and the trainer must finish its step to save.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection, memory = Connection(socket_descriptor), _map(memory_descriptor)
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        # The socket closes however the trainer ends, and takes even a stuck worker with it.
        try:
            while True:
                inbox.put(connection.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        try:
            work, task, shape, slot = pickle.loads(inbox.get())
            result: object = work(task, memory.reshape(shape)[slot])
        except Exception:
            result = _Failure(traceback.format_exc())
        with suppress(ConnectionError):
            connection.send(result)
