"""Learns from autograd which calls a backward pass has reached, and with what upstream factors.

`autograd.Function` would lose `grad_req="add"`, and fails on a frozen trunk. So a call's result
is recorded as `probe + sum(x * gradient)`, and then overwritten with its values. The probe is a
leaf, whose gradient is the upstream factor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.ops import Array
from mpsoftmax.core.passes import ForwardPass, Pass
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.processes import Processes

# Calls under `record` that can wait for their backward passes at once, with grad_req="write".
_MARKS = 1024


@dataclass
class RecordedCall:
    # Makes a shard's pass from its number and the whole batch's (B, k) upstream factors.
    make_pass: Callable[[int, Array], Pass]
    row_shape: tuple[int, ...]
    exchange: Exchange
    forwards: Sequence[ForwardPass] = ()  # each shard's; a lookup has none
    # For each context with rows.
    probes: Sequence[Any] = ()
    upstreams: Sequence[Any] = ()
    place: int | None = None  # among the marks; None with grad_req="add"
    reached: bool = False


@cache
def _graph(gradient_ndim: int, probed: bool, place: int | None) -> Any:
    """One operator costs the host a quarter of what its parts would."""
    terms, var = [], mx.sym.var
    if place is not None:
        # The gradient of `make_loss` is 1, whatever comes from upstream.
        mark = mx.sym.make_loss(var("marks").slice_axis(0, place, place + 1))
        terms.append(mx.sym.broadcast_add(var("probe"), mark))
    elif probed:
        # A gradient that passes straight through a cached operator is never added up.
        terms.append(var("probe") * 1)
    if gradient_ndim:
        x = var("x").astype("float32")
        if gradient_ndim == 3:
            terms.append(mx.sym.broadcast_mul(x.expand_dims(1), var("gradient")).sum(2))
        else:
            terms.append((x * var("gradient")).sum(1))
    # Outside a bulk, the probe's gradient does not wait for the embeddings' and the trunk's.
    total = sum(terms[1:], terms[0])
    return mx.nd.CachedOp(total, [("backward_bulk_size", 0), ("inline_limit", 0)])


def with_gradient(x: Any, gradient: Any) -> Any:
    """(b,) or (b, k) numbers whose gradients for the rows of `x` are the (b, [k,] D) `gradient`.

    The caller writes both the result and `gradient` before the backward pass.
    """
    return _graph(gradient.ndim, False, None)(x, gradient)


class Recorder:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._calls: list[RecordedCall] = []
        # For each context, a leaf whose gradient is 1 at the calls that its last backward pass
        # reached. Like the trunk's gradient, each backward pass overwrites it.
        self._marks: dict[mx.Context, Any] = {}

    def record(
        self, call: RecordedCall, grad_req: str, parts: Sequence[tuple[int, mx.Context]],
        inputs: Sequence[tuple[Any, Any]] = (),
    ) -> list[Any]:  # fmt: skip
        """Results of these sizes and contexts, to be written. `inputs` is for `with_gradient`."""
        add = grad_req == "add"
        call.place = None if add else self._free_mark()
        call.probes = [mx.nd.empty((size, *call.row_shape), ctx) for size, ctx in parts]
        make = mx.nd.zeros if add else mx.nd.empty
        call.upstreams = [make((size, *call.row_shape), ctx) for size, ctx in parts]
        mx.autograd.mark_variables(call.probes, call.upstreams, grad_req)
        self._calls.append(call)
        graph = _graph(inputs[0][1].ndim if inputs else 0, True, call.place)
        pairs: list[Any] = list(inputs) if inputs else [()] * len(parts)
        return [
            graph(probe, *(() if add else [self._marks_on(ctx)]), *pair)
            for probe, (_, ctx), pair in zip(call.probes, parts, pairs)
        ]

    def _free_mark(self) -> int:
        taken = {call.place for call in self._calls}
        if len(taken) == _MARKS:
            raise ValueError(
                f"{_MARKS} calls of the head under autograd.record still wait for their backward "
                "passes: evaluate outside record"
            )
        return next(place for place in range(_MARKS) if place not in taken)

    def _marks_on(self, ctx: mx.Context) -> Any:
        if ctx not in self._marks:
            self._marks[ctx] = mx.nd.zeros((_MARKS,), ctx)
            self._marks[ctx].attach_grad()
        return self._marks[ctx]

    def collect(self) -> list[RecordedCall]:
        """The calls that make up a new gradient, if a backward pass has run since the last time."""
        flags = [any(probe._fresh_grad for probe in call.probes) for call in self._calls]
        if not any(flags) and all(call.reached for call in self._calls):
            return []
        everyone = self._processes.named("a use of the head's gradient").allgather(flags)
        fresh = [call for call, *raised in zip(self._calls, *everyone, strict=True) if any(raised)]
        for call in fresh:
            for probe, upstream in zip(call.probes, call.upstreams, strict=True):
                if not (probe._fresh_grad or call.reached or call.place is None):
                    with mx.autograd.pause():
                        upstream[:] = 0
                probe._fresh_grad = False
            call.reached = True
        # With "write", the probes hold the whole gradient; with "add", what is new.
        if fresh and fresh[0].place is not None:
            return [call for call in self._calls if call.reached]
        return fresh

    def uncollected(self, shard: int) -> list[ForwardPass]:
        """A shard's passes in the calls that a backward pass has reached since `collect`."""
        waiting = [c for c in self._calls if any(probe._fresh_grad for probe in c.probes)]
        return [call.forwards[shard] for call in waiting if call.forwards]

    def upstreams(self, call: RecordedCall, alone: bool) -> Sequence[Any]:
        """The probes' gradients, without those that a later backward pass has replaced."""
        if alone or (place := call.place) is None:
            return call.upstreams
        return [u * self._marks[u.context].grad[place : place + 1] for u in call.upstreams]

    def drop_reached(self) -> None:
        self._calls = [call for call in self._calls if not call.reached]

    def drop_all(self) -> None:
        self._calls = []

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the head has no calls under way."""
        return vars(self) | {"_calls": [], "_marks": {}}
