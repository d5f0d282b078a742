"""Runs a test's body in real processes: on the CPU over gloo, and on GPUs under NCCL.

NCCL accepts several ranks on one card if they seem to be on different machines. They then talk
through sockets, so one card tests results and deadlocks, but not speed.
"""

import faulthandler
import functools
import importlib
import inspect
import os
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from mpsoftmax.torch.distributed import drift, listener
from tests.forks import start_process

BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
_group = {}
HANG_SECONDS = 300


def environment_of(rank, backend):
    """Each rank sees one card, or none."""
    if backend == "gloo":
        return {"CUDA_VISIBLE_DEVICES": ""}
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    cards = cards if cards[0] else [str(card) for card in range(torch.cuda.device_count())]
    return {
        "CUDA_VISIBLE_DEVICES": cards[rank % len(cards)],
        "NCCL_HOSTID": f"host{rank}",
        "NCCL_NET": "Socket",
        "NCCL_IB_DISABLE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def my_rank():
    """Also before the group exists."""
    return _group["rank"]


def join_group(**arguments):
    dist.init_process_group(**_group | arguments)


def wait_for(condition):
    deadline = time.monotonic() + HANG_SECONDS / 2
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def be_patient():
    """A busy machine may hold one rank back for seconds. Tests of these limits lower them."""
    listener.GRACE_SECONDS, drift.PATIENCE = 100, timedelta(seconds=100)


def _run_rank(module, name, arguments, group, environment, folder, joined, exits):
    os.environ.update(environment)
    torch.set_num_threads(1)
    _group.update(group)
    be_patient()
    report = (folder / f"rank {my_rank()}.txt").open("w")
    faulthandler.dump_traceback_later(HANG_SECONDS - 5, file=report)
    # Only now, since a module may look for GPUs when it is imported.
    function = inspect.unwrap(getattr(importlib.import_module(module), name))
    try:
        if joined:
            join_group()
        function(**arguments)
        if not exits:
            # NCCL's barrier can return while this rank still has something to send.
            (folder / f"{my_rank()}.done").touch()
            while len(list(folder.glob("*.done"))) < group["world_size"]:
                time.sleep(0.01)
    except BaseException:
        if exits:
            raise
        print(traceback.format_exc(), file=report, flush=True)
        os._exit(1)
    if not exits:
        os._exit(0)


def run_ranks(function, size, backend="gloo", *, joined=True, exits=False, **arguments):
    """Runs `function(**arguments)` on each rank, and fails as soon as one does.

    Unless `joined`, the function calls `join_group` itself. With `exits`, each rank ends as a
    program does, without waiting, and their statuses are returned.
    """
    with tempfile.TemporaryDirectory() as temporary:
        folder, processes = Path(temporary), []
        group = {"backend": backend, "init_method": (folder / "store").as_uri(), "world_size": size}
        for rank in range(size):
            place = group | {"rank": rank, "timeout": timedelta(seconds=HANG_SECONDS + 20)}
            job = (function.__module__, function.__name__, arguments, place)
            options = (environment_of(rank, backend), folder, joined, exits)
            processes.append(start_process(_run_rank, *job, *options))
        deadline = time.monotonic() + HANG_SECONDS
        try:
            while alive := [p.sentinel for p in processes if p.exitcode is None]:
                failed = not exits and any(process.exitcode for process in processes)
                if failed or not wait(alive, deadline - time.monotonic()):
                    break
            statuses = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
        reports = [f"{path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.txt"))]
        ended = None not in statuses if exits else statuses == [0] * size
        assert ended, "\n".join([f"statuses {statuses}", *reports])
        return statuses


def on_ranks(size, backends=BACKENDS, joined=True):
    """Makes a test of a function that each of `size` ranks runs, once for each backend."""

    def decorate(function):
        @functools.wraps(function)
        def test(backend, **arguments):
            run_ranks(function, size, backend, joined=joined, **arguments)

        own = inspect.signature(function)
        backend = inspect.Parameter("backend", inspect.Parameter.KEYWORD_ONLY)
        test.__signature__ = own.replace(parameters=[*own.parameters.values(), backend])
        return pytest.mark.parametrize("backend", backends)(test)

    return decorate
