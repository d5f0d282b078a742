"""What the parts of this package hand each other.

B is the number of rows in the batch, R that in a chunk, D the width, and C this rank's classes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Settings(NamedTuple):
    dtype: torch.dtype  # of the products' operands
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    z_loss: float
    gradient_samples: int | None
    temperature: float
    num_classes: int  # on all ranks together
    group_name: str | None  # of the ranks that share the classes


class Inputs(NamedTuple):
    x: Tensor  # (B, D)
    weight: Tensor  # (C, D)
    bias: Tensor | None  # (C,)
    labels: Tensor  # (B,), or (B, K) for `linear_log_probs`
    class_weights: Tensor | None  # (num_classes,)
    starts: Tensor | None = None  # (B,) with `gradient_samples`, random numbers in [0, 1)


# The fields of these two, as arguments of an operator.
SETTINGS_SCHEMA = """ScalarType dtype, int ignore_index, float label_smoothing, float? softcap,
    float z_loss, SymInt? gradient_samples, float temperature,
    SymInt num_classes, str? group_name"""
INPUTS_SCHEMA = """Tensor x, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weights,
    Tensor? starts"""


class Results(NamedTuple):
    """The (B,) losses, and the gradients that are wanted."""

    losses: Tensor
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @staticmethod
    def shapes(inputs: Inputs) -> list[torch.Size]:
        return [inputs.labels.shape, inputs.x.shape, inputs.weight.shape, inputs.weight.shape[:1]]

    @classmethod
    def empty(cls, inputs: Inputs, wanted: Sequence[bool], weight_dtype: torch.dtype) -> Results:
        """All are float32 but the weight's gradient."""
        dtypes = (torch.float32, torch.float32, weight_dtype, torch.float32)
        arrays: list[Any] = [
            inputs.x.new_empty(shape, dtype=dtype) if needed else None
            for shape, dtype, needed in zip(cls.shapes(inputs), dtypes, (True, *wanted))
        ]
        return cls(*arrays)

    @classmethod
    def zeros(cls, inputs: Inputs, wanted: Sequence[bool]) -> Results:
        out = cls.empty(inputs, wanted, torch.float32)
        return cls._make(None if array is None else array.zero_() for array in out)


class RowOrder(NamedTuple):
    """The batch's rows with the counted ones first, so that a loop can stop after them."""

    counted: Tensor  # (B,) in the batch's own order: False where the label is ignored
    places: Tensor  # (B,) each row's place in the batch
    targets: Tensor  # (B,) as in `Chunk`


class RowTerms(NamedTuple):
    """With t the label's logit and s the log-sum-exp of all logits, a counted row's loss is

        label_weights * (s - t) + smoothing * s + z_loss * s**2

    less label smoothing's mean of the logits.
    """

    counted: Tensor  # (B,) False where the label is ignored
    grad_output: Tensor | None  # (B,) the objective's derivative for each loss
    label_weights: Tensor | None  # (B,), or None for 1
    smoothing: Tensor | None  # a scalar, or None for 0
    z_loss: float


class Chunk(NamedTuple):
    """Some rows of the batch, and `exp(logit - shift)` for each class but their labels."""

    places: Tensor  # (R,) in the batch
    x: Tensor  # (R, D)
    targets: Tensor  # (R,) each label's row of the weight; out of range if this rank has none
    exponentials: Tensor  # (C, R), times the slope of the cap if there is one
    total: Tensor  # (R,) their sum, without that slope
    shift: Tensor  # (R,)

    def first_rows(self, count: int) -> Chunk:
        if count >= len(self.places):
            return self
        places, x, targets, values, total, shift = self
        rows = slice(count)
        return Chunk(
            places[rows], x[rows], targets[rows], values[:, rows], total[rows], shift[rows]
        )


class Scores(NamedTuple):
    """Of a chunk's rows, (R,) each."""

    others: Tensor  # the log-sum-exp of all logits but the label's
    target: Tensor  # the label's logit, before any cap
