"""Open a data set in whichever format it has."""

import os
from pathlib import Path

from mpsoftmax.face.data.dataset import Dataset, Images
from mpsoftmax.face.data.files import ImageFiles, Strings
from mpsoftmax.face.data.folders import scan_folders
from mpsoftmax.face.data.lists import locate_images, scan_list
from mpsoftmax.face.data.recordio import RecordImages
from mpsoftmax.face.data.records import check_property, scan_records
from mpsoftmax.face.data.scan import cached_scan

_LIST_SUFFIXES = (".lst", ".txt", ".tsv", ".csv")


def open_dataset(path: str | os.PathLike, images: str | os.PathLike | None = None) -> Dataset:
    """Open a `.rec`, a folder that holds one, a list of images, or a folder per person.

    `images` is the folder that a list's paths start from, if it is not beside the list.
    """
    source = _find_source(_absolute(path))
    is_list = source.suffix.lower() in _LIST_SUFFIXES and not source.is_dir()
    if images is not None and not is_list:
        raise ValueError(f"--images goes with a list of images, which {source} is not")
    store: Images
    if source.is_dir():
        scan = cached_scan(source, scan_folders)
        store = ImageFiles(str(source), Strings(scan.text, scan.places))
    elif is_list:
        scan = cached_scan(source, scan_list)
        folder = None if images is None else _absolute(images)
        store = locate_images(source, Strings(scan.text, scan.places), folder)
    elif source.suffix.lower() == ".rec":
        scan = cached_scan(source, scan_records)
        check_property(source, scan.classes)
        store = RecordImages(str(source), scan.places)
    else:
        raise ValueError(f"{source} is not a folder, a .rec or a list ({' '.join(_LIST_SUFFIXES)})")
    notes, classes = list(scan.notes), scan.classes
    if classes.dtype.kind == "i" and classes[-1] >= len(classes):
        notes.append(
            f"labels from {classes[0]} to {classes[-1]} were renumbered 0 to {len(classes) - 1}"
        )
    return Dataset(store, scan.labels, classes, scan.format, tuple(notes))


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
