"""What the commands share: their arguments for a data set, and one pass over every image."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import numpy as np

from mpsoftmax.face.data.dataset import Dataset, Images
from mpsoftmax.face.data.decode import DamagedImage
from mpsoftmax.face.data.formats import open_dataset
from mpsoftmax.face.data.workers import run_tasks
from mpsoftmax.run.bars import progress_bar

Result = TypeVar("Result")

SOURCE_HELP = "a .rec or its folder, a list of images, or a folder per person"

_CHUNK = 256
_IMAGES_WORTH_A_WORKER = 2000


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=SOURCE_HELP)
    add_source_options(parser)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", metavar="DIR", help="the folder a list's paths start from")
    for role in ("path", "label"):
        parser.add_argument(
            f"--{role}-column",
            metavar="NAME",
            help=f"the heading, or the number from 1, of a list's column of {role}s",
        )
    add_workers_argument(parser)


def add_workers_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=int, metavar="N", help="decoding processes (default: up to one a core)"
    )


def open_source(
    args: argparse.Namespace, needs_labels: bool = True, align: bool = False
) -> Dataset:
    return open_dataset(
        args.path,
        args.images,
        path_column=args.path_column,
        label_column=args.label_column,
        needs_labels=needs_labels,
        align=align,
    )


def sweep(
    dataset: Dataset,
    order: np.ndarray,
    function: Callable[[bytes | np.ndarray], Result],
    workers: int | None,
    action: str = "decoding",
) -> Iterator[tuple[int, Result | DamagedImage]]:
    """Yield (index, `function(image)` or the damage) for each index in `order`."""
    if workers is None:
        workers = min(os.cpu_count() or 1, 32, len(order) // _IMAGES_WORTH_A_WORKER)
    if workers < 0:
        raise ValueError(f"--workers must be at least 0, got {workers}")
    chunks = (order[start : start + _CHUNK] for start in range(0, len(order), _CHUNK))
    tasks = ((dataset.images.select(indices), indices) for indices in chunks)
    with progress_bar(action, len(order), "image") as bar:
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
