"""`mpsoftmax check`."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import re
from functools import partial
from importlib import import_module

from mpsoftmax import __version__
from mpsoftmax.check.dense import DRAWS_NAME
from mpsoftmax.run.command import run_on
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices, choose_devices

TOLERANCE = 1e-4
# Float16 rounds a logit of 40 by up to 0.016, which is the relative error of its probability.
FLOAT16_TOLERANCE = 2e-2
INT8_TOLERANCE = 2e-3
# For the gradients of a few steps with draws.
DRAWS_TOLERANCE = 5e-2
_REPORTED = re.compile(r"numpy|torch|triton|mxnet.*|nvidia-(cuda-runtime|cublas|cudnn|nccl).*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, help="devices to use (default: all)")
    parser.add_argument("--cpu", action="store_true", help="use that many CPU contexts or ranks")
    parser.add_argument("--framework", choices=["auto", "gluon", "torch"], default="auto")
    parser.add_argument("--engine", choices=["auto", "native", "cuda", "triton"], default="auto")


def _describe(devices: Devices) -> str:
    """It counts over all machines. PyTorch's ranks may still have to be started."""
    count, kind = max(devices.total, devices.count), "GPU" if devices.on_gpu else "CPU"
    unit = "rank" if devices.framework == "torch" else "context"
    return f"{devices.framework} on {count} {kind} {unit}{'' if count == 1 else 's'}"


def _tolerances(name: str) -> tuple[float, float, float]:
    """For a line of the report."""
    narrow = {"float16": FLOAT16_TOLERANCE, "int8": INT8_TOLERANCE}
    exact = next((limit for dtype, limit in narrow.items() if dtype in name), TOLERANCE)
    gradient = DRAWS_TOLERANCE if name.startswith(DRAWS_NAME) else exact
    return exact, gradient, gradient


def run(args: argparse.Namespace) -> int:
    """The status is 1 if any relative error passes the tolerance."""
    print(f"mpsoftmax {__version__}, Python {platform.python_version()}, {platform.platform()}")
    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    print(", ".join(f"{n} {v}" for n, v in sorted(installed.items()) if _REPORTED.fullmatch(n)))
    # From Ampere on, MXNet rounds its products' operands to TF32, and errors of 1e-3 are healthy.
    # A tolerance that wide would hide real faults. cuBLAS reads this once, so it is set first.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    # Devices are chosen as for a training run, which must have a length.
    config = RunConfig(framework=args.framework, gpus=args.gpus, cpu=args.cpu, steps=1)
    devices = choose_devices(config, cpu_will_do=True)
    print(_describe(devices))
    if devices.on_gpu and devices.framework == "gluon":
        print("TF32 is off for this check. Training uses it on Ampere, with errors near 1e-3.")

    job = partial(import_module(f"mpsoftmax.check.{devices.framework}").check, args.engine)
    report = run_on(devices, job)
    print(f"{'Relative error against float64':42}{'loss':>9}{'x grad':>9}{'w grad':>9}")
    passed = {
        name: all(error < limit for error, limit in zip(errors, _tolerances(name)))
        for name, errors in report.items()
    }
    for name, errors in report.items():
        figures = "".join(f"{error:9.1e}" for error in errors)
        print(f"{name:42}{figures}  {'ok' if passed[name] else 'FAILED'}")
    return 0 if all(passed.values()) else 1
