"""What one pass over a data set finds, and the cache that saves a second pass."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import name_array
from mpsoftmax.face.data.files import Strings

CACHE_VERSION = 4
# Smaller data sets scan in a moment, so they leave nothing behind.
CACHE_FROM = 50_000

logger = logging.getLogger(__name__)


@dataclass
class Scan:
    format: str
    labels: np.ndarray
    classes: np.ndarray
    places: np.ndarray  # Each record's offset, or where each path ends in `text`.
    text: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint8))
    notes: list[str] = field(default_factory=list)
    landmarks: np.ndarray = field(default_factory=lambda: np.empty(0))  # Only to align by.


_ARRAYS = ("labels", "places", "text", "landmarks")


class Watch:
    """The files and folders that a scan depends on. Add each before reading it."""

    def __init__(self) -> None:
        self.paths: list[str] = []
        self.state = hashlib.sha256()

    def add(self, path: str | Path) -> None:
        self.paths.append(str(path))
        try:
            status = os.stat(path)
            self.state.update(b"%d %d," % (status.st_size, status.st_mtime_ns))
        except FileNotFoundError:
            self.state.update(b"absent,")


def cached_scan(path: Path, scanner: Callable[[Watch], Scan], options: object = None) -> Scan:
    """Scan `path`, or map the arrays of an earlier scan if nothing it read has changed.

    `options` is whatever else decides the scanner's result.
    """
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    key = hashlib.sha256(os.fsencode(f"{path} {options!r}")).hexdigest()[:32]
    entry = Path(home, "mpsoftmax", f"scans-{CACHE_VERSION}", key)
    try:
        return _load(entry)
    except (OSError, ValueError, KeyError, EOFError):
        shutil.rmtree(entry, ignore_errors=True)
    watch = Watch()
    scan = scanner(watch)
    if len(scan.labels) >= CACHE_FROM:
        try:
            _store(entry, scan, watch)
        except OSError as error:
            if not entry.exists():  # Otherwise another rank stored it first.
                logger.warning("cannot cache the scan of %s (%s); set XDG_CACHE_HOME", path, error)
    return scan


def _load(entry: Path) -> Scan:
    def array(name: str) -> np.ndarray:
        return np.asarray(np.load(entry / f"{name}.npy", mmap_mode="r", allow_pickle=False))

    manifest = json.loads((entry / "scan.json").read_bytes())
    watched, watch = Strings(array("watched_text"), array("watched_ends")), Watch()
    for index in range(len(watched.ends)):
        watch.add(watched[index])
    if watch.state.hexdigest() != manifest["state"]:
        raise ValueError("the data has changed")
    arrays = {name: array(name) for name in _ARRAYS}
    classes = name_array(manifest["names"]) if "names" in manifest else array("classes")
    return Scan(manifest["format"], classes=classes, notes=manifest["notes"], **arrays)


def _store(entry: Path, scan: Scan, watch: Watch) -> None:
    watched = Strings.join(watch.paths)
    arrays = {name: getattr(scan, name) for name in _ARRAYS}
    arrays.update(watched_text=watched.text, watched_ends=watched.ends)
    manifest = {"format": scan.format, "notes": scan.notes, "state": watch.state.hexdigest()}
    if scan.classes.dtype == object:
        manifest["names"] = scan.classes.tolist()
    else:
        arrays["classes"] = scan.classes
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
        draft = Path(scratch, "entry")
        draft.mkdir()
        for name, array in arrays.items():
            with open(draft / f"{name}.npy", "wb") as file:
                np.save(file, array)
                file.flush()
                os.fsync(file.fileno())  # After a crash, zeros would pass for labels.
        (draft / "scan.json").write_text(json.dumps(manifest), encoding="utf-8")
        draft.rename(entry)
