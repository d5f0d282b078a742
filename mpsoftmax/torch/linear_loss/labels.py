"""What the labels decide: which rows count, and how much."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mpsoftmax.core.checks import Classes
from mpsoftmax.torch.linear_loss.records import Inputs, RowOrder, RowTerms, Settings
from mpsoftmax.torch.step.device_checks import DeviceCheck
from mpsoftmax.torch.step.graphs import capturing

# A chunk's rows are a multiple of this, which fills the products' tiles.
ROW_STEP = 128


class HostLabels:
    """The labels on their way to the host, which checks and counts them."""

    def __init__(self, labels: Tensor, settings: Settings) -> None:
        self._labels, self._counted = labels, len(labels)
        self._classes = Classes(settings.num_classes, settings.ignore_index)
        # A CUDA graph cannot ask the host, so it computes every row.
        self._check = None if capturing(labels.device) else DeviceCheck(labels, self._count)

    def _count(self, labels: np.ndarray) -> None:
        self._classes.check(labels)
        self._counted = int((labels != self._classes.ignore_index).sum())

    def wait(self) -> None:
        """Raise an error if a label is no class."""
        if self._check is not None:
            self._check.finish()

    @cached_property
    def rows_needed(self) -> int:
        """The counted rows, and enough ignored ones to fill a tile. This waits for the labels."""
        self.wait()
        return min(len(self._labels), math.ceil(max(self._counted, 1) / ROW_STEP) * ROW_STEP)

    def mark_unchecked(self, losses: Tensor) -> None:
        """Where the host could not raise an error, a label that is no class gives NaN."""
        if self._check is None:
            losses.masked_fill_(self._classes.bad(self._labels), math.nan)


def _label_weights(inputs: Inputs) -> Tensor | None:
    """(B,) each label's class weight, which means nothing for an ignored row."""
    if (weights := inputs.class_weights) is None:
        return None
    return weights.float()[inputs.labels.clamp(0, len(weights) - 1)]


def counted_first(labels: Tensor, ignored: int, first_class: int, engine: str) -> RowOrder:
    if engine != "triton":
        counted = labels != ignored
        places = counted.view(torch.uint8).argsort(descending=True, stable=True)
        return RowOrder(counted, places, labels[places] - first_class)
    from mpsoftmax.engines.triton.chunk_rows import order_rows

    dtypes = (torch.bool, torch.int64, torch.int64)
    out = RowOrder(*(labels.new_empty(labels.shape, dtype=dtype) for dtype in dtypes))
    order_rows(labels, ignored, first_class, out)
    return out


def row_terms(
    inputs: Inputs, counted: Tensor, grad_output: Tensor | None, settings: Settings
) -> RowTerms:
    weights, smoothing = _label_weights(inputs), None
    if share := settings.label_smoothing:
        weights = (counted.float() if weights is None else weights) * (1 - share)
        smoothing = weights.new_full((), share)
        if inputs.class_weights is not None:
            smoothing *= inputs.class_weights.float().mean()
    grad_output = None if grad_output is None else grad_output.contiguous()
    return RowTerms(counted, grad_output, weights, smoothing, settings.z_loss)


def divisor(inputs: Inputs, reduction: str, ignore_index: int) -> Tensor:
    """What the sum of the losses is divided by."""
    if reduction != "mean":
        return inputs.x.new_ones((), dtype=torch.float32)
    counted, weights = inputs.labels != ignore_index, _label_weights(inputs)
    return counted.sum(dtype=torch.float32) if weights is None else weights.where(counted, 0).sum()
