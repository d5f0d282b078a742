"""What follows from a call's sizes, types and modes, whatever values its tensors hold."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpsoftmax.core import checks
from mpsoftmax.core.options import Options
from mpsoftmax.core.shard import Shard
from mpsoftmax.core.sharded_call import CallSettings
from mpsoftmax.engines.native import NativeEngine
from mpsoftmax.torch.step import graphs, inputs

REDUCTIONS = ("mean", "sum", "none")
# What a call gives is a reduction's place, this, or this plus K for the scores of K labels a row.
LOOKUP = len(REDUCTIONS)
# The native engine keeps a GPU busy for so many times as long as the Triton engine.
_NATIVE_SLOWDOWN = 4


class CallMode(NamedTuple):
    """The head's state when it is called, and what is asked of it."""

    options: Options
    device: torch.device
    reduction: str  # "none" for scores
    for_scores: bool
    training: bool
    recording: bool  # whether autograd is on
    learning: bool  # whether the head's parameters will get a gradient
    first_run: bool  # and not activation checkpointing's second
    # Whether `fixed_batch` applies, so that the call may neither wait nor talk to other hosts.
    fixed: bool


class CallKind(NamedTuple):
    """Calls of one kind launch the same kernels."""

    whole: inputs.GlobalBatch
    settings: CallSettings  # without the sample's key and the margin's state
    reduction: str
    fixed: bool
    # Whether launching the kernels could take longer than running them, so that graphs pay.
    launch_bound: bool


class CallKinds:
    """Checks and classifies a head's calls.

    A training loop repeats one kind of call, and a small head's step is bound by the host. So each
    method keeps its last result, together with all that the result depends on.
    """

    def __init__(self) -> None:
        self._last_batch: tuple[Any, Any] = (None, None)
        self._last_kind: tuple[Any, Any] = (None, None)

    def local_batch(self, mode: CallMode, embeddings: Tensor, labels: Tensor) -> inputs.LocalBatch:
        """It raises if the inputs do not fit the head."""
        causes = (mode, _layout(embeddings), _layout(labels))
        if causes != self._last_batch[0]:
            self._last_batch = (causes, _local_batch(mode, embeddings, labels))
        return self._last_batch[1]

    def kind(self, mode: CallMode, whole: inputs.GlobalBatch, dtype: str, shard: Shard) -> CallKind:
        """`dtype` is that of the products' operands."""
        causes = (mode, whole, dtype, shard.weight.numel(), isinstance(shard.engine, NativeEngine))
        if causes != self._last_kind[0]:
            self._last_kind = (causes, _kind(*causes))
        return self._last_kind[1]


def encode_mode(training: bool, recording: bool, learning: bool, result: int) -> int:
    """`LocalBatch.mode`."""
    return training + 2 * recording + 4 * learning + 8 * result


def decode_mode(mode: int) -> tuple[bool, int]:
    """Whether autograd records, and the result."""
    return bool(mode & 2), mode // 8


def _layout(tensor: Any) -> Any:
    """All that `_local_batch` reads of an input."""
    if not isinstance(tensor, Tensor):
        return None
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _local_batch(mode: CallMode, embeddings: Tensor, labels: Tensor) -> inputs.LocalBatch:
    checks.one_of("reduction", mode.reduction, REDUCTIONS)
    rows = inputs.check_embeddings(embeddings, mode.options, mode.device)
    count = inputs.check_labels(labels, embeddings, mode.options, several=mode.for_scores)
    result = LOOKUP + count if mode.for_scores else REDUCTIONS.index(mode.reduction)
    code = encode_mode(mode.training, mode.recording, mode.learning, result)
    wants_gradient = mode.recording and embeddings.requires_grad
    return inputs.LocalBatch(rows, wants_gradient, labels.is_floating_point(), code)


def _kind(
    mode: CallMode, whole: inputs.GlobalBatch, dtype: str, weights: int, native: bool
) -> CallKind:
    options = mode.options
    settings = CallSettings(
        options,
        dtype,
        embedding_gradient=whole.wants_gradient,
        weight_gradient=mode.learning,
        tracking=mode.training and mode.first_run and not mode.for_scores,
        for_scores=mode.for_scores,
    )
    used = weights * options.sample_rate if mode.training else weights
    # Narrow heads count as wide ones, which bounds the exponentials that a graph holds.
    work = used * sum(whole.sizes) * max(1, 512 / options.width)
    work *= _NATIVE_SLOWDOWN if native else 1
    # Graphs hold on to their workspace, against a memory budget.
    usable = graphs.can_capture(mode.device) and options.memory_budget is None
    launch_bound = usable and work <= graphs.LAUNCH_BOUND
    return CallKind(whole, settings, mode.reduction, mode.fixed, launch_bound)
