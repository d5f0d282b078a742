"""Runs a model's own `forward` with an output layer that makes no logits."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from mpsoftmax.core.draws import check_gradient_samples
from mpsoftmax.huggingface.deferred import defer
from mpsoftmax.huggingface.logits import PendingLogits
from mpsoftmax.huggingface.output_layer import CannotFuse, is_linear, mobilebert_product

Model = TypeVar("Model", bound=nn.Module)


def fuse_loss(
    model: Model, *, keep_eval_logits: bool = True, gradient_samples: int | None = None
) -> Model:
    """Make a language model compute its loss with `linear_cross_entropy`, and return it.

    `model` may be wrapped, as by PEFT. A call with labels then returns no logits, and a call
    without labels is unchanged. So is evaluation, which is a call in eval mode without gradients,
    unless `keep_eval_logits` is False. `Trainer` gets logits that are computed only if it reads
    them, which its label smoothing and its evaluation of the loss alone do not.

    `gradient_samples` is that of `linear_cross_entropy`. To change it between steps, call this
    again, or assign the attribute of that name on the transformers model itself.
    """
    inner = _language_model(model)
    vars(inner)["gradient_samples"] = check_gradient_samples(gradient_samples)
    # Pickling brings the class's own method back.
    has_own_forward = getattr(inner.forward, "__func__", None) is type(inner).forward
    if has_own_forward or "_unfused_forward" not in vars(inner):
        # Accelerate may have replaced `forward` already, to move the arguments between devices.
        vars(inner)["_unfused_forward"] = vars(inner).get("forward")
        vars(inner)["forward"] = MethodType(_fused_forward(type(inner).forward), inner)
    vars(inner).update(_keep_eval_logits=keep_eval_logits, _said_not_fused=set(), _can_defer=True)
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
        return _call(self, labels is not None, partial(_call_unfused, self, args, kwargs), kwargs)

    # Trainer reads the signature. With `functools.wraps`, Accelerate would unwrap the function.
    vars(forward)["__signature__"], forward.__doc__ = signature, original.__doc__
    return forward


def _call(model: Any, has_labels: bool, unfused: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
    evaluating = not (model.training or torch.is_grad_enabled())
    learning = model.training and torch.is_grad_enabled()
    if has_labels and not (evaluating and model._keep_eval_logits):
        # TRL's trainers tag the model, and read its logits for their metrics.
        if "trl" not in (model.model_tags or ()):
            return _call_fused(model, unfused, lambda _: None)
    elif not _may_be_trainers(model, has_labels or learning, kwargs):
        if learning:
            _say_not_fused(model, "the model is trained by a call without labels")
        return unfused()
    if model._can_defer:
        on_read = partial(_say_not_fused, model, "the trainer or its loss reads the logits")
        try:
            return _call_fused(model, unfused, partial(defer, on_read=on_read))
        except CannotFuse as error:
            model._can_defer = False
            _say_not_fused(model, error.reason)
    return unfused()


def _may_be_trainers(model: Any, for_a_loss: bool, kwargs: dict[str, Any]) -> bool:
    """`Trainer` shows itself by an argument, unless the model has declined that."""
    declined = not getattr(model, "accepts_loss_kwargs", True)
    return "num_items_in_batch" in kwargs or (declined and for_a_loss)


def _call_fused(
    model: Any, unfused: Callable[[], Any], finish: Callable[[PendingLogits], Tensor | None]
) -> Any:
    # PEFT, FSDP and `resize_token_embeddings` replace the layer, so it is never kept.
    layer = model.get_output_embeddings()
    if not is_linear(layer):
        kind = f"{type(layer).__module__}.{type(layer).__name__}"
        _say_not_fused(model, f"the output layer is a {kind} and not a Linear")
        return unfused()
    if model.config.model_type == "mobilebert":
        layer = model.cls.predictions
    samples = model.gradient_samples if model.training else None
    with _replaced(model, layer, pending := _PendingLayer(layer, samples)):
        output = unfused()
    if not pending.was_called:
        _say_not_fused(model, "the model does not call its output layer")
    return _with_logits(output, finish)


@torch.compiler.disable
def _say_not_fused(model: Any, reason: str) -> None:
    if reason not in model._said_not_fused:
        model._said_not_fused.add(reason)
        warnings.warn(
            f"fuse_loss: the logits are built and not fused, since {reason}", stacklevel=2
        )


def _call_unfused(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if model._unfused_forward is None:
        return type(model).forward(model, *args, **kwargs)
    return model._unfused_forward(*args, **kwargs)


class _PendingLayer(nn.Module):
    """Takes the output layer's place for one call."""

    def __init__(self, layer: nn.Module, gradient_samples: int | None) -> None:
        super().__init__()
        vars(self).update(_layer=layer, _samples=gradient_samples, was_called=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def forward(self, hidden: Tensor) -> PendingLogits:
        vars(self)["was_called"] = True
        if is_linear(self._layer):
            return PendingLogits(self._layer, hidden, gradient_samples=self._samples)
        return PendingLogits(
            *mobilebert_product(self._layer, hidden), gradient_samples=self._samples
        )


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


def _with_logits(output: Any, finish: Callable[[PendingLogits], Tensor | None]) -> Any:
    def finished(part: Any) -> Any:
        return finish(part) if isinstance(part, PendingLogits) else part

    if isinstance(output, ModelOutput):
        return type(output)(**{key: finished(part) for key, part in output.items()})
    return tuple(map(finished, output)) if isinstance(output, tuple) else output
