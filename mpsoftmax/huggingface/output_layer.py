"""Computes a loss inside a call of the output layer, in place of the layer's product.

FSDP and Accelerate make a layer's weight whole, and bring it to its device, only during that call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class CannotFuse(ValueError):
    def __init__(self, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"this model's loss cannot be fused, since {reason}: train it without fuse_loss"
        )


def is_linear(layer: Any) -> bool:
    """Also under PEFT's `modules_to_save`, which calls one of several copies of the layer."""
    inner = layer.original_module if hasattr(layer, "modules_to_save") else layer
    return type(inner).forward is nn.Linear.forward


class Matrix(NamedTuple):
    """An output layer that is no module."""

    weight: Tensor
    bias: Tensor | None

    @property
    def out_features(self) -> int:
        return len(self.weight)

    def __call__(self, hidden: Tensor) -> Tensor:
        return functional.linear(hidden, self.weight, self.bias)


def mobilebert_product(head: Any, hidden: Tensor) -> tuple[Matrix, Tensor]:
    """MobileBERT never calls its output layer: it joins the weight to a second one."""
    weight = torch.cat([head.decoder.weight, head.dense.weight.T], 1)
    return Matrix(weight, head.decoder.bias), head.transform(hidden)


class _LossForProduct(TorchFunctionMode):
    def __init__(self, loss_of: Callable[..., Tensor], classes: int) -> None:
        super().__init__()
        self._loss_of, self._classes = loss_of, classes
        self.loss: Tensor | None = None
        # Any change to the loss in place would replace this.
        self.loss_node: object = None

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.to and args[0] is self.loss:
            # A wrapper that casts the logits to 16 bits must not round the loss.
            return self.loss
        if function is not functional.linear or self.loss is not None:
            return function(*args, **kwargs or {})
        if len(args[1]) != self._classes:
            raise CannotFuse(f"its output layer holds {len(args[1])} of {self._classes} classes")
        self.loss = self._loss_of(*args, **kwargs or {})
        self.loss_node = self.loss.grad_fn
        return self.loss


def loss_in_layer(layer: Any, hidden: Tensor, loss_of: Callable[..., Tensor]) -> Tensor:
    """`loss_of(hidden, weight, bias)`, with the arguments that `layer` gives to its product."""
    with _LossForProduct(loss_of, layer.out_features) as mode:
        result = layer(hidden)
    if result is not mode.loss or result.grad_fn is not mode.loss_node:
        raise CannotFuse("a hook or a wrapper changes what its output layer returns")
    return result
