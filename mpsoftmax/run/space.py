"""Memory and disk: how much a run has, and how much it uses."""

import os
import shutil
from pathlib import Path

import psutil

from mpsoftmax.run import folder
from mpsoftmax.run.devices import Devices


def size_text(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def memory_used(devices: Devices) -> int:
    """PyTorch's peak on this process's GPU, all in use on MXNet's, or else the process's own."""
    if not devices.on_gpu:
        return psutil.Process().memory_info().rss
    if devices.framework == "torch":
        import torch

        return torch.cuda.max_memory_allocated(devices.local_rank)
    free, total = _mxnet_memory(devices)
    return total - free


def device_memory(devices: Devices) -> int:
    """What one device can hold. CPU devices share what is free."""
    if not devices.on_gpu:
        return psutil.virtual_memory().available // devices.count
    if devices.framework == "torch":
        import torch

        return torch.cuda.get_device_properties(devices.local_rank).total_memory
    return _mxnet_memory(devices)[1]


def _mxnet_memory(devices: Devices) -> tuple[int, int]:
    from mpsoftmax.gluon.compat import mx

    return mx.context.gpu_memory_info(devices.local_rank * devices.count % mx.context.num_gpus())


def check_disk(output: str | None, checkpoints: int, models: int) -> None:
    """Raises if the run cannot hold that many bytes. What it will replace counts as free."""
    run = Path(output or "runs").expanduser().absolute()
    lacking: dict[int, int] = {}
    places = {}
    for name, size in {folder.CHECKPOINTS: checkpoints, folder.LAST: models}.items():
        place = next(path for path in (run / name, *(run / name).parents) if path.exists())
        disk = place.stat().st_dev  # `checkpoints` may link to another.
        places[disk], lacking[disk] = place, lacking.get(disk, 0) + size
    for file in folder.saved_files(run) if output else ():
        status = os.stat(file)
        lacking[status.st_dev] = lacking.get(status.st_dev, 0) - status.st_size
    for disk, place in places.items():
        if lacking[disk] > (free := shutil.disk_usage(place).free):
            raise ValueError(
                f"the run's checkpoints and models need {size_text(lacking[disk])} in {place}, "
                f"which has {size_text(free)} free: choose another --output, or a lower "
                "--keep-checkpoints"
            )
