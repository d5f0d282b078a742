"""One call of the head: its work on the device in both passes, and when graphs replay that."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core.exchange import Exchange
from mpsoftmax.core.loss import losses_and_gradient
from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.core.scores import scores_and_gradients
from mpsoftmax.core.shard import Shard
from mpsoftmax.core.sharded_call import ShardedCall
from mpsoftmax.engines.operand_copy import operand_copy_of
from mpsoftmax.torch import compat
from mpsoftmax.torch.distributed.collectives import Ranks
from mpsoftmax.torch.distributed.delayed_total import DelayedTotal
from mpsoftmax.torch.state import Deferral, HeadState
from mpsoftmax.torch.step import device_checks, graphs, inputs
from mpsoftmax.torch.step.device_checks import DeviceCheck
from mpsoftmax.torch.step.gradient_value import Term, Validity, one_or_nan, spot_check
from mpsoftmax.torch.step.kind import CallKind

# Up to this many elements in the batch's embeddings, their gradient's parts wait for the backward
# pass. That saves a collective, and holds up to 16 MiB meanwhile.
_SMALL_BATCH = 2**22


class Outcome(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    # (b, D) of each row's own loss, or (b, K + 1, D) of its scores; or its parts, yet to be sent.
    gradient: Tensor | DelayedTotal | None
    forward: ForwardPass
    divisor: Tensor | int  # of the mean
    # For an unstored gradient. Its `finite` is still 0, or NaN if the gradient will not be finite.
    validity: Validity | None
    # For the host to look at later: whether the labels were good, and what names a bad one.
    unchecked: tuple[Tensor, device_checks.Test] | None


@dataclass(eq=False)
class Gradients:
    """What the backward pass makes of the objective's derivative for the call's result."""

    embeddings: Tensor | None
    grad_output: Tensor | None  # of all B rows, for the weights
    validity: Validity | None  # for an unstored gradient

    def made(self, term: Term) -> bool:
        return term.validity is self.validity


@dataclass
class Call:
    """Everything about a call but the tensors that autograd follows."""

    head: HeadState
    shard: Shard
    kind: CallKind
    key: Tensor | int | None  # that chooses the sample or the draws
    margin_state: Tensor | None
    deferral: Deferral | None  # if the weight's gradient will not be stored
    in_users_graph: bool
    labels_per_row: int
    outcome: Outcome = field(init=False)
    # Whether graphs made the outcome, and whether a backward pass has used it.
    _replayed: bool = False
    _gone_back: bool = False

    @cached_property
    def exchange(self) -> Exchange:
        sizes, width = self.kind.whole.sizes, self.kind.settings.options.width
        small = len(sizes) * max(sizes) * width <= _SMALL_BATCH
        if small and self.kind.reduction != "none" and isinstance(self.head.ranks, Ranks):
            return DelayedTotal(self.head.ranks, self.shard.ops, list(sizes))
        return self.head.ranks.exchange(self.shard.ops, sizes)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """The reduced loss, or this rank's (b,) losses or (b, K + 2) scores."""
        arguments, deferral = (x, labels, self.key), self.deferral
        # Asking for the weight's address would count as writing to it.
        seen = (id(self.shard.weight.untyped_storage()), compat.version(self.shard.weight))
        wants_graphs = self.kind.launch_bound and not self.in_users_graph
        if deferral is None or deferral.replayed_at == seen or not wants_graphs:
            with operand_copy_of(self.shard).only_reading(self.shard.weight):
                result = self._forward(*arguments)
        else:
            replay = deferral.forward_replay
            result = replay(self._signature(seen[0]), self._forward, arguments, x.device)
            if result is replay.result:
                self._replayed, deferral.replayed_at = True, seen
        value, self.outcome = result
        if self.outcome.unchecked is not None:
            self.head.later_checks.add_to_step(*self.outcome.unchecked)
        return value.clone() if self._replayed else value

    def _signature(self, storage: int) -> tuple[Any, ...]:
        shard, operand = self.shard, operand_copy_of(self.shard)
        weight = (storage, operand.check(shard.weight) and operand.place)
        return (shard, self.kind, weight, graphs.addresses(shard.bias, self.margin_state))

    def hand_over_pass(self) -> ForwardPass:
        """For the weight's gradient, whose kept blocks autograd's graph must not hold any longer.

        A second backward pass computes them again. CUDA graphs keep theirs for the next replay.
        """
        forward = self.outcome.forward.shallow_copy()
        if not self._replayed:
            self.outcome.forward.kept.clear()
        return forward

    def _forward(self, x: Tensor, labels: Tensor, key: Any) -> tuple[Tensor, Outcome]:
        """It exchanges the batch, the shards' reports and perhaps the embeddings' gradient."""
        settings = self.kind.settings._replace(key=key, margin_state=self.margin_state)
        options, fixed = settings.options, self.kind.fixed
        stamp = inputs.fingerprint(options) if fixed else None
        count = self.labels_per_row
        labels = inputs.widened(labels, self.kind.whole, count)
        embeddings, table = inputs.share(self.exchange, x, labels, stamp)
        all_labels, check, good = inputs.Labels(table, options.labels, count), None, None
        if device_checks.reading_waits(table) and (self.deferral is not None or fixed):
            classes, good = all_labels.on_device()
        else:
            classes, check = table[:, :count].long(), DeviceCheck(table, all_labels.test)
            # A GPU first gets its work, unless that would change the margin's state.
            if not device_checks.reading_waits(table) or (
                settings.tracking and options.margin_state
            ):
                check.finish()
                check = None
        classes = classes if count > 1 else classes[:, 0]
        with torch.autocast(x.device.type, enabled=False):
            call = ShardedCall([self.shard], self.exchange, [(embeddings, classes)], settings)
            compute = scores_and_gradients if settings.for_scores else losses_and_gradient
            values, gradient = compute(call)
            value, divisor = self._reduced(values, classes)
        if check is not None:
            check.finish()
        if good is not None:
            value = torch.where(good, value, math.nan)
        forward, validity = call.forwards[0], None
        if self.deferral is not None:
            checked = values[:, :-1].clamp(min=-1) if settings.for_scores else forward.slopes
            validity = Validity(checked.sum() * 0, good, spot_check(self.shard.weight).clone())
        unchecked = None
        if good is not None and fixed:
            self.head.later_checks.alarm_unless(good, table, all_labels.test)
        elif good is not None:
            unchecked = (good, all_labels._replace(table=table.clone()).test_unless)
        if gradient is not None and isinstance(self.exchange, DelayedTotal):
            gradient = self.exchange
        return value, Outcome(gradient, forward, divisor, validity, unchecked)

    def _reduced(self, values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | int]:
        if self.kind.reduction == "none":
            return self.exchange.own_rows(values).clone(), 1
        if self.kind.reduction == "sum":
            return values.sum(), 1
        if (ignored := self.kind.settings.options.ignore_index) is None:
            return values.mean(), len(values)
        count = (labels != ignored).sum()
        # As in PyTorch, the mean of no rows is NaN and has a zero gradient.
        return values.sum() / count, count.clamp(min=1)

    def backward(
        self, grad_output: Tensor, dtype: torch.dtype | None, for_weight: bool
    ) -> Gradients:
        """`dtype` is the embeddings', if they want a gradient. It takes one collective."""
        signature, graph = self.outcome.forward, None
        # The graph's results serve one pass.
        if self.deferral is not None and self._replayed and not self._gone_back:
            graph, self._gone_back = self.deferral.backward_replay, True
        if self.kind.reduction == "none":
            grad_output = (
                grad_output[:, :-1] if self.kind.settings.for_scores else grad_output[:, None]
            )
            grad_output = self.exchange.share(grad_output)[0] if for_weight else grad_output
        elif isinstance(self.head.ranks, Ranks):
            out = None if graph is None else graph.input_for(signature)
            parts = self.outcome.gradient
            send = parts.send if isinstance(parts, DelayedTotal) else self.head.ranks.gather_number
            grad_output = send(grad_output, out)
        compute = partial(self._backward, dtype, for_weight)
        if graph is None:
            return compute(grad_output)
        found = graph(signature, compute, [grad_output], grad_output.device)
        embeddings = None if found.embeddings is None else found.embeddings.clone()
        return Gradients(embeddings, found.grad_output, found.validity)

    def _backward(self, dtype: torch.dtype | None, for_weight: bool, shared: Tensor) -> Gradients:
        """`shared` has the grad_output of every rank's reduced loss, or of the rows.

        The objective is the mean over ranks: DDP takes it for the trunk, and this for the head.
        """
        gradient, _, divisor, validity, _ = self.outcome
        if isinstance(gradient, DelayedTotal):
            gradient, shared = gradient.unpack(shared)
        if self.kind.reduction == "none":
            local = self.exchange.own_rows(shared) if for_weight else shared
            whole = shared / self.head.ranks.size if for_weight else None
        else:
            local = (shared.sum() if shared.ndim else shared) / divisor
            whole = local / self.head.ranks.size if self.head.ranks.size > 1 else local
        if dtype is None or gradient is None:
            gradient = None
        elif gradient.ndim == 3:
            gradient = (gradient * local[:, :, None]).sum(1).to(dtype)
        else:
            gradient = torch.mul(gradient, local, out=torch.empty_like(gradient, dtype=dtype))
        if validity is not None and whole is not None:
            validity = validity._replace(finite=one_or_nan(whole, validity.finite))
        return Gradients(gradient, whole, validity)
