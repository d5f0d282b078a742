"""Scan a folder per person."""

import os
from collections.abc import Iterator
from itertools import filterfalse
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import name_array
from mpsoftmax.face.data.decode import has_image_suffix
from mpsoftmax.face.data.files import Strings
from mpsoftmax.face.data.scan import Scan, Watch
from mpsoftmax.run.bars import progress_bar

# What macOS, Synology, Windows and Linux leave in folders, hidden files included.
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def scan_folders(root: Path, watch: Watch, needs_labels: bool = True) -> Scan:
    """Unless it `needs_labels`, images outside any person's folder get the empty label."""
    people: list[str] = []
    counts: list[int] = []
    empty: list[str] = []
    strays: list[str] = []
    nested: list[str] = []

    def images_in(folder: str) -> Iterator[str]:
        for entry in _entries(os.path.join(root, folder), watch):
            name = f"{folder}/{entry.name}"
            if entry.is_dir():
                yield from images_in(name)
            elif has_image_suffix(name):
                yield name
            else:
                strays.append(name)

    def all_images() -> Iterator[str]:
        top = _entries(str(root), watch)
        files = [entry.name for entry in top if not entry.is_dir()]
        loose = [] if needs_labels else list(filter(has_image_suffix, files))
        strays.extend(name for name in files if needs_labels or not has_image_suffix(name))
        if loose:
            people.append("")
            counts.append(len(loose))
            yield from loose
        with progress_bar("scanning", len(top), "folder") as bar:
            for person in (entry.name for entry in top if entry.is_dir()):
                paths = list(images_in(person))
                (people if paths else empty).append(person)
                if paths:
                    counts.append(len(paths))
                    if all(path.count("/") > 1 for path in paths):
                        nested.append(person)
                yield from paths
                bar.update()

    paths = Strings.join(all_images())
    if not people:
        lacks = "folders of images, one for each person" if needs_labels else "images"
        raise ValueError(f"{root} has no .rec file and no {lacks}")
    if nested == people and len(people) == 1:
        raise ValueError(f"{root} has only one folder of images: give {root / people[0]} instead")
    oddities = {
        "files skipped as not being a person's image": strays,
        "folders skipped for holding no images": empty,
        "folders whose subfolders were all taken as one person": nested,
    }
    notes = [f"{what}: {len(at)}, such as {at[0]}" for what, at in oddities.items() if at]
    labels = np.repeat(np.arange(len(people), dtype=np.int32), counts)
    return Scan("folders", labels, name_array(people), paths.ends, paths.text, notes)


def _entries(folder: str, watch: Watch) -> list[os.DirEntry[str]]:
    watch.add(folder)
    with os.scandir(folder) as entries:
        wanted = [entry for entry in entries if not entry.name.startswith(_LITTER)]
    return sorted(filterfalse(_leads_back, wanted), key=lambda entry: entry.name)


def _leads_back(entry: os.DirEntry[str]) -> bool:
    """Whether this is a link to a folder that is being read, which would never end."""
    if not (entry.is_symlink() and entry.is_dir()):
        return False
    link = Path(entry.path)
    return any(link.samefile(parent) for parent in link.parents)
