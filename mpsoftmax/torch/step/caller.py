"""What a head does on the host for each call, before the device gets its work."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mpsoftmax.torch.distributed.placement import Placement
from mpsoftmax.torch.state import HeadState
from mpsoftmax.torch.step import graphs, inputs
from mpsoftmax.torch.step.call import Call
from mpsoftmax.torch.step.function import HeadFunction
from mpsoftmax.torch.step.kind import CallKinds, CallMode
from mpsoftmax.torch.step.recompute import DeviceSamplingState, RecentCalls, recomputing


class Caller:
    """Checks the inputs, agrees on the batch with the other ranks, and chooses the sample."""

    def __init__(self, head: HeadState) -> None:
        self._head, self._placement = head, Placement(head)
        self._kinds, self._fixed_batches = CallKinds(), inputs.FixedBatches()
        self._recent_calls = RecentCalls()

    def call(
        self, embeddings: Tensor, labels: Tensor, reduction: str, for_scores: bool = False
    ) -> Tensor:
        """The reduced loss, or the (b,) losses or (b, K + 2) scores."""
        head = self._head
        options, parameters = head.options, head.parameters
        training, device = head.module().training, parameters[0].device
        recording, first_run = torch.is_grad_enabled(), not recomputing()
        learning = recording and (parameters[0].requires_grad or parameters[-1].requires_grad)
        fixed, capturing = head.fixed_batch and training, graphs.capturing(device)
        mode = CallMode(
            options, device, reduction, for_scores, training, recording, learning, first_run, fixed
        )
        if not capturing:
            with head.ranks.failures:
                head.later_checks.raise_due()
        describe = partial(self._kinds.local_batch, mode, embeddings, labels)
        agreement = self.start_agreeing(describe, capturing, fixed)
        # While the hosts talk:
        dtype, shard = inputs.product_dtype(embeddings, options, training), head.shard(parameters)
        deferral = head.deferral_for(parameters) if learning else None
        whole = agreement()
        if learning and first_run and not capturing:
            self._placement.check_training(head)
        x = embeddings if embeddings.ndim == 2 else embeddings.flatten(0, -2)
        if whole.wants_gradient and not x.requires_grad:
            # The other ranks' backward passes need this one's.
            x = x.detach().requires_grad_()
        per_row = labels.shape[-1] if labels.ndim == embeddings.ndim else 1
        if not any(whole.sizes):
            nothing = x.float().sum(1)
            if reduction != "none":
                return getattr(nothing, reduction)()
            return nothing[:, None].expand(0, per_row + 2) if for_scores else nothing

        key, state = None, head.margin_state
        changes_with_calls = training and (options.is_random or state is not None)
        if training and first_run:
            key = self._next_key(device)
        elif changes_with_calls:
            past = self._recent_calls.find((reduction, for_scores), x, labels, head.ranks)
            key, state = past.key, past.margin_state
        kind = self._kinds.kind(mode, whole, dtype, shard)
        call = Call(head, shard, kind, key, state, deferral, capturing, per_row)
        result = HeadFunction.apply(call, labels, x, *parameters)
        if changes_with_calls and first_run and not capturing:
            self._recent_calls.add((reduction, for_scores), x, labels, key, state)
        return result

    def start_agreeing(
        self, describe: Callable[[], inputs.LocalBatch], capturing: bool, fixed: bool = False
    ) -> inputs.Agreement:
        head = self._head

        def checked() -> inputs.LocalBatch:
            self._placement.check(head)
            return describe()

        if capturing:
            if not fixed:
                raise ValueError(
                    "a CUDA graph can hold only training calls of a head with fixed_batch=True"
                )
            head.in_users_graph = True
        start = self._fixed_batches.start_agreeing if fixed else inputs.start_agreeing
        return start(head, checked)

    def _next_key(self, device: torch.device) -> Tensor | int | None:
        sampling, sampled = self._head.sampling, self._head.options.is_random
        if isinstance(sampling, DeviceSamplingState):
            return sampling.next_key_on(device) if sampled else None
        if sampled:
            return sampling.next_key()
        sampling.calls += 1
        return None
