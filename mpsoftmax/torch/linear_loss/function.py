"""The public functions and the checks of their arguments."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from mpsoftmax.core.checks import one_of, real_number, whole_number
from mpsoftmax.core.draws import check_gradient_samples
from mpsoftmax.torch.linear_loss.autograd import reduced_loss, wanted_gradients
from mpsoftmax.torch.linear_loss.class_parallel import local_inputs
from mpsoftmax.torch.linear_loss.drawn_loss import drawn_losses
from mpsoftmax.torch.linear_loss.labels import divisor
from mpsoftmax.torch.linear_loss.log_probs import log_probs_of_rows
from mpsoftmax.torch.linear_loss.records import Inputs, Settings

_NAMES = ("input", "linear_weight", "linear_bias", "target", "weight")
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    options: object = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    gradient_samples: int | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` without all the logits.

    `input` is (..., D), `linear_weight` (C, D), and `target` (...) class indices. `weight` has a
    weight for each class. With `softcap`, each logit z becomes `softcap * tanh(z / softcap)`.
    `z_loss` times the squared log-sum-exp is added to each row's loss. The result is float32.
    `options` tunes PyTorch's own chunks, and has no effect here.

    With `gradient_samples`, the loss stays exact, and its gradient is an unbiased estimate from so
    many classes for each row, drawn by their probability. That saves two of the three products.

    If `linear_weight` is a DTensor sharded by rows, every rank passes the same batch and computes
    its own classes. The ranks all-gather two numbers a row, and all-reduce the input's gradient.

    >>> x, matrix = torch.zeros(3, 8), torch.randn(100, 8)
    >>> linear_cross_entropy(x, matrix, torch.tensor([5, -100, 7]), reduction="none")
    tensor([4.6052, 0.0000, 4.6052])
    """
    inputs = Inputs(input, linear_weight, linear_bias, target, weight)
    _check_types(inputs)
    _check_shapes(inputs, linear_weight.shape[1:-1])
    one_of("reduction", reduction, ("mean", "sum", "none"))
    # By name, since PyTorch has the class only from 2.13 on.
    if options is not None and type(options).__name__ != "LinearCrossEntropyOptions":
        raise TypeError(f"options must be None or a LinearCrossEntropyOptions, not {options!r}")
    inputs, settings = _local_problem(
        inputs, ignore_index, softcap, label_smoothing, z_loss, gradient_samples
    )
    compute = _loss_of_one_layer if linear_weight.ndim == 2 else _loss_of_several_layers
    loss = compute(_as_rows(inputs, (-1,)), reduction, settings)
    return _placed_like(input, loss.view(target.shape) if reduction == "none" else loss)


