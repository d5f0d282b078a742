"""`mpsoftmax pack`: write any data set as the RecordIO files that InsightFace trains from."""

import argparse
import io
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from mpsoftmax.face.data.decode import DamagedImage, decode_image
from mpsoftmax.face.data.formats import class_names
from mpsoftmax.face.data.recordio import encode_record
from mpsoftmax.face.data.records import FLOAT32_EXACT
from mpsoftmax.face.data.sweep import add_source_arguments, open_source, sweep
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.files import existing, replacing_all

_LARGEST_SIZE = 4096

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("output", help="the folder for train.rec, or a file name ending in .rec")
    parser.add_argument("--size", type=int, default=112, help="side of the images (default: 112)")
    parser.add_argument("--align", action="store_true", help="crop by a list's five landmarks")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.size <= _LARGEST_SIZE:
        raise ValueError(f"--size must be from 1 to {_LARGEST_SIZE}, got {args.size}")
    output = Path(args.output).expanduser()
    records = output if output.suffix == ".rec" else output / "train.rec"
    names = (records.name, records.with_suffix(".idx").name, "property", "labels.json")
    if taken := existing(records.parent, records.name, map(records.with_name, names)):
        raise ValueError(f"{taken} already exists; choose another folder")
    dataset = open_source(args, align=args.align)
    if dataset.num_classes > FLOAT32_EXACT:
        raise ValueError(f"a .rec holds {FLOAT32_EXACT} classes at most, not {dataset.num_classes}")
    for note in dataset.notes:
        logger.warning("%s", note)

    def sound_images() -> Iterator[tuple[int, bytes]]:
        order = np.argsort(dataset.labels, kind="stable")
        for index, image in sweep(dataset, order, partial(_encode, args.size), args.workers):
            if isinstance(image, DamagedImage):
                logger.warning("skipping %s: %s", dataset.images.name(index), image)
            else:
                yield int(dataset.labels[index]), image

    with replacing_all(records.parent, records.name, old=()) as scratch:
        draft, _, properties, label_map = (scratch / name for name in names)
        with_header = len(dataset) < FLOAT32_EXACT
        images, classes = write_records(draft, sound_images(), with_header)
        if images == 0:
            raise ValueError(f"all {len(dataset)} images of {args.path} are damaged")
        properties.write_text(f"{len(classes)},{args.size},{args.size}\n", encoding="ascii")
        known = class_names(dataset)
        ClassNames([(known.packed or known.classes)[row] for row in classes]).save(label_map)
    damaged = len(dataset) - images
    summary = {"path": str(records), "images": images, "classes": len(classes), "damaged": damaged}
    text = "wrote {images} images of {classes} classes to {path}; skipped {damaged} damaged"
    print(json.dumps(summary) if args.json else text.format(**summary))
    return 0


def _encode(size: int, source: bytes | np.ndarray) -> bytes:
    """Keep the bytes if any reader would get the same pixels from them; else make a JPEG."""
    pixels = decode_image(source, size)
    if isinstance(source, bytes):
        image = Image.open(io.BytesIO(source))
        if image.format in ("JPEG", "PNG") and (image.mode, image.size) == ("RGB", (size, size)):
            with suppress(Exception):  # Broken EXIF is dropped by encoding again.
                if image.getexif().get(ExifTags.Base.Orientation, 1) == 1:
                    return source
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()


def write_records(
    path: Path, images: Iterable[tuple[int, bytes]], with_header: bool
) -> tuple[int, list[int]]:
    """Write (label, image) pairs, grouped by label, and their `.idx`; labels are renumbered.

    Returns the number of images and the labels met. The header and identity records hold keys as
    float32, so they must be left out where those would be rounded.
    """
    classes: list[int] = []
    starts: list[int] = []
    key = 0
    with open(path, "wb") as records, open(path.with_suffix(".idx"), "wb") as index:

        def append(label: int | tuple[int, int], image: bytes = b"") -> None:
            nonlocal key
            index.write(b"%d\t%d\n" % (key, records.tell()))
            records.write(encode_record(key, label, image))
            key += 1

        if with_header:
            append((0, 0))  # Filled in at the end, when the counts are known.
        for label, image in images:
            if not classes or label != classes[-1]:
                classes.append(label)
                starts.append(key)
            append(len(classes) - 1, image)
        end = key
        if with_header:
            for keys in pairwise([*starts, end]):
                append(keys)
            records.seek(0)
            records.write(encode_record(0, (end, key)))
    return end - with_header, classes
