"""Finds the class weights among a file's arrays, and tells which of their sides is the classes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mpsoftmax.convert.torch_files import HEAD_NAME

# A bare tensor, the state dict of a head alone, arcface_torch's checkpoint and InsightFace's MXNet.
_CERTAIN_NAMES = ("", "weight", "kernel", "state_dict_softmax_fc.weight", "fc7_weight")
_WEIGHT = re.compile(r"(?<![^._])(weight|kernel|W)$")
_WIDEST = 8192
_NAMES_SHOWN = 4


def find_weight(
    arrays: Mapping[str, Any], file: Path, classes: int | None = None, choice: str | None = None
) -> str:
    """The name of the class weights: the user's choice, else a head's name, else by their count."""
    matrices = [name for name, array in arrays.items() if array.ndim == 2]
    shown = ", ".join(f"{name} {tuple(arrays[name].shape)}" for name in matrices[-_NAMES_SHOWN:])
    if choice is not None:
        if choice not in arrays:
            raise ValueError(f"{file} has no array {choice!r}; its last matrices are {shown}")
        return choice
    weights = list(filter(_WEIGHT.search, matrices))
    named = [name for name in _CERTAIN_NAMES if name in arrays]
    named = named or list(filter(HEAD_NAME.search, weights))
    sized = [name for name in named or weights if classes in arrays[name].shape]
    heads = sized or named
    if len(heads) == 1:
        return heads[0]
    if heads:
        listed = ", ".join(heads[-_NAMES_SHOWN:])
        raise ValueError(f"{file} has several heads ({listed}): choose one with --weight")
    if not matrices:
        raise ValueError(f"{file} has no matrix: it was saved without its class weights")
    raise ValueError(
        f"{file} has no head's `weight` under a known name, and its last matrices are {shown}: "
        "if one holds the class weights, name it with --weight"
    )


def bias_of(arrays: Mapping[str, Any], weight: str) -> Any:
    name, found = _WEIGHT.subn("bias", weight)
    return arrays.get(name) if found else None


def classes_first(weight: Any, name: str, file: Path, classes: int | None) -> Any:
    """`weight` as (classes, width). AdaFace, FaceX-Zoo and others store (width, classes)."""
    if weight.ndim != 2:
        return weight
    rows, columns = weight.shape
    if rows != columns and classes in (rows, columns):
        return weight if classes == rows else weight.T
    if name.endswith("kernel"):
        return weight.T
    may_be_turned = _is_usual_width(rows) and (
        not _is_usual_width(columns) or 128 <= rows < columns
    )
    if not may_be_turned or classes is not None:  # A count that fits neither side is refused later.
        return weight
    if columns > _WIDEST:
        return weight.T
    raise ValueError(
        f"{file} holds a {(rows, columns)} matrix, which may be {rows} classes of width {columns} "
        f"or {columns} of width {rows}: give --classes"
    )


def _is_usual_width(side: int) -> bool:
    return side <= _WIDEST and (side % 64 == 0 or side.bit_count() == 1)