class LogProbs(NamedTuple):
    """What `linear_log_probs` returns. The first three are float32 and differentiable."""

    log_probs: Tensor  # of `target`'s shape, and 0 where that is `ignore_index`
    entropy: Tensor  # (...)
    logsumexp: Tensor  # (...)
    argmax: Tensor  # (...) the first class with the largest logit


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int | None = -100,
) -> LogProbs:
    """What the softmax of `linear(input, linear_weight, linear_bias)` says, without all the logits.

    `input` is (..., D), `linear_weight` (C, D), and `target` (...) or (..., K) class indices. The
    logits are capped as in `linear_cross_entropy`, and then divided by `temperature`. A row whose
    targets are ignored still has its entropy, log-sum-exp and best class.

    If `linear_weight` is a DTensor sharded by rows, every rank passes the same batch. The ranks
    all-gather K + 4 numbers a row, and all-reduce the input's gradient.

    >>> x, matrix = torch.zeros(2, 8), torch.randn(100, 8)
    >>> found = linear_log_probs(x, matrix, torch.tensor([5, -100]))
    >>> found.log_probs, found.entropy
    (tensor([-4.6052,  0.0000]), tensor([4.6052, 4.6052]))
    """
    inputs = Inputs(input, linear_weight, linear_bias, target, None)
    _check_types(inputs)
    several = target.ndim == input.ndim
    _check_shapes(inputs, target.shape[-1:] if several else (), layers=False)
    inputs, settings = _local_problem(inputs, ignore_index, softcap, temperature=temperature)
    shape = (input.numel() // input.shape[-1], target.shape[-1] if several else 1)
    log_probs, *rest = log_probs_of_rows(_as_rows(inputs, shape), settings)
    results = [log_probs.view(target.shape), *(each.view(input.shape[:-1]) for each in rest)]
    return LogProbs(*(_placed_like(input, each) for each in results))


def _local_problem(
    inputs: Inputs,
    ignore_index: int | None,
    softcap: float | None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    gradient_samples: int | None = None,
    temperature: float = 1.0,
) -> tuple[Inputs, Settings]:
    """This rank's plain tensors, and the checked numbers."""
    num_classes, group_name = inputs.weight.shape[0], None
    if isinstance(inputs.weight, DTensor):
        inputs, group_name = local_inputs(inputs)
    return inputs, Settings(
        _product_dtype(inputs),
        -100 if ignore_index is None else whole_number("ignore_index", ignore_index),
        real_number("label_smoothing", label_smoothing, 0, 1),
        None if softcap is None else real_number("softcap", softcap, 0, above=True),
        real_number("z_loss", z_loss, 0),
        check_gradient_samples(gradient_samples),
        real_number("temperature", temperature, 0, above=True),
        num_classes,
        group_name,
    )


def _as_rows(inputs: Inputs, label_shape: tuple[int, ...]) -> Inputs:
    # PyTorch 2.8 cannot compile `_replace`, or a slice of a named tuple.
    x, weight, bias, labels, class_weights, _ = inputs
    x, labels = x.reshape(-1, x.shape[-1]), labels.reshape(label_shape).long()
    return Inputs(x, weight, bias, labels, class_weights)


def _placed_like(input: Tensor, result: Tensor) -> Tensor:
    if isinstance(input, DTensor):
        return DTensor.from_local(result, input.device_mesh, [Replicate()])
    return result


def _loss_of_one_layer(inputs: Inputs, reduction: str, settings: Settings) -> Tensor:
    if settings.gradient_samples is not None:
        # Also without gradients, so that activation checkpointing's two passes draw alike. Unlike
        # `torch.rand`, this gives the same numbers when it is compiled.
        starts = torch.empty_like(inputs.labels, dtype=torch.float32).uniform_()
        if any(wanted_gradients(inputs)):
            losses = drawn_losses(inputs, starts, settings)
            return _reduced(losses, inputs, reduction, settings)
    return reduced_loss(inputs, reduction, settings)


def _loss_of_several_layers(inputs: Inputs, reduction: str, settings: Settings) -> Tensor:
    """PyTorch's K-dimensional loss: a (C, ..., D) weight has a layer for each of a row's labels."""
    x, weight, bias, labels, class_weights, _ = inputs
    layers = weight.flatten(1, -2).unbind(1)
    biases = [None] * len(layers) if bias is None else bias.flatten(1).unbind(1)
    parts = [
        _loss_of_one_layer(Inputs(x, *layer, class_weights), "none", settings)
        for layer in zip(layers, biases, labels.view(-1, len(layers)).unbind(1))
    ]
    return _reduced(torch.stack(parts, 1), inputs, reduction, settings)


def _reduced(losses: Tensor, inputs: Inputs, reduction: str, settings: Settings) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / divisor(inputs, reduction, settings.ignore_index)


def _check_types(inputs: Inputs) -> None:
    x, weight, _, labels, class_weights, _ = inputs
    for name, array in zip(_NAMES, inputs):
        if array is None and name in ("linear_bias", "weight"):
            continue
        if not isinstance(array, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(array).__name__}")
        if array.device != x.device:
            raise ValueError(f"{name} is on {array.device}, but input is on {x.device}")
        if isinstance(array, DTensor) and not isinstance(weight, DTensor):
            raise TypeError(f"{name} is a DTensor, so linear_weight must be one too")
        if name != "target" and array.dtype not in _FLOAT_TYPES:
            raise TypeError(f"{name} must be float32, bfloat16 or float16, not {array.dtype}")
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"target must hold class indices, as integers, not {labels.dtype}")
    if class_weights is not None and class_weights.requires_grad and torch.is_grad_enabled():
        raise ValueError("the loss has no gradient for the classes' weight: detach it")


def _check_shapes(inputs: Inputs, labels_of_a_row: tuple[int, ...], layers: bool = True) -> None:
    """With `layers`, the weight may hold several."""
    x, weight = inputs.x, inputs.weight
    if weight.ndim < 2 or (weight.ndim > 2 and not layers) or weight.numel() == 0:
        raise ValueError(f"linear_weight must be (classes, width), not {tuple(weight.shape)}")
    shapes = (
        (*x.shape[:-1], weight.shape[-1]),
        weight.shape,
        weight.shape[:-1],
        (*x.shape[:-1], *labels_of_a_row),
        weight.shape[:1],
    )
    for name, array, shape in zip(_NAMES, inputs, shapes):
        if array is not None and array.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)}, not {tuple(array.shape)}, for an input "
                f"of {tuple(x.shape)} and a linear_weight of {tuple(weight.shape)}"
            )


def _product_dtype(inputs: Inputs) -> torch.dtype:
    x, weight = inputs.x, inputs.weight
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    if x.dtype != weight.dtype:
        raise TypeError(
            f"input is {x.dtype} and linear_weight is {weight.dtype}: cast one, or use autocast"
        )
    return x.dtype
