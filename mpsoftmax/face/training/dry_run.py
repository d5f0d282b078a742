"""`train --dry-run`: what a run would take. It reads the data's labels, and writes nothing."""

import math
from dataclasses import replace
from typing import Any

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.footprint import Footprint
from mpsoftmax.face.training.inputs import Feed
from mpsoftmax.face.training.starting_point import read_start
from mpsoftmax.run.devices import choose_devices
from mpsoftmax.run.space import check_disk, device_memory, size_text


def plan(config: FaceConfig) -> dict[str, Any]:
    try:
        devices = choose_devices(config, config.cpu_will_do)
        capacity: float = device_memory(devices)
    except ValueError:  # The run is planned for another machine's GPUs, of unknown size.
        stand_ins = choose_devices(replace(config, cpu=True), cpu_will_do=True)
        devices, capacity = replace(stand_ins, on_gpu=True), math.inf
    config, model, dataset, _, _ = read_start(config, devices)
    batches = Feed(dataset, config, devices).loader.steps_per_epoch
    steps = config.total_steps(batches)
    footprint = Footprint(config, model, dataset.num_classes, steps)
    memory, disk = footprint.memory(devices, capacity), footprint.disk()
    problems = []
    try:
        check_disk(config.output, *disk)
    except ValueError as error:
        problems.append(str(error))
    if memory.least > capacity:
        problems.append(f"the head does not fit in a device's {size_text(capacity)}")
    return {
        "images": len(dataset),
        "classes": dataset.num_classes,
        "steps": steps,
        "epochs": steps * config.accumulate / batches,
        "framework": devices.framework,
        "devices": max(devices.total, devices.count),
        "device_type": "gpu" if devices.on_gpu else "cpu",
        "head_state_bytes": memory.state,
        "head_least_bytes": memory.least,
        "head_bytes": memory.taken,
        "checkpoint_bytes": footprint.checkpoint_bytes,
        "disk_bytes": sum(disk),
        "problems": problems,
    }


def describe(plan: dict[str, Any]) -> str:
    sizes = {key: size_text(size) for key, size in plan.items() if key.endswith("_bytes")}
    lines = (
        "Steps     {steps:,}: {epochs:.3g} epochs of {images:,} images of {classes:,} people",
        "Devices   {framework} on {devices} × {kind}",
        "Memory    {head_bytes} on each for the head, besides the trunk; {head_least_bytes} if "
        "that is all there is",
        "Disk      {disk_bytes} at the most, with {checkpoint_bytes} for each checkpoint",
    )
    text = "\n".join(lines).format(**plan | sizes, kind=plan["device_type"].upper())
    return "\n".join([text, *(f"Problem   {problem}" for problem in plan["problems"])])
