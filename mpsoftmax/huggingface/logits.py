"""Logits that are not computed. They record what a model does to them on the way to its loss.

A step that is not listed here raises an error, so none can be missed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import functional

from mpsoftmax.huggingface.output_layer import CannotFuse, loss_in_layer
from mpsoftmax.torch import linear_cross_entropy


def _refuse(step: str) -> NoReturn:
    raise CannotFuse(f"it applies {step} to its logits")


@dataclass(frozen=True, eq=False, repr=False)
class PendingLogits:
    """Stands for `z = scale * layer(hidden) + offset`, or for `cap * tanh(z)` with a cap."""

    layer: Any
    hidden: Tensor
    scale: float = 1.0
    cap: float | None = None
    offset: Tensor | None = None  # (C,)
    gradient_samples: int | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.layer.out_features))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> PendingLogits:
        """The loss takes its logits in float32, on the layer's device."""
        return self

    float = contiguous = to

    def reshape(self, *shape: Any) -> PendingLogits:
        *rows, classes = shape[0] if isinstance(shape[0], tuple | list) else shape
        inferred = classes == -1 and math.prod(rows) == math.prod(self.shape[:-1])
        if not inferred and classes != self.shape[-1]:
            _refuse(f"a change of shape from {tuple(self.shape)} to {(*rows, classes)}")
        return replace(self, hidden=self.hidden.reshape(*rows, self.hidden.shape[-1]))

    view = reshape

    def __getitem__(self, index: Any) -> PendingLogits:
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(p.ndim if getattr(p, "dtype", None) is torch.bool else 1 for p in parts)
        spelled_out = any(part is ... for part in parts) or axes >= self.hidden.ndim
        if spelled_out and not (isinstance(parts[-1], slice) and parts[-1] == slice(None)):
            _refuse("a choice of classes")
        return replace(self, hidden=self.hidden[index])

    def __mul__(self, factor: Any) -> PendingLogits:
        if not isinstance(factor, int | float) or factor <= 0:
            _refuse("a factor that is not a positive number")
        if self.cap is None:
            offset = None if self.offset is None else self.offset * factor
            return replace(self, scale=self.scale * factor, offset=offset)
        return replace(self, cap=self.cap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> PendingLogits:
        return self * (1 / divisor)

    def __add__(self, other: Any) -> PendingLogits:
        classes = self.shape[-1]
        is_bias = isinstance(other, Tensor) and other.shape[-1:] == (other.numel(),) == (classes,)
        if not is_bias or self.cap is not None:
            _refuse("an addition other than a bias")
        other = other.reshape(classes)
        return replace(self, offset=other if self.offset is None else self.offset + other)

    def __sub__(self, other: Any) -> NoReturn:
        _refuse("a subtraction")

    __radd__, __rsub__ = __add__, __sub__

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse("an assignment")

    def tanh(self) -> PendingLogits:
        return replace(self, cap=1.0) if self.cap is None else _refuse("a second tanh")

    def operands(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """From those of the layer's product, the operands that leave only a `softcap` to apply."""
        # Dividing by a cap and multiplying by it again leave no scale.
        scale = self.scale * (self.cap or 1)
        if not math.isclose(scale, 1):
            hidden, bias = hidden * scale, None if bias is None else bias * scale
        if self.offset is not None:
            offset = self.offset.to(hidden.device) * (self.cap or 1)
            bias = offset if bias is None else bias + offset
        return hidden, weight, bias

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(f"Tensor.{name}")

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tanh:
            return args[0].tanh()
        if function is functional.cross_entropy:
            return cross_entropy(*args, **kwargs)
        _refuse(function.__name__)


@torch.compiler.disable
def cross_entropy(logits: PendingLogits, target: Tensor, **options: Any) -> Tensor:
    for deprecated in ("size_average", "reduce"):
        if options.pop(deprecated, None) is not None:
            _refuse(f"cross_entropy with {deprecated}")
    if logits.hidden.ndim != 2:
        _refuse(f"cross_entropy over axis 1 of {tuple(logits.shape)}")
    options.update(softcap=logits.cap, gradient_samples=logits.gradient_samples)

    def loss(*arguments: Any) -> Tensor:
        hidden, weight, bias = logits.operands(*arguments)
        labels = target.to(hidden.device)
        return linear_cross_entropy(hidden, weight, labels, linear_bias=bias, **options)

    return loss_in_layer(logits.layer, logits.hidden, loss).to(target.device)
