"""Runs a job in one PyTorch process per device, whether torchrun started them or not."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException

from mpsoftmax.run.devices import Devices, under_torchrun
from mpsoftmax.run.errors import USER_ERRORS

Job = Callable[[Devices], Any]


def launch(job: Job, devices: Devices) -> Any:
    """Returns what `job` returns on this process's rank, or on rank 0 of those started here."""
    if under_torchrun():
        return _in_group(job, devices, "env://")
    if devices.count == 1:
        return job(devices)
    outcomes = torch.multiprocessing.get_context("spawn").SimpleQueue()
    # One rank's error ends the others, which is no news.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (job, devices, Path(folder, "store").as_uri(), outcomes)
        try:
            torch.multiprocessing.spawn(_run_rank, arguments, devices.count)
        except ProcessException:
            if outcomes.empty():
                raise
    outcome = outcomes.get()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _run_rank(rank: int, job: Job, devices: Devices, store: str, outcomes: Any) -> None:
    devices = replace(devices, rank=rank, local_rank=rank, world_size=devices.count)
    torch.set_num_threads(devices.cores)
    try:
        result = _in_group(job, devices, store)
    except USER_ERRORS as error:
        outcomes.put(error)
        raise
    if rank == 0:
        outcomes.put(result)


def _in_group(job: Job, devices: Devices, store: str) -> Any:
    if devices.on_gpu:
        torch.cuda.set_device(devices.local_rank)
    backend = "nccl" if devices.on_gpu else "gloo"
    dist.init_process_group(backend, store, rank=devices.rank, world_size=devices.world_size)
    result = job(devices)
    # Not after an error: closing the group would wait for ranks that wait for this one.
    dist.destroy_process_group()
    return result
