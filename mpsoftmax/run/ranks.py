"""Runs a job in one PyTorch process per device, whether torchrun started them or not."""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException
from tqdm import tqdm

from mpsoftmax.run.devices import Devices
from mpsoftmax.run.errors import USER_ERRORS, is_bug, lost
from mpsoftmax.run.launchers import under_torchrun
from mpsoftmax.run.signals import Stopped, handling
from mpsoftmax.torch.distributed.hosts import stop_listening

Job = Callable[[Devices], Any]

# Once a rank has failed, the others get this long to end, and again after SIGTERM.
GRACE_SECONDS = 2
# Once the launcher has died, the ranks get this long to save.
ORPHAN_SECONDS = 120


def launch(job: Job, devices: Devices) -> Any:
    """Returns what `job` returns on this process's rank, or on rank 0 of those started here."""
    if under_torchrun():
        return _in_group(job, devices, "env://")
    if devices.count == 1:
        return job(devices)
    return _spawn(job, devices)


def _spawn(job: Job, devices: Devices) -> Any:
    outcomes = torch.multiprocessing.get_context("spawn").SimpleQueue()
    # One rank's error ends the others, which is no news.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    signals: list[int] = []
    cause = None
    with tempfile.TemporaryDirectory() as folder:
        arguments = (job, devices, Path(folder, "store").as_uri(), outcomes)
        ranks = torch.multiprocessing.spawn(_run_rank, arguments, devices.count, join=False)

        def pass_on(number: int) -> None:
            signals.append(number)
            for process in ranks.processes:
                if process.is_alive():
                    os.kill(process.pid, number)

        try:
            with handling(pass_on):
                while not ranks.join(grace_period=GRACE_SECONDS):
                    pass
        except ProcessExitedException as error:
            if outcomes.empty() and not signals:
                how = error.signal_name or f"status {error.exit_code}"
                raise ChildProcessError(lost(f"rank {error.error_index} died ({how})")) from None
        except ProcessRaisedException as error:
            if outcomes.empty() and not signals:
                raise
            cause = error  # It has the rank's traceback.
    if outcomes.empty():
        return Stopped(signals[0] if signals else signal.SIGINT, "interrupted")
    outcome = outcomes.get()
    if isinstance(outcome, Exception):
        raise outcome from cause
    return outcome


def _run_rank(rank: int, job: Job, devices: Devices, store: str, outcomes: Any) -> None:
    threading.Thread(target=_stop_with_the_launcher, daemon=True).start()
    devices = replace(devices, rank=rank, local_rank=rank, world_size=devices.count)
    torch.set_num_threads(devices.cores)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which a killed rank would leak.
    try:
        result = _in_group(job, devices, store)
    except USER_ERRORS as error:
        if not is_bug(error):
            outcomes.put(error)
        raise
    if rank == 0:
        outcomes.put(result)


def _stop_with_the_launcher() -> None:
    """PyTorch signals a rank whose launcher dies, but only if the rank has finished its imports."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    launcher.join()
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(ORPHAN_SECONDS)  # It may be waiting for a rank that has ended.
    os._exit(1)


def _in_group(job: Job, devices: Devices, store: str) -> Any:
    if devices.on_gpu:
        torch.cuda.set_device(devices.local_rank)
    backend = "nccl" if devices.on_gpu else "gloo"
    dist.init_process_group(backend, store, rank=devices.rank, world_size=devices.world_size)
    # A job saves each rank's rows on that rank, so no host needs room for all of them.
    warnings.filterwarnings("ignore", "all rows of the head take")
    try:
        result = job(devices)
    finally:
        stop_listening()
    # Not after an error: closing the group would wait for ranks that wait for this one.
    dist.destroy_process_group()
    return result
