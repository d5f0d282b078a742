"""Chooses the framework and the devices of a run."""

import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tqdm import tqdm

from mpsoftmax.core.partition import split_evenly
from mpsoftmax.core.team import Alone, Team, raise_on_all_ranks
from mpsoftmax.run import mpi
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.launchers import refuse_other_launchers, under_mpiexec, under_torchrun

NAMES = {"gluon": "MXNet", "torch": "PyTorch"}


@dataclass(frozen=True)
class Devices:
    """This machine's devices, and this process's place among those of the run."""

    framework: str
    count: int
    on_gpu: bool
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1

    @property
    def total(self) -> int:
        """Devices of the whole run. Gluon drives several from a process, PyTorch one."""
        return self.world_size * (self.count if self.framework == "gluon" else 1)

    @property
    def mine(self) -> range:
        """The numbers of this process's devices."""
        return split_evenly(range(self.total), self.world_size)[self.rank]

    def shares(self, rows: int) -> list[range]:
        """Each device's rows of a global batch."""
        return split_evenly(range(rows), self.total)

    def process_rows(self, rows: int) -> list[int]:
        """How many rows of a global batch each process has."""
        shares, processes = self.shares(rows), split_evenly(range(self.total), self.world_size)
        return [sum(len(shares[device]) for device in process) for process in processes]

    @cached_property
    def team(self) -> Team:
        if self.world_size == 1:
            return Alone()
        if self.framework == "gluon":
            return mpi.world()
        from mpsoftmax.torch.distributed.collectives import ranks_of

        return ranks_of(None)

    @property
    def cores(self) -> int:
        """This process's share of the machine's cores."""
        usable = os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1)
        return max(1, len(usable) // (1 if self.framework == "gluon" else self.count))

    def say(self, message: str) -> None:
        """Tell the user, once for the whole run. Standard output is kept for the result."""
        if self.rank == 0:
            tqdm.write(message, file=sys.stderr)

    def from_first(self, value: Any) -> Any:
        """The first process's `value`. Every process must call this."""
        return self.team.allgather(value if self.rank == 0 else None)[0]

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Runs `action` in the first process. Every process calls this, and shares the outcome."""
        return self.from_first(
            raise_on_all_ranks(self.team, action if self.rank == 0 else lambda: None)
        )


def choose_devices(config: RunConfig, cpu_will_do: bool) -> Devices:
    """Too few GPUs is an error, unless the config asks for the CPU or `cpu_will_do`."""
    framework, count, place = config.framework, config.gpus, {}
    if under_torchrun():
        started = int(os.environ["LOCAL_WORLD_SIZE"])
        if framework == "gluon":
            raise ValueError(
                "Gluon drives a machine's devices from one process: use mpiexec, not torchrun"
            )
        if count not in (None, started):
            raise ValueError(f"gpus is {count}, but torchrun started {started} processes here")
        framework, count = "torch", started
        place = {key: int(os.environ[key.upper()]) for key in ("rank", "local_rank", "world_size")}
    elif under_mpiexec():
        if framework == "torch":
            raise ValueError("mpiexec is for Gluon: start PyTorch's processes with torchrun")
        framework, place = "gluon", mpi.place()
    else:
        refuse_other_launchers()
    candidates = _installed_frameworks() if framework == "auto" else [framework]
    if config.cpu:
        return Devices(candidates[0], count or 1, False, **place)

    found = {}
    for name in candidates:
        found[name] = count_gpus(name)
        if found[name] >= (count or 1):
            return Devices(name, count or found[name], True, **place)
    devices = Devices(candidates[0], count or 1, False, **place)
    best = max(found, key=found.__getitem__)
    shortage = f"{NAMES[best]} can use {found[best]}" if found[best] else "there are no usable GPUs"
    if not cpu_will_do:
        raise ValueError(
            f"the run needs {_plural(devices.count, 'GPU')}, but {shortage}; "
            "pass --cpu to train on the CPU"
        )
    unit = "CPU context" if devices.framework == "gluon" else "CPU rank"
    lack = "Too few GPUs" if found[best] else "No GPUs"
    devices.say(f"{lack} found: using {_plural(devices.count, unit)}.")
    return devices


def count_gpus(framework: str) -> int:
    if framework == "torch":
        import torch

        return torch.cuda.device_count()
    from mpsoftmax.gluon.compat import mx

    try:
        count = mx.context.num_gpus()
        if count:  # MXNet also counts cards that are too new for its kernels.
            (mx.nd.ones(1, mx.gpu()) + 1).wait_to_read()
    except mx.MXNetError:
        return 0
    return count


def _installed_frameworks() -> list[str]:
    modules = {"gluon": "mxnet", "torch": "torch"}
    names = [name for name, module in modules.items() if importlib.util.find_spec(module)]
    if not names:
        raise ImportError(
            "neither MXNet nor PyTorch is installed; "
            "install mpsoftmax with the `cpu`, `cu112` or `torch` extra"
        )
    return names


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
