"""A shard that the Triton engine holds in torch tensors, behind a trunk on any MXNet contexts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from mpsoftmax.core.options import Options
from mpsoftmax.core.shard import Shard
from mpsoftmax.engines.choice import interpreted, make_shard
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.engines.tensor_ops import TensorOps
from mpsoftmax.engines.tensor_updates import SGD, TensorUpdate
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import GradientState, ShardHolder
from mpsoftmax.torch.compat import watch_writes


def _host(ctx: mx.Context) -> mx.Context:
    return ctx if ctx.device_type == "cpu" else mx.cpu()


@lru_cache(maxsize=64)
def _scalar(device: torch.device, value: float) -> torch.Tensor:
    """Kept, since the GPU idles while a step's scalars are made."""
    return torch.full((), value, dtype=torch.float32, device=device)


class TritonHolder(ShardHolder):
    holds_ndarrays = False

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
    def make_shard(device: torch.device, classes: range, options: Options, share: float) -> Shard:
        shard = make_shard("triton", device, classes, options, share)
        operand_copy_of(shard).watch_writes = watch_writes
        return shard

    def join(self, parts: Sequence[Any]) -> torch.Tensor:
        """It waits neither for the GPU nor for MXNet's other operators."""
        views = [
            torch.from_dlpack(part.as_in_context(_host(part.context)).to_dlpack_for_read())
            for part in parts
        ]
        assert isinstance(self.shard.ops, TensorOps)
        shape, device = (sum(map(len, views)), *views[0].shape[1:]), self.shard.ops.device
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

    def before_write(self) -> None:
        if self.queue:
            self.state = GradientState.OUTDATED

    def squared_norm(self, roles: list[str]) -> Any:
        return self._squared(partial(self.queue.norm, self.bound_shard(), roles))

    def squared_factors(self) -> Any:
        return self._squared(partial(self.queue.norm_of_factors, self.shard.ops))

    def _squared(self, norm: Callable[[], torch.Tensor]) -> Any:
        square = mx.nd.zeros((1,), self.ctx)
        if self.queue:
            self.write([(norm().square()[None], square)])
        return square

    def can_step_sgd(self) -> bool:
        return True

    def step_sgd(self, optimizer: Any, slots: dict[str, tuple[int, Any]]) -> None:
        """`slots` gives each updated array's index in the optimizer, and its momentum or None."""
        shard, updates = self.bound_shard(), {}
        scalar = partial(_scalar, shard.weight.device)
        scale, enabled = scalar(optimizer.rescale_grad), scalar(1)
        for role, (index, momentum) in slots.items():
            optimizer._update_count(index)
            lr, decay = optimizer._get_lr(index), optimizer._get_wd(index)
            rule = SGD(
                optimizer.momentum, decay, lr_in_velocity=True, clip=optimizer.clip_gradient or 0
            )
            state = [] if momentum is None else [momentum]
            updates[role] = TensorUpdate(rule, state, scalar(lr), scale, enabled)
        if self.queue:
            self.queue.step(shard, updates.get("weight"), updates.get("bias"))
