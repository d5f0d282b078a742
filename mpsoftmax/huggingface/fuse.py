"""Runs a model's own `forward` with an output layer that makes no logits."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from mpsoftmax.huggingface.logits import PendingLogits
from mpsoftmax.huggingface.output_layer import is_linear

Model = TypeVar("Model", bound=nn.Module)


def fuse_loss(model: Model, *, keep_eval_logits: bool = True) -> Model:
    """Make a causal language model compute its loss with `linear_cross_entropy`, and return it.

    `model` may be wrapped, as by PEFT. A call with labels then returns no logits, and a call
    without labels is unchanged. So is evaluation, which is a call in eval mode without gradients,
    unless `keep_eval_logits` is False.
    """
    inner = _language_model(model)
    # Pickling brings the class's own method back.
    has_own_forward = getattr(inner.forward, "__func__", None) is type(inner).forward
    if has_own_forward or "_unfused_forward" not in vars(inner):
        # Accelerate may have replaced `forward` already, to move the arguments between devices.
        vars(inner)["_unfused_forward"] = vars(inner).get("forward")
        vars(inner)["forward"] = MethodType(_fused_forward(type(inner).forward), inner)
    vars(inner)["_keep_eval_logits"] = keep_eval_logits
    return model


def _language_model(model: nn.Module) -> nn.Module:
    modules = model.modules() if isinstance(model, nn.Module) else []
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if (
        inner is None
        or inner.get_output_embeddings() is None
        or "labels" not in inspect.signature(type(inner).forward).parameters
    ):
        raise TypeError(
            "fuse_loss needs a transformers model that has an output layer and takes labels, such "
            f"as AutoModelForCausalLM gives, not a {type(inner or model).__name__}"
        )
    return inner


def _fused_forward(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)
    position = list(signature.parameters).index("labels") - 1

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        labels = args[position] if len(args) > position else kwargs.get("labels")
        evaluating = not (self.training or torch.is_grad_enabled())
        if labels is None or (evaluating and self._keep_eval_logits):
            return _call_unfused(self, args, kwargs)
        # PEFT, FSDP and `resize_token_embeddings` replace the layer, so it is never kept.
        layer = self.get_output_embeddings()
        if not is_linear(layer):
            kind = f"{type(layer).__module__}.{type(layer).__name__}"
            warnings.warn(
                f"the loss is not fused, since the output layer is a {kind} and not a Linear",
                stacklevel=2,
            )
            return _call_unfused(self, args, kwargs)
        with _replaced(self, layer, _PendingLayer(layer)):
            return _without_logits(_call_unfused(self, args, kwargs))

    # Trainer reads the signature. With `functools.wraps`, Accelerate would unwrap the function.
    vars(forward)["__signature__"], forward.__doc__ = signature, original.__doc__
    return forward


def _call_unfused(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if model._unfused_forward is None:
        return type(model).forward(model, *args, **kwargs)
    return model._unfused_forward(*args, **kwargs)


class _PendingLayer(nn.Module):
    """Takes the output layer's place for one call."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        vars(self)["_layer"] = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def forward(self, hidden: Tensor) -> PendingLogits:
        return PendingLogits(self._layer, hidden)


@contextmanager
def _replaced(model: nn.Module, layer: nn.Module, other: nn.Module) -> Iterator[None]:
    parent, name = next(
        (parent, name)
        for parent in model.modules()
        for name, child in parent.named_children()
        if child is layer
    )
    setattr(parent, name, other)
    try:
        yield
    finally:
        setattr(parent, name, layer)


def _without_logits(output: Any) -> Any:
    if isinstance(output, ModelOutput):
        kept = {key: part for key, part in output.items() if not isinstance(part, PendingLogits)}
        return type(output)(**kept)
    if isinstance(output, tuple):
        return tuple(None if isinstance(part, PendingLogits) else part for part in output)
    return output
