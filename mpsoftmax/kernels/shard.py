"""A shard in torch tensors, which can step an optimizer without storing its gradient."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from mpsoftmax.core.accumulation import (
    Pass,
    sampled_gradient,
    sampled_rows,
    split_passes,
    store_gradient,
    zero_gradient,
)
from mpsoftmax.core.gradient import Gradient
from mpsoftmax.core.options import Options
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.shard import Shard, in_turn
from mpsoftmax.kernels.rules import Update
from mpsoftmax.kernels.tensor_ops import TensorOps


class TensorShard(Shard):
    """The native engine."""

    def __init__(
        self, device: torch.device, classes: range, options: Options, share: float = 1.0
    ) -> None:
        super().__init__(TensorOps(device), classes, options, share)
        self.device = device

    def step(self, passes: Sequence[Pass], weight: Update | None, bias: Update | None) -> None:
        """Apply the summed gradient of `passes`. A frozen array has no update."""
        for rows, gradient, first_places in self._gradients(passes):
            updates = zip((weight, bias), (self.weight, self.bias), gradient, strict=True)
            for update, array, part in updates:
                if update is not None:
                    update.apply(array, part if first_places is None else part[first_places], rows)

    def norm(self, passes: Sequence[Pass], *, weight: bool, bias: bool) -> Tensor:
        """Of the summed gradient. It costs the gradient's product, which `step` does again."""
        norms = [
            torch.linalg.vector_norm(part)
            for _, gradient, _ in self._gradients(passes)
            for part, counted in zip(gradient, (weight, bias), strict=True)
            if counted
        ]
        return torch.linalg.vector_norm(torch.stack(norms))

    def _gradients(
        self, passes: Sequence[Pass]
    ) -> Iterator[tuple[slice | Tensor, Gradient, Tensor | None]]:
        """Rows, their gradient, and where a repeated row's is, a part at a time."""
        losses, lookups = split_passes(passes)
        if sampled_rows(self, passes) is not None:
            rows, first_places, gradient = sampled_gradient(self, passes)
            yield rows, gradient, first_places
        elif losses and all(backward.call.sample is None for backward in losses):
            for block, gradient in self.walk(losses):
                for lookup in lookups:
                    self.ops.add_rows(gradient.weight, lookup.rows - block.start, lookup.upstream)
                yield as_slice(block), gradient, None
        else:
            gradient = zero_gradient(self, len(self.classes))
            in_turn([store_gradient(self, passes, gradient, add=True)])
            yield slice(None), gradient, None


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
) -> TensorShard:
    if engine == "native":
        return TensorShard(device, classes, options, share)
    if obstacle := triton_obstacle(device):
        raise ValueError(f"engine='triton' cannot run here: {obstacle}")
    from mpsoftmax.kernels.engine import TritonShard

    return TritonShard(device, classes, options, share)
