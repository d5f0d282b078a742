"""Open a data set in whichever format it has."""

import os
import re
from contextlib import suppress
from pathlib import Path

from mpsoftmax.face.data.align import AlignedImages
from mpsoftmax.face.data.dataset import Dataset, Images
from mpsoftmax.face.data.files import ImageFiles, Strings, locate_images
from mpsoftmax.face.data.folders import scan_folders
from mpsoftmax.face.data.listed_records import listed_records
from mpsoftmax.face.data.lists import ListOptions, scan_list
from mpsoftmax.face.data.recordio import RecordImages
from mpsoftmax.face.data.records import check_property, scan_records
from mpsoftmax.face.data.scan import cached_scan
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.folder import LABEL_MAP

_TEXT_SUFFIXES = (".lst", ".txt", ".tsv", ".csv")


def open_dataset(
    path: str | os.PathLike,
    images: str | os.PathLike | None = None,
    *,
    path_column: str | int | None = None,
    label_column: str | int | None = None,
    needs_labels: bool = True,
    align: bool = False,
) -> Dataset:
    """Open a `.rec`, a folder that holds one, a list of images, or a folder per person.

    `images` is the folder that a list's paths start from, if it is not beside the list. A list's
    columns may be named by heading, or by number from 1. Unless it `needs_labels`, a flat folder
    or a list of bare file names opens too, and its images have the empty label. With `align`,
    each face is cropped by the list's five landmarks.
    """
    source = _find_source(_absolute(path))
    is_list = not source.is_dir() and source.suffix.lower() != ".rec"
    flags = {"--images": images, "--path-column": path_column, "--label-column": label_column}
    for flag, value in (flags | {"--align": align or None}).items():
        if value is not None and not is_list:
            raise ValueError(f"{flag} goes with a list of images, which {source} is not")
    store: Images
    if source.is_dir():
        scan = cached_scan(
            source, lambda watch: scan_folders(source, watch, needs_labels), needs_labels
        )
        store = ImageFiles(str(source), Strings(scan.text, scan.places))
    elif not is_list:
        scan = cached_scan(source, lambda watch: scan_records(source, watch))
        check_property(source, scan.classes)
        store = RecordImages(str(source), scan.places)
    elif source.suffix.lower() not in _TEXT_SUFFIXES and _is_binary(source):
        raise ValueError(f"{source} is not a folder, a .rec or a list of images in plain text")
    else:
        folder = None if images is None else _absolute(images)
        options = ListOptions(folder, path_column, label_column, needs_labels, align)
        scan = cached_scan(source, lambda watch: scan_list(source, watch, options), options)
        paths = Strings(scan.text, scan.places)
        store = listed_records(source, paths, folder) or locate_images(source, paths, folder)
        store = AlignedImages(store, scan.landmarks) if align else store
    notes, classes = list(scan.notes), scan.classes
    if classes.dtype.kind == "i" and classes[-1] >= len(classes):
        notes.append(
            f"labels from {classes[0]} to {classes[-1]} were renumbered 0 to {len(classes) - 1}"
        )
    return Dataset(store, scan.labels, classes, scan.format, tuple(notes))


def class_names(dataset: Dataset) -> ClassNames:
    """Every packed set has people 0, 1, 2 and so on, so only `pack`'s map tells two sets apart."""
    classes = dataset.classes.tolist()
    # A list of records has labels of its own.
    numbered = dataset.format != "list" and classes[-1] == len(classes) - 1
    if numbered and isinstance(dataset.images, RecordImages):
        with suppress(OSError, ValueError):  # Another program packed it.
            file = Path(dataset.images.path).with_name(LABEL_MAP)
            return ClassNames(classes, ClassNames.read(file, len(classes)).classes)
    return ClassNames(classes)


def people_of(dataset: Dataset) -> list[str]:
    """What the user calls each class."""
    return class_names(dataset).people


def _is_binary(path: Path) -> bool:
    """Judged by its start, since an archive of a data set is too big to try as text."""
    with open(path, "rb") as file:
        start = file.read(4096)
    is_utf16 = start.startswith((b"\xff\xfe", b"\xfe\xff"))
    return not is_utf16 and bool(re.search(rb"\x00{3}|[\x01-\x08]", start))


def _absolute(path: str | os.PathLike) -> Path:
    return Path(path).expanduser().absolute()


def _find_source(path: Path) -> Path:
    if path.suffix == ".idx":
        path = path.with_suffix(".rec")
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    if not path.is_dir():
        return path
    if (path / "train.rec").is_file():
        return path / "train.rec"
    records = sorted(file for file in path.glob("[!.]*.rec") if file.is_file())
    if len(records) > 1:
        raise ValueError(f"{path} holds both {records[0].name} and {records[1].name}: name one")
    return records[0] if records else path
