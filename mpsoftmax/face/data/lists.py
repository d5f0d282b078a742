"""Scan a list of images: im2rec's `.lst`, InsightFace's `.lst`, or LFW's list of people."""

import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import renumber
from mpsoftmax.face.data.decode import SUFFIXES
from mpsoftmax.face.data.files import ImageFiles, Strings
from mpsoftmax.face.data.scan import Scan, Watch, progress_bar
from mpsoftmax.face.data.text import read_rows, whole_number

Rows = Iterator[tuple[int, list[str]]]

_is_number = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?").fullmatch
_is_absolute = re.compile(r"/|[A-Za-z]:/").match
_MOST_IMAGES_OF_A_PERSON = 9999  # LFW numbers them with four digits.
_MOST_HEADINGS = 10
_PROBES = 32


def scan_list(path: Path, watch: Watch) -> Scan:
    watch.add(path)
    rows = read_rows(path)
    totals: list[tuple[int, list[str]]] = []
    notes: list[str] = []
    for line, fields in islice(rows, _MOST_HEADINGS + 1):
        numbers = [bool(_is_number(field)) for field in fields]
        data = chain([(line, fields)], rows)
        if numbers == [True]:
            totals.append((line, fields))
            continue
        if any(x.lower().endswith(SUFFIXES) for x in fields) or (numbers[0] and len(fields) > 2):
            scan = _scan_images(path, data)
        elif numbers == [False, True]:
            scan = _scan_people(path, chain(totals, data))
        else:
            notes.append(f"line {line} was skipped as a heading: {_quote(fields)}")
            continue
        return replace(scan, notes=notes + scan.notes)
    raise ValueError(f"{path} is not a list of images: no image is named in its first lines")


def _quote(fields: list[str]) -> str:
    return repr(", ".join(fields)[:200])


def _scan_images(path: Path, rows: Rows) -> Scan:
    labels, hashes = array("q"), array("q")
    unaligned = 0

    def paths() -> Iterator[str]:
        nonlocal unaligned
        with progress_bar("scanning", None, "line") as bar:
            for line, fields in rows:
                try:
                    name, label, aligned = _parse_image_row(fields)
                except ValueError as error:
                    raise ValueError(f"{path}, line {line}: {error}") from None
                labels.append(label)
                hashes.append(hash(name))
                unaligned += not aligned
                bar.update()
                yield name

    names = Strings.join(paths())
    oddities = {
        "images marked as not aligned, which are used whole": unaligned,
        "lines that repeat an earlier line's image": len(hashes) - len(np.unique(hashes)),
    }
    notes = [f"{what}: {count}" for what, count in oddities.items() if count]
    return Scan("list", *renumber(np.asarray(labels)), names.ends, names.text, notes)


def _parse_image_row(fields: list[str]) -> tuple[str, int, bool]:
    """Return (path, label, aligned). Where the path stands tells the two forms apart."""
    words = [place for place, field in enumerate(fields) if not _is_number(field)]
    if len(fields) >= 3 and words == [len(fields) - 1]:
        name, label, aligned = fields[-1], fields[1], True
    elif len(fields) >= 3 and words == [1]:
        name, label, aligned = fields[1], fields[2], whole_number(fields[0]) != 0
    else:
        raise ValueError(f"expected index, label, path or aligned, path, label: {_quote(fields)}")
    if "\n" in name or "\r" in name or "\0" in name:
        raise ValueError(f"{_quote([name])} is not a path; is a quotation mark left open?")
    return name.replace("\\", "/"), whole_number(label), aligned


def _scan_people(path: Path, rows: Rows) -> Scan:
    counts: dict[str, int] = {}
    promised = None
    for line, fields in rows:
        try:
            if len(fields) == 1 and _is_number(fields[0]):  # How many people follow.
                promised = len(counts) + whole_number(fields[0])
                continue
            count = whole_number(fields[1]) if len(fields) == 2 else 0
            if not 1 <= count <= _MOST_IMAGES_OF_A_PERSON:
                raise ValueError(
                    f"expected a name and 1 to {_MOST_IMAGES_OF_A_PERSON} images: {_quote(fields)}"
                )
            if fields[0] in counts:
                raise ValueError(f"{fields[0]} is listed twice")
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        counts[fields[0]] = count
    agrees = promised in (None, len(counts))
    notes = [] if agrees else [f"the list announces {promised} people but names {len(counts)}"]
    names = Strings.join(
        f"{name}/{name}_{number:04}.jpg"
        for name, count in counts.items()
        for number in range(1, count + 1)
    )
    labels = np.repeat(list(counts), list(counts.values()))
    return Scan("people", *renumber(labels), names.ends, names.text, notes)


def locate_images(
    path: Path, paths: Strings, folder: Path | None, flag: str = "--images"
) -> ImageFiles:
    """Find where a list's paths start: in `folder`, else beside the list or one folder down.

    Absolute paths from another machine lose as little of their common start as it takes.
    Errors name `flag` as the way to give `folder`.
    """
    places = np.unique(np.linspace(0, len(paths.ends) - 1, _PROBES).astype(int))
    probes = [paths[place] for place in places]
    prefixes, first = [""], probes[0]
    if _is_absolute(first):
        starts = (first[: end + 1] for end, letter in enumerate(first) if letter == "/")
        prefixes += [start for start in starts if all(x.startswith(start) for x in probes)]

    def holds_images(root: Path, prefix: str) -> bool:
        return any(os.path.isfile(root / probe.removeprefix(prefix)) for probe in probes)

    base = folder or path.parent
    for prefix in prefixes:
        if holds_images(base, prefix):
            return ImageFiles(str(base), paths, prefix)
    below = [] if folder else sorted(child for child in base.iterdir() if child.is_dir())
    for prefix in prefixes:
        roots = [root for root in below if holds_images(root, prefix)]
        if len(roots) > 1:
            raise ValueError(
                f"the images of {path} may be in {roots[0]} or {roots[1]}; choose with {flag}"
            )
        if roots:
            return ImageFiles(str(roots[0]), paths, prefix)
    raise ValueError(
        f"the images of {path}, such as {probes[0]}, are not in {base}; "
        f"give their folder with {flag}"
    )
