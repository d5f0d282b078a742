"""`mpsoftmax inspect`: what a data set holds, and what is wrong with it."""

import argparse
import json
from collections import Counter
from typing import Any

import numpy as np

from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.decode import DamagedImage, load_image
from mpsoftmax.face.data.loader import MAX_DAMAGED, too_damaged
from mpsoftmax.face.data.sweep import add_source_arguments, open_source, sweep

_PROBLEMS_SHOWN = 20
_SIZES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--quick", action="store_true", help="count without decoding the images")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        dataset = open_source(args)
    except (ValueError, OSError) as error:
        if args.json:
            print(json.dumps({"images": None, "classes": None, "problems": [str(error)]}))
        raise
    report = _count(dataset)
    if not args.quick:
        report.update(_decode_all(dataset, args.workers))
    print(json.dumps(report) if args.json else _as_text(report))
    if too_damaged(report["damaged"] or 0, len(dataset)):
        raise ValueError(
            f"{report['damaged']} of the {len(dataset)} images are damaged, "
            f"more than the {MAX_DAMAGED:.0%} that training allows by default"
        )
    return 0


def _count(dataset: Dataset) -> dict[str, Any]:
    counts = np.bincount(dataset.labels)
    return {
        "format": dataset.format,
        "images": len(dataset),
        "classes": dataset.num_classes,
        "images_per_class": {
            "min": int(counts.min()),
            "median": float(np.median(counts)),
            "mean": float(counts.mean()),
            "max": int(counts.max()),
        },
        "classes_with_one_image": int((counts == 1).sum()),
        "sizes": None,
        "damaged": None,
        "problems": [],
        "notes": list(dataset.notes),
    }


def _size_of(source: bytes | np.ndarray) -> str:
    image = load_image(source)
    return f"{image.height}x{image.width}"


def _decode_all(dataset: Dataset, workers: int | None) -> dict[str, Any]:
    sizes: Counter[str] = Counter()
    problems = []
    for index, result in sweep(dataset, np.arange(len(dataset)), _size_of, workers):
        if isinstance(result, DamagedImage):
            problems.append(f"{dataset.images.name(index)}: {result}")
        else:
            sizes[result] += 1
    common = dict(sizes.most_common(_SIZES_SHOWN))
    if len(sizes) > len(common):
        common["other"] = sizes.total() - sum(common.values())
    return {"sizes": common, "damaged": len(problems), "problems": problems}


def _as_text(report: dict[str, Any]) -> str:
    def listing(figures: dict[str, float]) -> str:
        return ", ".join(f"{name}: {round(value, 1)}" for name, value in figures.items())

    problems = report["problems"]
    rows = [(name, report[name]) for name in ("format", "images", "classes")]
    rows.append(("images per class", listing(report["images_per_class"])))
    rows.append(("one-image classes", report["classes_with_one_image"]))
    if report["damaged"] is not None:
        rows += [("sizes", listing(report["sizes"])), ("damaged", report["damaged"])]
    rows += [("note", note) for note in report["notes"]]
    rows += [("problem", problem) for problem in problems[:_PROBLEMS_SHOWN]]
    if len(problems) > _PROBLEMS_SHOWN:
        rows.append(("", f"and {len(problems) - _PROBLEMS_SHOWN} more; --json lists them all"))
    text = "\n".join(f"{name:<19}{value}" for name, value in rows)
    return text.encode(errors="backslashreplace").decode()  # File names need not be UTF-8.
