"""The tensor in `head.weight.grad` and `head.bias.grad`.

Under a Shard optimizer it holds the backward passes in place of its elements, so that the step can
compute it a block at a time. On several ranks it knows that it is one shard of a whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mpsoftmax.core.shard import Shard
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.collectives import share_other_ranks
from mpsoftmax.torch.state import HeadState, WatchedParameter, heads
from mpsoftmax.torch.step.gradient_value import GradientValue, Term

aten = torch.ops.aten


class ShardGradient(Tensor):
    """The tables at the end of this file say what it does unstored. All else gets its elements."""

    value: GradientValue

    def __new__(cls, value: GradientValue) -> ShardGradient:
        gradient = compat.tensor_without_memory(cls, value.like.shape, value.like)
        gradient.value = value
        return gradient

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_subclasses():
            if func in _FUNCTIONS:
                return _FUNCTIONS[func](func, *args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is aten.detach.default:
            return cls(args[0].value)
        other = _collective if op.namespace == "c10d" else _on_elements
        return _OPERATORS.get(op.overloadpacket, other)(op, *args, **(kwargs or {}))


compat.allow_foreach(ShardGradient)


def unstored_gradient(head: HeadState, shard: Shard, like: Tensor, term: Term) -> Tensor:
    """Of the shard's weight or bias, for autograd to accumulate."""
    value = GradientValue(head, like, shard, [term])
    if head.elements_needed:
        value.compute()
    return ShardGradient(value)


def value_of(head: HeadState, gradient: Tensor) -> GradientValue:
    return gradient.value if isinstance(gradient, ShardGradient) else GradientValue(head, gradient)


def _gradient_of(parameter: Tensor) -> Tensor | None:
    """Whatever has made a shard's gradient, clipping then measures all ranks' parts."""
    gradient = _GRAD.__get__(parameter)
    if type(gradient) is Tensor and not gradient.is_sparse:
        owners = (head for head in list(heads.values()) if id(parameter) in head.own)
        if (head := next(owners, None)) and head.sharded:
            parameter.grad = gradient = ShardGradient(GradientValue(head, gradient))
    return gradient


_GRAD: Any = Tensor.grad
WatchedParameter.grad = property(_gradient_of, _GRAD.__set__, _GRAD.__delete__)  # type: ignore[assignment]


def _unstored(*tensors: Any) -> bool:
    """Whether all are, and of one shard."""
    shards = {t.value.shard if isinstance(t, ShardGradient) else None for t in tensors}
    return len(shards) == 1 and None not in shards


def _on_elements(op: Any, *args: Any, **kwargs: Any) -> Any:
    gradients: list[ShardGradient] = []

    def elements(item: Any) -> Any:
        if isinstance(item, ShardGradient):
            gradients.append(item)
            return item.value.elements()
        return type(item)(map(elements, item)) if type(item) in (list, tuple) else item

    result = op(*elements(args), **{name: elements(item) for name, item in kwargs.items()})
    if not (isinstance(result, Tensor) and torch.Tag.pointwise in getattr(op, "tags", ())):
        return result
    first = gradients[0].value
    gradient = next((g for g in gradients if g.value.stored is result), None)
    # A gradient plus a penalty's is still a shard's. A clone may become an optimizer's state.
    alike = (result.shape, result.dtype) == (first.like.shape, first.like.dtype)
    if gradient is None and alike and not (compat.writes(op) or op is aten.clone.default):
        gradient = ShardGradient(GradientValue(first.head, result))
    if gradient is None:
        return result
    gradient.value.flags = list({id(f): f for g in gradients for f in g.value.flags}.values())
    return gradient


def _collective(op: Any, *args: Any, **kwargs: Any) -> Any:
    group = dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))
    mixes = "reduce" in op.name() or "broadcast" in op.name()
    for tensor in args[0] if mixes and isinstance(args[0], list) else ():
        if isinstance(tensor, ShardGradient) and share_other_ranks(tensor.value.head.ranks, group):
            raise ValueError(
                f"{op.name()} would mix the gradients of different classes. The head's gradient "
                "already covers all ranks' batches: leave its parameters out"
            )
    return _on_elements(op, *args, **kwargs)


def _add(op: Any, a: Any, b: Any, **kwargs: Any) -> Tensor:
    if kwargs or not _unstored(a, b):
        return _on_elements(op, a, b, **kwargs)
    if op.overloadpacket is aten.add:
        a = _copy(aten.copy_, _new_like(aten.new_empty, a, a.value.like.shape), a)
    a.value.add(b.value)
    return a


