"""The core's array verbs for torch tensors. None of them waits for a GPU, except `host`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from mpsoftmax.core.ops import TINY_SQUARE
from mpsoftmax.core.partition import classes_per_block
from mpsoftmax.core.passes import FLOOR

# Float32 elements of one block's logits or rows, whichever is larger.
_BLOCK_ELEMENTS = {"cpu": 2**21, "gpu": 2**26}


@cache
def _has_wide_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether half-precision operands can give a float32 result. Bfloat16 needs Ampere for it.

    Many ROCm builds of PyTorch raise instead.
    """
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)


def shapes_are_free(tensor: Tensor) -> bool:
    """Whether a result's shape may follow these values. A GPU would be waited for."""
    return tensor.is_cpu


def _inside(size: int, rows: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
    """The rows in `range(size)`, with their values; or also the rest, spread over it with zeros."""
    wrapped = rows % size
    inside = wrapped == rows
    if shapes_are_free(rows):
        places = inside.nonzero()[:, 0]
        return tuple(a.index_select(0, places) for a in (rows, *values))
    return wrapped, *(torch.where(inside.view(-1, *[1] * (a.ndim - 1)), a, 0) for a in values)


class TensorOps:
    xp: Any = torch
    pools_memory = True

    where: Any = staticmethod(torch.where)
    cos = staticmethod(torch.cos)
    sin = staticmethod(torch.sin)
    tanh = staticmethod(torch.tanh)
    stop_gradient = staticmethod(torch.detach)
    arccos = staticmethod(torch.arccos)
    log = staticmethod(torch.log)
    softplus = staticmethod(torch.nn.functional.softplus)
    norm = staticmethod(torch.linalg.vector_norm)
    maximum = staticmethod(torch.maximum)
    clip: Any = staticmethod(torch.clamp)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def differentiate(
        self, function: Callable[..., Tensor], inputs: Sequence[Tensor | None]
    ) -> tuple[Tensor, list[Tensor | None]]:
        # This small graph is no part of the caller's, so activation checkpointing must not see it.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with torch.enable_grad(), unhooked, torch.autograd.set_multithreading_enabled(False):
            leaves = [None if a is None else a.detach().requires_grad_() for a in inputs]
            value = function(*leaves)
            value.sum().backward()
        return value.detach(), [None if leaf is None else leaf.grad for leaf in leaves]

    def free_bytes(self) -> int:
        if self.device.type != "cuda":
            return psutil.virtual_memory().available
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def block_size(self, batch: int, width: int) -> int:
        elements = _BLOCK_ELEMENTS["cpu" if self.device.type == "cpu" else "gpu"]
        return classes_per_block(elements, batch, width)

    def index(self, host: np.ndarray) -> Tensor:
        return torch.from_numpy(host).to(self.device, non_blocking=True)

    def index_range(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)

    def index_sort(self, index: Tensor) -> Tensor:
        return index.sort().values

    def to_index(self, a: Tensor) -> Tensor:
        return a.long()

    def floats(self, index: Tensor) -> Tensor:
        return index.float()

    def host(self, a: Tensor) -> np.ndarray:
        return a.to("cpu", copy=True).float().numpy()

    def upload(self, host: np.ndarray, out: Tensor) -> None:
        values = torch.from_numpy(np.require(host, np.float32, ["C", "W"]))
        # Narrowing is far quicker on a GPU.
        out.copy_(values if out.dtype == values.dtype else values.to(out.device))

    def fetch(self, a: Tensor) -> Tensor:
        return a.to(self.device)

    def empty(self, shape: tuple[int, ...], dtype: str = "float32") -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def full(self, shape: tuple[int, ...], value: float) -> Tensor:
        return torch.full(shape, value, dtype=torch.float32, device=self.device)

    def stack(self, arrays: Sequence[Tensor]) -> Tensor:
        return arrays[0][None] if len(arrays) == 1 else torch.stack(list(arrays))

    def concat(self, arrays: Sequence[Tensor]) -> Tensor:
        return arrays[0] if len(arrays) == 1 else torch.cat(list(arrays))

    index_concat = concat

    def columns(self, vectors: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(vectors), dim=1)

    def beside(self, arrays: Sequence[Tensor]) -> Tensor:
        return arrays[0] if len(arrays) == 1 else torch.cat(list(arrays), 1)

    def split_columns(self, a: Tensor) -> list[Tensor]:
        return list(a.unbind(-1))

    def transpose(self, a: Tensor) -> Tensor:
        return a.T.contiguous()

    def widen(self, a: Tensor) -> Tensor:
        return a.float()

    def copy(self, a: Tensor, out: Tensor) -> Tensor:
        return out.copy_(a)

    def exp(self, a: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.exp(a, out=out)

    def inverse_root(self, a: Tensor) -> Tensor:
        return torch.threshold(a, TINY_SQUARE, math.inf).rsqrt_()

    def column_max(self, a: Tensor) -> Tensor:
        return a.amax(0)

    def best_of(self, a: Tensor) -> tuple[Tensor, Tensor]:
        best, places = a.max(1, keepdim=True)
        return best[:, 0], torch.zeros_like(a).scatter_(1, places, 1)

    def winners(self, a: Tensor, groups: int, first: int) -> Tensor:
        members = a.view(-1, groups, a.shape[1]).max(0).indices.int()
        firsts = torch.arange(first, first + groups, dtype=torch.int32, device=self.device)
        return firsts[:, None].add(members, alpha=groups)

    def draw(self, log_weights: Tensor, choices: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        top = log_weights.amax(1).clamp_(min=FLOOR)
        weights = (log_weights - top[:, None]).exp_()
        sums = weights.cumsum(1)
        places = torch.searchsorted(sums, points * sums[:, -1:]).clamp_(max=sums.shape[1] - 1)
        return weights.sum(1).log_().add_(top).clamp_(min=FLOOR), choices.gather(1, places)

    def column_sum(self, a: Tensor) -> Tensor:
        return a.sum(0, dtype=torch.float32)

    def row_dot(self, a: Tensor, b: Tensor, scratch: Tensor | None = None) -> Tensor:
        return torch.mul(a, b, out=scratch).sum(1)

    def unit_rows(self, a: Tensor, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        norms = torch.linalg.vector_norm(a, dim=1)
        factors = torch.threshold_(norms, TINY_SQUARE**0.5, math.inf).reciprocal_()
        return self.scale_rows(a, factors, out), factors

    def scale_rows(self, a: Tensor, factors: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mul(a, factors[:, None], out=out)

    def add_scaled_rows(self, out: Tensor, a: Tensor, factors: Tensor) -> None:
        out.addcmul_(a, factors[:, None])

    def matmul(
        self, a: Tensor, b: Tensor, out: Tensor | None = None, *, flip: str = "",
        add: bool = False, alpha: float = 1.0,
    ) -> Tensor:  # fmt: skip
        a, b = a.T if "a" in flip else a, b.T if "b" in flip else b
        if out is None:
            out = self.empty((a.shape[0], b.shape[1]))
        if a.dtype == out.dtype:
            return torch.addmm(out, a, b, beta=int(add), alpha=alpha, out=out)
        # PyTorch also refuses it while it may add float16 products up in float16.
        refused = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
        if _has_wide_product(self.device, a.dtype) and not refused:
            return torch.addmm(out, a, b, out.dtype, beta=int(add), alpha=alpha, out=out)
        return torch.addmm(out, a.float(), b.float(), beta=int(add), alpha=alpha, out=out)

    def take(self, a: Tensor, rows: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.index_select(a, 0, rows, out=out)

    def put(self, out: Tensor, rows: Tensor, values: Tensor) -> None:
        out.index_copy_(0, rows, values)

    def add_rows(self, out: Tensor, rows: Tensor, values: Tensor) -> None:
        rows, values = _inside(len(out), rows, values)
        # Each device has one form that adds repeated rows in a fixed order.
        if self.device.type == "cuda":
            out.index_put_((rows,), values, accumulate=True)
        else:
            out.index_add_(0, rows, values)

    def add_picked_rows(
        self, out: Tensor, rows: Tensor, a: Tensor, picks: Tensor, factors: Tensor
    ) -> None:
        rows, picks, factors = _inside(len(out), rows, picks, factors)
        rows, order = rows.sort(stable=True)
        starts = torch.searchsorted(rows, self.index_range(len(out)))
        out += torch.nn.functional.embedding_bag(
            picks[order], a, starts, mode="sum", per_sample_weights=factors[order]
        )

    def hide(self, logits: Tensor, rows: Tensor) -> None:
        wrapped = (rows % len(logits))[None]
        hidden = logits.gather(0, wrapped).masked_fill_(wrapped == rows, -math.inf)
        logits.scatter_(0, wrapped, hidden)

    def hide_pairs(self, logits: Tensor, rows: np.ndarray, columns: np.ndarray) -> None:
        logits.index_put_((self.index(rows), self.index(columns)), self.full((), -math.inf))

    def count_at_most(self, a: Tensor, limits: Tensor) -> Tensor:
        return a.le_(limits).sum(0).long()[:, None]

    def top_k(self, scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
        top = scores.topk(k, dim=0)
        return top.values, top.indices

    def pick(self, a: Tensor, rows: Tensor) -> Tensor:
        return a.gather(0, rows)

    def offset(self, a: Tensor, amount: int) -> Tensor:
        return a + amount
