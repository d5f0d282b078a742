"""Logits that are computed only if something reads them.

`Trainer` does not tell a model what it wants the logits for. It may drop them, smooth its labels
over them, or hand them to a user's function. The steps of the first two, and of a plain
cross-entropy, are followed without them. Any other step gets the real tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import functional

from mpsoftmax.huggingface.logits import PendingLogits, cross_entropy
from mpsoftmax.huggingface.output_layer import CannotFuse, Matrix, loss_in_layer
from mpsoftmax.torch.compat import without_subclasses

# What wrappers such as DDP, FSDP and Accelerate ask of an output, none of which needs its elements.
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "requires_grad", "grad_fn", "_base")
_WITHOUT_ELEMENTS = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
    getattr(Tensor, name) for name in ("size", "dim", "numel", "register_hook", "_is_view")
}
_RESHAPES = (Tensor.__getitem__, Tensor.view, Tensor.reshape, Tensor.contiguous, Tensor.float)


class _Formula(NamedTuple):
    """The capped product, or with a sign, its log-softmax times that sign."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    cap: float | None
    dtype: torch.dtype
    gradient_samples: int | None
    sign: int = 0

    @property
    def logits(self) -> PendingLogits:
        layer, scale = Matrix(self.weight, self.bias), 1 / (self.cap or 1)
        return PendingLogits(layer, self.hidden, scale, self.cap, None, self.gradient_samples)

    def compute(self) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.weight.dtype)
        logits = functional.linear(self.hidden, self.weight, bias)
        logits = logits if self.cap is None else (logits / self.cap).tanh() * self.cap
        logits = logits.to(self.dtype)
        return logits.log_softmax(-1) * self.sign if self.sign else logits

    def losses(self, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
        """Each token's cross-entropy, in the labels' shape."""
        rows = self.logits.reshape(-1, len(self.weight))
        options = {"reduction": "none", "label_smoothing": label_smoothing}
        return cross_entropy(rows, labels.flatten(), **options).view(labels.shape)

    def mean_loss(self, known: tuple[Tensor, Tensor] | None) -> Tensor:
        """(..., 1) over all classes. Without a cap it follows from any (labels, losses)."""
        if known is None or self.cap is not None:
            labels = self.hidden.new_zeros((*self.hidden.shape[:-1], 1), dtype=torch.int64)
            return self.losses(labels, label_smoothing=1.0)
        labels, losses = known
        rows = self.weight[labels[..., 0]].float() - self.weight.mean(0, dtype=torch.float32)
        losses = losses + (self.hidden * rows).sum(-1, keepdim=True)
        return losses if self.bias is None else losses + self.bias[labels] - self.bias.mean()


@torch.compiler.disable
def defer(logits: PendingLogits, on_read: Callable[[], None]) -> Tensor:
    """The result has a copy of the weight, which FSDP may free and an optimizer may change."""
    device = logits.device.type
    copies: list[Any] = []
    autocast = torch.is_autocast_enabled(device)

    def copy_operands(*arguments: Any) -> Tensor:
        hidden, weight, bias = logits.operands(*arguments)
        dtype = torch.get_autocast_dtype(device) if autocast else weight.dtype
        copies.append(weight.to(dtype, copy=True))
        copies.append(None if bias is None else bias.to(torch.float32, copy=True))
        return hidden.to(dtype, copy=True)

    hidden = loss_in_layer(logits.layer, logits.hidden.flatten(0, -2), copy_operands)
    # Under autocast, Accelerate would make the logits float32.
    dtype = torch.float32 if autocast else hidden.dtype
    hidden, (weight, bias) = hidden.view(logits.hidden.shape), copies
    formula = _Formula(hidden, weight, bias, logits.cap, dtype, logits.gradient_samples)
    return DeferredLogits.of(formula, on_read)


class DeferredLogits(Tensor):
    """Its own storage is one element. After its first read it stands for `_tensor`."""

    _formula: _Formula
    _on_read: Callable[[], None]
    _tensor: Tensor | None = None
    # The tensor that this one was made from, and the steps that were taken from this one.
    _source: DeferredLogits | None = None
    _steps: list[tuple[weakref.ref[DeferredLogits], Callable[[Tensor], Tensor]]]
    _gathered: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(cls, formula: _Formula, on_read: Callable[[], None]) -> DeferredLogits:
        self = _Placeholder.apply(formula, *formula[:3]).as_subclass(cls)
        self._formula, self._on_read, self._steps = formula, on_read, []
        return self

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and first._tensor is None:
            if function in _WITHOUT_ELEMENTS:
                with without_subclasses():
                    return function(*args, **kwargs)
            with suppress(CannotFuse):
                if (result := first._follow(function, args[1:], kwargs)) is not None:
                    return result
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """This also keeps `torch.compile` from taking the class for a plain tensor."""
        args, kwargs = map_aggregate((args, kwargs), lambda a: a._read() if type(a) is cls else a)
        return function(*args, **kwargs or {})

    def _follow(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of a step that needs no logits, or None."""
        if function is Tensor.clone and self._source is None and not kwargs:
            return self.of(self._formula, self._on_read)  # DDP clones a model's outputs.
        formula, last_axis = self._tied_formula(), kwargs.get("dim") in (-1, self.ndim - 1)
        if formula.sign:
            if function is not Tensor.neg:
                return self._reduce(function, formula, kwargs) if last_axis and not args else None
            formula = formula._replace(sign=-formula.sign)
        elif function is functional.cross_entropy:
            takes_classes = len(args) == 1 and not args[0].is_floating_point()
            return cross_entropy(formula.logits, *args, **kwargs) if takes_classes else None
        elif function is functional.log_softmax and last_axis and kwargs.get("dtype") is None:
            formula = formula._replace(sign=1)
        elif function in _RESHAPES and not kwargs:
            hidden = getattr(formula.logits, function.__name__)(*args).hidden
            dtype = torch.float32 if function is Tensor.float else formula.dtype
            formula = formula._replace(hidden=hidden, dtype=dtype)
        else:
            return None
        result = self.of(formula, self._on_read)
        result._source = self
        self._steps.append((weakref.ref(result), lambda values: function(values, *args, **kwargs)))
        return result

    def _reduce(self, function: Any, formula: _Formula, kwargs: dict[str, Any]) -> Tensor | None:
        """The two things that label smoothing takes from log-probabilities, in float32."""
        labels = kwargs.get("index")
        if function is Tensor.gather and labels is not None:
            if labels.shape == (*self.shape[:-1], 1):
                labels = labels.to(self.device, copy=True)
                self._gathered = (labels, formula.losses(labels))
                return self._gathered[1] * -formula.sign
        elif function is Tensor.sum and kwargs.get("keepdim"):
            return formula.mean_loss(self._gathered) * (-formula.sign * self.shape[-1])
        return None

    def _tied_formula(self) -> _Formula:
        """Its gradients pass this tensor too, so that wrappers' hooks on the output run."""
        tied = [
            _Tie.apply(a, self) if a is not None and a.requires_grad else a
            for a in self._formula[:3]
        ]
        return _Formula._make([*tied, *self._formula[3:]])

    def _read(self) -> Tensor:
        if self._tensor is None and self._source is not None:
            self._source._read()
        elif self._tensor is None:
            if self.requires_grad:
                self._on_read()
            with torch.set_grad_enabled(self.requires_grad):
                self._fill(self._tied_formula().compute())
        assert self._tensor is not None
        return self._tensor

    def _fill(self, values: Tensor) -> None:
        """Take the recorded steps now, so that views and copies behave under later writes."""
        self._tensor = values
        for reference, step in self._steps:
            if (result := reference()) is not None:
                with torch.set_grad_enabled(result.requires_grad):
                    result._fill(step(values))


class _Placeholder(torch.autograd.Function):
    """It gets a gradient only from a custom autograd function, which no subclass can intercept."""

    @staticmethod
    def forward(ctx: Any, formula: _Formula, *operands: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        ctx.rest = formula[3:]
        return formula.hidden.new_zeros((), dtype=formula.dtype).expand(formula.logits.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        leaves = [None if a is None else a.detach().requires_grad_() for a in ctx.saved_tensors]
        with torch.enable_grad():
            _Formula._make([*leaves, *ctx.rest]).compute().backward(gradient)
        return None, *(None if leaf is None else leaf.grad for leaf in leaves)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operand: Tensor, placeholder: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return operand

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None
