"""Checks of users' arguments, with errors that name the value."""

from __future__ import annotations

import math
import numbers
from functools import cache
from typing import Any, NamedTuple

import numpy as np

MOST_LABELS = 64


def whole_number(name: str, value: Any, low: float = -math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    return int(value)


def real_number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (abs(number) < math.inf and low <= number <= high) or (above and number == low):
        interval = f"{'(' if above else '['}{low:g}, {high:g}]"
        raise ValueError(f"{name} must be finite and in {interval}, not {value}")
    return number


def rising_pair(name: str, value: Any, high: float, strict: bool = False) -> tuple[float, float]:
    """Two numbers with 0 <= first <= second <= high. With `strict`, 0 < first < second."""
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair of numbers, not {value!r}")
    first = real_number(f"{name}[0]", value[0], 0, high, above=strict)
    return first, real_number(f"{name}[1]", value[1], first, high, above=strict)


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def embedding_shape(shape: tuple[int, ...], width: int) -> None:
    if len(shape) < 2 or shape[-1] != width:
        raise ValueError(f"embeddings must have shape (rows, {width}), not {tuple(shape)}")


def labels_per_row(shape: tuple[int, ...], embeddings: tuple[int, ...], several: bool) -> int:
    """K for (..., K) labels, which is 1 unless `several` are allowed, and 1 for (...)."""
    rows = tuple(embeddings[:-1])
    if tuple(shape) in (rows, (*rows, 1)):
        return 1
    if several and tuple(shape[:-1]) == rows and 1 <= shape[-1] <= MOST_LABELS:
        return shape[-1]
    more = f", or 1 to {MOST_LABELS} for each of those" if several else ""
    raise ValueError(
        f"embeddings of shape {tuple(embeddings)} need labels of shape {rows}{more}, "
        f"not {tuple(shape)}"
    )


@cache
def label_type(dtype: str, num_classes: int) -> None:
    """Refuse a type that would already have rounded or wrapped some class."""
    if dtype == "bfloat16":
        largest = 2**8
    elif dtype.startswith("float"):
        largest = 2 ** (np.finfo(dtype).nmant + 1)
    elif dtype.startswith(("int", "uint")):
        largest = np.iinfo(dtype).max + 1
    else:
        raise TypeError(f"labels must be integers, not {dtype}")
    if num_classes > largest:
        raise TypeError(
            f"{dtype} labels hold at most {largest} classes exactly, and the head has "
            f"{num_classes}: use int64 from the point where the labels are read"
        )


class Classes(NamedTuple):
    """What a label or a token may be."""

    number: int
    ignore_index: int | None = None
    noun: str = "label"

    def bad(self, values: Any) -> Any:
        """Mask of the values that are no class, for NumPy arrays and torch tensors."""
        nearest = values.clip(0, self.number - 1)
        bad = values != (nearest if "int" in str(values.dtype) else nearest // 1)
        return bad if self.ignore_index is None else bad & (values != self.ignore_index)

    def check(self, values: np.ndarray) -> None:
        """`values` is (B,), or (B, K)."""
        if values.dtype == np.int64 and values.view(np.uint64).max(initial=0) < self.number:
            return
        with np.errstate(invalid="ignore"):
            places = np.argwhere(self.bad(values))
        if len(places):
            value = values[tuple(places[0])]
            raise ValueError(
                f"{self.noun} {int(value) if float(value).is_integer() else value} in row "
                f"{places[0, 0]} of the batch is no class: {self.noun}s must be whole numbers "
                f"from 0 to {self.number - 1}"
            )


def host_array(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`value` as a NumPy array of real numbers with this shape, not copied."""
    array = np.asarray(value)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return array
