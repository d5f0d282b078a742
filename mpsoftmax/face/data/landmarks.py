"""Finds the columns of a list that hold each face's five landmarks."""

import math
from collections.abc import Sequence

import numpy as np

from mpsoftmax.face.data.align import misfit

# IJB and most detectors write x y x y ...; InsightFace's lists have five x and then five y.
_ORDERS = (np.arange(10), np.arange(10).reshape(2, 5).T.ravel())
_ROWS_TRIED, _COLUMNS_TRIED = 200, 40
_WORST_MISFIT = 0.4  # Profiles reach it. Numbers that are no landmarks are far beyond.


def landmark_columns(rows: Sequence[list[str]]) -> list[int] | None:
    """The places of x1, y1, ..., y5: of the ten adjacent columns that best fit a face."""
    wide = [cells[:_COLUMNS_TRIED] for cells in rows if len(cells) > 10][:_ROWS_TRIED]
    table = np.full((len(wide), _COLUMNS_TRIED), np.nan)
    for numbers, cells in zip(table, wide):
        numbers[: len(cells)] = list(map(_coordinate, cells))
    best, least = None, _WORST_MISFIT
    for start in range(_COLUMNS_TRIED - 9) if wide else ():
        for places in (start + order for order in _ORDERS):
            misfits = np.nan_to_num(misfit(table[:, places].reshape(-1, 5, 2)), nan=1)
            if (typical := np.median(misfits)) < least:
                best, least = places.tolist(), typical
    return best


def read_landmarks(cells: list[str], places: list[int]) -> list[float] | None:
    numbers = [_coordinate(cells[place]) for place in places if place < len(cells)]
    return numbers if len(numbers) == 10 and not any(map(math.isnan, numbers)) else None


def _coordinate(cell: str) -> float:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return math.nan
    return number if abs(number) < 1e6 else math.nan
