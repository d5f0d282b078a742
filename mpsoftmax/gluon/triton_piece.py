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


def _host(ctx: mx.Context) -> mx.Context:
    return ctx if ctx.device_type == "cpu" else mx.cpu()


class TritonPiece(Piece):
    parameter_type = EngineParameter
    shard: TensorShard

    @staticmethod
    def device_for(shard: int, ctx: mx.Context) -> torch.device:
        if interpreted():
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise ValueError("engine='triton' needs an NVIDIA GPU, and PyTorch finds none")
        return torch.device("cuda", shard % torch.cuda.device_count())

    @staticmethod
    def memory_pool(device: torch.device, options: Options) -> torch.device:
        return device

    @staticmethod
    def make_shard(
        device: torch.device, classes: range, options: Options, share: float
    ) -> TensorShard:
        return make_shard("triton", device, classes, options, share)

    def __init__(self, store: ShardStore, ctx: mx.Context, shard: TensorShard, name: str) -> None:
        super().__init__(store, ctx, shard, name)
        self.stores_gradient = False
        self.shard.copies_to_come = 1

    def join(self, parts: Sequence[Any]) -> torch.Tensor:
        """It waits neither for the GPU nor for MXNet's other operators."""
        views = [
            torch.from_dlpack(part.as_in_context(_host(part.context)).to_dlpack_for_read())
            for part in parts
        ]
        shape, device = (sum(map(len, views)), *views[0].shape[1:]), self.shard.device
        staged = torch.empty(shape, dtype=views[0].dtype, pin_memory=device.type == "cuda")
        np.concatenate([view.numpy() for view in views], out=staged.numpy())
        return staged.to(device, non_blocking=True)

    def write(self, pairs: Sequence[tuple[torch.Tensor, Any]]) -> None:
        """The GPU idles from the end of the first copy, so every wait for MXNet comes before it."""
        hosts = [out.as_in_context(_host(out.context)) for _, out in pairs]
        views = [torch.from_dlpack(host.to_dlpack_for_write()) for host in hosts]
        for (tensor, out), host, view in zip(pairs, hosts, views, strict=True):
            view.copy_(tensor)
            if host is not out:
                host.copyto(out)

    def squared_norm(self, roles: list[str]) -> Any:
        self.bound_shard()
        square = mx.nd.zeros((1,), self.ctx)
        if self.backwards:
            norm = self.shard.norm(self.backwards, weight="weight" in roles, bias="bias" in roles)
            self.write([(norm.square()[None], square)])
        return square

    def scale_gradient(self, factor: Any) -> None:
        on_device = self.join([factor])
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
