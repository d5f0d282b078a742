"""What `inspect` and `pack` share: their source arguments, and one pass over every image."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from mpsoftmax.face.data.dataset import Dataset, Images
from mpsoftmax.face.data.decode import DamagedImage
from mpsoftmax.face.data.scan import progress_bar
from mpsoftmax.face.data.workers import run_tasks

Result = TypeVar("Result")

_CHUNK = 256
_IMAGES_WORTH_A_WORKER = 2000


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a .rec or its folder, a .lst, or a folder per person")
    parser.add_argument("--images", metavar="DIR", help="the folder a list's paths start from")
    parser.add_argument(
        "--workers", type=int, metavar="N", help="decoding processes (default: up to one a core)"
    )


def sweep(
    dataset: Dataset,
    order: np.ndarray,
    function: Callable[[bytes | np.ndarray], Result],
    workers: int | None,
) -> Iterator[tuple[int, Result | DamagedImage]]:
    """Yield (index, `function(image)` or the damage) for each index in `order`."""
    if workers is None:
        workers = min(os.cpu_count() or 1, 32, len(order) // _IMAGES_WORTH_A_WORKER)
    if workers < 0:
        raise ValueError(f"--workers must be at least 0, got {workers}")
    chunks = (order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK))
    tasks = ((dataset.images.select(indices), indices) for indices in chunks)
    with progress_bar("decoding", len(order), "image") as bar:
        for (_, indices), _, results in run_tasks(partial(_apply, function), tasks, workers):
            yield from zip(indices.tolist(), results, strict=True)
            bar.update(len(indices))


def _apply(
    function: Callable[[bytes | np.ndarray], Result], task: tuple[Images, np.ndarray], _: np.ndarray
) -> list[Result | DamagedImage]:
    images, indices = task
    results: list[Result | DamagedImage] = []
    for row in range(len(indices)):
        try:
            results.append(function(images.read(row)))
        except DamagedImage as error:
            results.append(error)
    return results
