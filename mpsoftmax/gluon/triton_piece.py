"""A piece that the Triton engine holds in torch tensors, behind a trunk on any MXNet contexts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from mpsoftmax.core.options import Options
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.parameter import EngineParameter
from mpsoftmax.gluon.piece import Piece
from mpsoftmax.kernels.rules import SGD, Update
from mpsoftmax.kernels.shard import TensorShard, interpreted, make_shard

if TYPE_CHECKING:
    from mpsoftmax.gluon.store import ShardStore


def engine_device(shard: int) -> torch.device:
    if interpreted():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("engine='triton' needs an NVIDIA GPU, and PyTorch finds none")
    return torch.device("cuda", shard % torch.cuda.device_count())


def to_engine(parts: Sequence[Any], device: torch.device) -> torch.Tensor:
    """The arrays joined, without waiting for the GPU or for MXNet's other operators."""
    views = [
        torch.from_dlpack(part.as_in_context(_host(part.context)).to_dlpack_for_read())
        for part in parts
    ]
    shape = (sum(map(len, views)), *views[0].shape[1:])
    staged = torch.empty(shape, dtype=views[0].dtype, pin_memory=device.type == "cuda")
    np.concatenate([view.numpy() for view in views], out=staged.numpy())
    return staged.to(device, non_blocking=True)


def _host(ctx: mx.Context) -> mx.Context:
    return ctx if ctx.device_type == "cpu" else mx.cpu()


def from_engine(tensor: torch.Tensor, ctx: mx.Context) -> Any:
    dtype = str(tensor.dtype).removeprefix("torch.")
    array = mx.nd.empty(tuple(tensor.shape), _host(ctx), dtype)
    torch.from_dlpack(array.to_dlpack_for_write()).copy_(tensor)
    return array.as_in_context(ctx)


class TritonPiece(Piece):
    parameter_type = EngineParameter
    shard: TensorShard

    def __init__(
        self, store: ShardStore, ctx: mx.Context, name: str, device: torch.device, classes: range,
        options: Options, share: float,
    ) -> None:  # fmt: skip
        super().__init__(store, ctx, make_shard("triton", device, classes, options, share), name)
        self.stores_gradient = False
        self.shard.copies_to_come = 1

    def squared_norm(self, roles: list[str]) -> Any:
        self.bound_shard()
        if not self.backwards:
            return mx.nd.zeros((1,), self.ctx)
        norm = self.shard.norm(self.backwards, weight="weight" in roles, bias="bias" in roles)
        return from_engine(norm.square()[None], self.ctx)

    def scale_gradient(self, factor: Any) -> None:
        on_device = to_engine([factor], self.shard.device)
        for backward in self.backwards:
            backward.upstream = backward.upstream * on_device

    def step_sgd(self, optimizer: Any, slots: dict[str, tuple[int, Any]]) -> None:
        """`slots` gives each updated array's index in the optimizer, and its momentum or None."""
        self.bound_shard()
        scale, go = (self.shard.ops.full((), value) for value in (optimizer.rescale_grad, 1))
        updates = {}
        for role, (index, momentum) in slots.items():
            optimizer._update_count(index)
            lr, decay = optimizer._get_lr(index), optimizer._get_wd(index)
            rule = SGD(
                optimizer.momentum, decay, lr_in_velocity=True, clip=optimizer.clip_gradient or 0
            )
            state = [] if momentum is None else [momentum]
            updates[role] = Update(rule, state, self.shard.ops.full((), lr), scale, go)
        if self.backwards:
            self.shard.step(self.backwards, updates.get("weight"), updates.get("bias"))
