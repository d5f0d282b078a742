"""The start of a pass: the batch, its labels and any sample, in the form that the kernels read."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple, cast

import numpy as np

from mpsoftmax.core.ops import Array
from mpsoftmax.core.passes import ForwardPass
from mpsoftmax.core.sampling import Sample, local_rows
from mpsoftmax.engines.cuda.launch import Constants, KernelOps, Launcher, thread_each, warp_each


class SampleWeight(NamedTuple):
    """`Sample.log_weights`, which is 0 before one place of the sample and constant from there."""

    first: int
    log_weight: float


class KernelBatch(NamedTuple):
    """What this engine keeps in `ForwardPass.batch`."""

    x: Array  # (B, D) float32: the embeddings, normalised and scaled as they enter the logits
    operand: Array  # x in the products' type, padded with zero columns
    x_factors: Array  # (B,) what normalising and scaling multiplied each by
    peaks: Array  # (B,) each row's largest magnitude
    report: Array  # (B, 3 or 4) the shard's report without smoothing, which the scan completes
    label_lists: Array  # (6, B) int32: `Labels` in common.cuh
    sample: Array  # the sampled rows as int32, or None
    sample_weight: SampleWeight | None = None

    @property
    def owned(self) -> Array:
        return self.report[:, 1]

    @property
    def target(self) -> Array:
        return self.report[:, 2]


def batch_of(forward: ForwardPass) -> KernelBatch:
    return cast(KernelBatch, forward.batch)


def labelled_of(forward: ForwardPass) -> KernelBatch:
    return cast(KernelBatch, forward.labelled)


class DeviceSample(Sample):
    """A sample that was drawn on the device. Reading `rows` waits for it."""

    def __init__(self, ops: KernelOps, device_rows: Array, targets: np.ndarray) -> None:
        self._ops, self.device_rows, self.in_use, self.targets = ops, device_rows, None, targets

    @cached_property
    def rows(self) -> np.ndarray:  # type: ignore[override]
        return self._ops.host(self.device_rows).astype(np.int64)


def prepare_batch(
    launch: Launcher, forward: ForwardPass, embeddings: Array, labels: np.ndarray, key: int | None
) -> tuple[KernelBatch, DeviceSample | None]:
    """The host's work follows the batch's size, whatever the number of classes."""
    ops, constants, (size, width) = launch.ops, Constants.of(forward), embeddings.shape
    rows = local_rows(ops, labels, forward.classes, forward.options.ignore_index)
    lists, positive_count = _label_lists(rows, sampled=key is not None)
    label_lists, sample, weight = ops.integers(lists), None, None
    if key is not None:
        chosen = _draw_sample(launch, forward, label_lists, positive_count, key)
        sample = DeviceSample(ops, chosen, (lists[1] * constants.centers).clip(-1))
        if forward.options.weighs_samples:
            pool, wanted = len(forward.classes) - positive_count, len(chosen) - positive_count
            weight = SampleWeight(positive_count, math.log(pool / wanted) if wanted else 0.0)
    report_columns = 3 + forward.finds_highest
    outputs = (
        ops.empty((size, width)),
        ops.empty((size, constants.stride), forward.dtype),
        ops.empty((size,)),
        ops.empty((size,)),
        ops.empty((size, report_columns)),
    )
    inputs = (ops.widen(embeddings), forward.weight, forward.bias, label_lists)
    numbers = (size, report_columns, forward.options.scale)
    launch("prepare_batch", constants, warp_each(size), *inputs, *outputs, *numbers)
    return KernelBatch(*outputs, label_lists, sample and sample.device_rows, weight), sample


def _label_lists(rows: np.ndarray, *, sampled: bool) -> tuple[np.ndarray, int]:
    """The six lists, and the number of positives: the distinct rows that the labels name.

    The lists are each label's row or -1, its place among the classes that take part, the rows
    sorted, the batch's order that sorts them, and the positives, which lead a sample. The
    first kernel fills in the last.
    """
    order = np.argsort(rows, kind="stable")
    sorted_rows = rows[order]
    positives = sorted_rows[np.diff(sorted_rows, prepend=-1) > 0] if sampled else rows[:0]
    places = np.where(rows < 0, -1, np.searchsorted(positives, rows)) if sampled else rows
    lists = np.zeros((6, len(rows)), np.int32)
    lists[:4], lists[4, : len(positives)] = (rows, places, sorted_rows, order), positives
    return lists, len(positives)


def _draw_sample(
    launch: Launcher, forward: ForwardPass, label_lists: Array, positive_count: int, key: int
) -> Array:
    """The rows of `core.sampling.draw_sample`. The host knows their number, so none is padding."""
    batch, shard_size = label_lists.shape[1], len(forward.classes)
    quota = max(1, int(forward.options.sample_rate * shard_size))
    size, first_counter = max(quota, positive_count), key + 2 * forward.classes.start
    last_counter = first_counter + max(quota, min(batch, shard_size))
    constants = Constants(centers=forward.options.sub_centers)
    sample = launch.ops.empty((size * constants.centers,), "int32")
    numbers = (batch, positive_count, size, shard_size, first_counter, last_counter)
    launch("draw_sample", constants, thread_each(size), label_lists, sample, *numbers)
    return sample
