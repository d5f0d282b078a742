"""Which engine computes on a shard that is held in torch tensors."""

from __future__ import annotations

import importlib.util
import os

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
    return None


def engine_name(requested: str, device: torch.device) -> str:
    if requested != "auto":
        return requested
    return "triton" if device.type == "cuda" and triton_obstacle(device) is None else "native"


def make_shard(
    engine: str, device: torch.device, classes: range, options: Options, share: float = 1.0
) -> Shard:
    ops = TensorOps(device)
    budget = MemoryBudget(ops, options, len(classes), share)
    if engine == "native":
        return Shard(ops, classes, NativeEngine(ops, budget), budget)
    if obstacle := triton_obstacle(device):
        raise ValueError(f"engine='triton' cannot run here: {obstacle}")
    from mpsoftmax.engines.triton.engine import TritonEngine

    return Shard(ops, classes, TritonEngine(ops, budget), budget)