def _new_like(op: Any, gradient: Any, size: Sequence[int], *rest: Any, **kwargs: Any) -> Tensor:
    """Autograd copies a gradient that someone else holds too, by this and `_copy`."""
    old = gradient.value
    if _unstored(gradient) and tuple(size) == old.like.shape:
        return ShardGradient(GradientValue(old.head, old.like, old.shard))
    return op(old.like, size, *rest, **kwargs)


def _copy(op: Any, a: Any, b: Any, *rest: Any) -> Tensor:
    if not _unstored(a, b):
        return _on_elements(op, a, b, *rest)
    a.value.terms, a.value.factor = b.value.terms, b.value.factor
    return a


def _scale(op: Any, target: Any, *rest: Any, **kwargs: Any) -> Any:
    """`mul_` and `div_` by a number, and `zero_`, of one gradient or of a list."""
    number, targets = rest[0] if rest else 0, target if isinstance(target, list) else [target]
    values = [gradient.value for gradient in targets if _unstored(gradient)]
    scalar = isinstance(number, int | float) or (type(number) is Tensor and number.numel() == 1)
    if kwargs or not (scalar and values):
        return _on_elements(op, target, *rest, **kwargs)
    if others := [other for other in targets if not _unstored(other)]:
        _on_elements(op, others, *rest)
    for value in values:
        if isinstance(number, Tensor):
            number = number.reshape(()).to(value.like.device, torch.float32)
        else:
            number = float(number)
        if not rest:
            value.terms, value.factor = [], 1.0
        else:
            value.factor = value.factor / number if "div" in op.name() else value.factor * number
    return None if isinstance(target, list) else target


def _unscale(op: Any, gradients: list[Any], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """`GradScaler`'s check. All ranks must skip a step if one's shard has overflowed."""
    values = [g.value for g in gradients if isinstance(g, ShardGradient)]
    if others := [g for g in gradients if not isinstance(g, ShardGradient)]:
        op(others, found_inf, inverse_scale)
    for value in values:
        op([witness := value.witness()], found_inf, inverse_scale)
        value.factor = witness if value.stored is None else 1.0
    for head in dict.fromkeys(value.head for value in values if value.head.sharded):
        found_inf.copy_(head.gather_number("GradScaler's check of the gradient", found_inf).max())


def _whole_norm(func: Any, x: Any, ord: Any = 2, *rest: Any, **kwargs: Any) -> Tensor:
    """`linalg.vector_norm`, which clipping uses, covers all ranks' shards."""
    if rest or kwargs or not ord > 0:
        return func(x, ord, *rest, **kwargs)
    call = "clip_grad_norm_ or linalg.vector_norm of the head's gradient"
    return func(x.value.head.gather_number(call, x.value.norm(ord)), ord)


def _whole_norms(func: Any, tensors: Sequence[Tensor], ord: Any = 2, **kwargs: Any) -> list[Tensor]:
    others = [tensor for tensor in tensors if not isinstance(tensor, ShardGradient)]
    norms = iter(func(others, ord, **kwargs) if others else ())
    return [
        _whole_norm(torch.linalg.vector_norm, tensor, ord, **kwargs)
        if isinstance(tensor, ShardGradient)
        else next(norms)
        for tensor in tensors
    ]


def _own_norm(func: Any, x: Any, p: Any = "fro", **kwargs: Any) -> Tensor:
    """`norm` stays this rank's own, or logging it on one rank would wait for the others."""
    order = 2 if p in ("fro", None) else p
    plain = all(option is None or option is False for option in kwargs.values())
    if _unstored(x) and plain and order != "nuc" and order > 0:
        return x.value.norm(order)
    return _on_elements(func, x, p, **kwargs)


def _assign_data(func: Any, gradient: ShardGradient, data: Tensor) -> None:
    gradient.value = value_of(gradient.value.head, data)


_READ_MEMORY = "numpy tolist data_ptr untyped_storage __array__ __deepcopy__ __reduce_ex__ __repr__"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(Tensor, name): _on_elements for name in _READ_MEMORY.split()},
    torch.linalg.vector_norm: _whole_norm,
    compat.foreach_norm: _whole_norms,
    torch.norm: _own_norm,
    Tensor.norm: _own_norm,
    Tensor.data.__set__: _assign_data,  # type: ignore[attr-defined]
}
_OPERATORS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([aten.mul_, aten.div_, aten.zero_, *compat.FOREACH_SCALING], _scale),
    aten.add: _add,
    aten.add_: _add,
    aten.new_empty: _new_like,
    aten.new_empty_strided: _new_like,
    aten.copy_: _copy,
    compat.UNSCALE: _unscale,
}
