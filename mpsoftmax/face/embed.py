"""`mpsoftmax embed`: write an embedding for each image of a data set."""

import argparse
import csv
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.escapes import as_text
from mpsoftmax.face.data.sweep import SOURCE_HELP, add_source_options, open_source
from mpsoftmax.face.verification.batches import decoded_batches, embed_images, normalised
from mpsoftmax.face.verification.models import add_model_arguments, open_named_model
from mpsoftmax.run.files import existing, refuse_own_input, replacing_all

_EMBEDDINGS, _INDEX = "embeddings.npy", "index.csv"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", dest="path", required=True, help=f"{SOURCE_HELP}, or any folder of images")
    add("--output", type=Path, required=True, metavar="DIR", help=f"for {_EMBEDDINGS} and {_INDEX}")
    add("--overwrite", action="store_true", help="replace those files if they exist")
    add("--json", action="store_true", help="print the summary as JSON")
    add_model_arguments(parser, batch_size=64)
    add_source_options(parser)


def run(args: argparse.Namespace) -> int:
    output = args.output.expanduser()
    files = (output / _EMBEDDINGS, output / _INDEX)
    refuse_own_input([Path(args.path).expanduser()], files, "choose another --output")
    if not args.overwrite and (taken := existing(output, _EMBEDDINGS, files)):
        raise ValueError(f"{taken} already exists; pass --overwrite to replace it")
    dataset = open_source(args, needs_labels=False)
    for note in dataset.notes:
        print(note, file=sys.stderr)
    embed, image_size, flip = open_named_model(args)
    batches = (
        (indices, normalised(embed_images(embed, images, flip)))
        for indices, images in decoded_batches(dataset, image_size, args.batch_size, args.workers)
    )
    with replacing_all(output, _EMBEDDINGS, files) as draft:
        indexed = _write_index(draft / _INDEX, dataset, batches)
        rows, width = write_matrix(draft / _EMBEDDINGS, indexed)
        if rows == 0:
            raise ValueError(f"all {len(dataset)} images of {args.path} are damaged")
    summary = {"path": str(output), "images": rows, "width": width, "damaged": len(dataset) - rows}
    text = "wrote {images} embeddings of width {width} to {path}; skipped {damaged} damaged"
    print(json.dumps(summary) if args.json else text.format(**summary))
    return 0


def _write_index(
    path: Path, dataset: Dataset, batches: Iterable[tuple[np.ndarray, np.ndarray]]
) -> Iterator[np.ndarray]:
    """Writes the rows of each batch of (indices, embeddings), and passes its embeddings on."""
    # File names need not be UTF-8.
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("path", "label"))
        for indices, embeddings in batches:
            labels = dataset.classes[dataset.labels[indices]].tolist()
            writer.writerows(zip(map(dataset.images.name, indices), map(as_text, labels)))
            yield embeddings


def write_matrix(path: Path, batches: Iterable[np.ndarray]) -> tuple[int, int]:
    """Writes float32 rows as they come, and returns their shape."""
    rows, width = 0, 0
    with open(path, "wb") as file:
        _write_header(file, rows, width)
        for batch in batches:
            file.write(batch.astype("<f4").tobytes())
            rows, width = rows + len(batch), batch.shape[1]
        file.seek(0)
        _write_header(file, rows, width)  # Any matrix's header is padded to 128 bytes.
    return rows, width


def _write_header(file: BinaryIO, rows: int, width: int) -> None:
    header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
    np.lib.format.write_array_header_1_0(file, header)
