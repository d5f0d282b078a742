"""Which engine computes on a shard that is held in torch tensors."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sysconfig
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

from mpsoftmax.core.budget import MemoryBudget
from mpsoftmax.core.options import Options
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.native import NativeEngine
from mpsoftmax.engines.tensor_ops import TensorOps


def interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU, as it does in tests."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def triton_obstacle(device: torch.device) -> str | None:
    """Why the Triton engine cannot run on `device`, or None if it can."""
    if importlib.util.find_spec("triton") is None:
        return "the triton package is not installed"
    if interpreted():
        return None
    if device.type != "cuda" or torch.version.cuda is None:
        return f"it needs an NVIDIA GPU, and the head is on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
    return _build_obstacle()


@cache
def _build_obstacle() -> str | None:
    """Triton builds a small C extension to launch each kernel."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "it needs a C compiler, and found neither gcc nor clang, nor one named by CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        return "it needs Python's C headers (on Debian or Ubuntu: apt install python3-dev)"
    return None


@cache
def _say_once(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def engine_name(requested: str, device: torch.device) -> str:
    if requested == "cuda":
        raise ValueError("engine='cuda' is for MXNet Gluon: in PyTorch use 'auto' or 'triton'")
    if requested != "auto":
        return requested
    if device.type != "cuda":
        return "native"
    if (obstacle := triton_obstacle(device)) is not None and obstacle == _build_obstacle():
        _say_once(f"the head uses its slower native engine, since Triton cannot run: {obstacle}")
    return "triton" if obstacle is None else "native"


def make_shard(
    engine: str, device: torch.device, classes: range, options: Options, share: float = 1.0
) -> Shard:
    ops = TensorOps(device)
    budget = MemoryBudget(ops, options, len(classes), share)
    return Shard(ops, classes, make_engine(engine, ops, budget), budget)


def make_engine(name: str, ops: TensorOps, budget: Any = None) -> Any:
    """Without a budget it keeps nothing between calls, and serves only for its exponentials."""
    if name == "native":
        return NativeEngine(ops, budget)
    if obstacle := triton_obstacle(ops.device):
        raise ValueError(f"engine='triton' cannot run here: {obstacle}")
    from mpsoftmax.engines.triton.engine import TritonEngine

    return TritonEngine(ops, budget)
