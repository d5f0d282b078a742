"""The checkpoint format: safetensors files of row ranges, and a JSON manifest.

docs/saving.md describes it. A save writes files under new names and then replaces the
manifest in one rename, so at every moment the directory holds one whole checkpoint.
"""

from __future__ import annotations

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from mpsoftmax.core.json_file import read_json
from mpsoftmax.core.partition import as_slice, overlap
from mpsoftmax.core.team import Alone, Team, raise_on_all_ranks

FORMAT_VERSION = 1
# Saving and loading hold about one file in memory at a time.
FILE_BYTES = 2**26

PathLike = str | os.PathLike[str]
Chunks = Iterable[tuple[range, np.ndarray]]


class Table(NamedTuple):
    """An array that is stored by ranges of rows, and the ranges that this process writes."""

    shape: tuple[int, ...]
    chunks: Chunks

    @classmethod
    def whole(cls, array: np.ndarray) -> Table:
        return cls(array.shape, [(range(len(array)), array)])


def save(
    directory: PathLike, kind: str, tables: Mapping[str, Table],
    values: Mapping[str, Any] | None = None, team: Team | None = None,
) -> None:  # fmt: skip
    """Write `<kind>.json` and its files. Every process calls this; rank 0's `values` are kept."""
    folder, team = Path(directory), team or Alone()
    stem = f"{kind}-{team.allgather(secrets.token_hex(4))[0]}"
    mine = f"{stem}-{team.rank}"

    def commit(files: list[dict[str, Any]]) -> None:
        manifest = {
            "format_version": FORMAT_VERSION,
            "shapes": {name: list(shape) for part in shapes for name, shape in part.items()},
            "values": dict(values or {}),
            "files": files,
        }
        manifest["crc32"] = _checksum(manifest)
        _write_durably(folder / f"{stem}.tmp", json.dumps(manifest, indent=1).encode())
        sync(folder)
        os.replace(folder / f"{stem}.tmp", folder / f"{kind}.json")
        sync(folder)
        for path in files_of(folder, kind):
            if not path.name.startswith((stem, f"{kind}.json")):
                path.unlink()

    shapes = team.allgather({name: table.shape for name, table in tables.items()})
    try:
        written = raise_on_all_ranks(team, lambda: _write_files(folder, mine, tables))
    except BaseException:
        # A full disk stays full unless the unfinished files go.
        for path in folder.glob(f"{mine}-*.safetensors"):
            path.unlink()
        raise
    files = [entry for entries in team.allgather(written) for entry in entries]
    raise_on_all_ranks(team, lambda: commit(files) if team.rank == 0 else None)


def files_of(folder: Path, kind: str) -> list[Path]:
    """The manifest, and all else that saves of this kind have written into `folder`."""
    ours = re.compile(rf"{kind}(\.json|-[0-9a-f]{{8}}(-\d+-\d+\.safetensors|\.tmp))")
    return sorted(path for path in folder.glob(f"{kind}*") if ours.fullmatch(path.name))


def _checksum(manifest: dict[str, Any]) -> int:
    """Of all the manifest's other keys, however an editor has spaced or ordered them."""
    rest = json.loads(json.dumps({key: manifest[key] for key in manifest if key != "crc32"}))
    return zlib.crc32(json.dumps(rest, sort_keys=True).encode())


def _write_files(folder: Path, stem: str, tables: Mapping[str, Table]) -> list[dict[str, Any]]:
    folder.mkdir(parents=True, exist_ok=True)
    entries: list[dict[str, Any]] = []
    for contents in _pack(tables):
        data = safetensors.numpy.save({name: array for name, (_, array) in contents.items()})
        file = f"{stem}-{len(entries)}.safetensors"
        _write_durably(folder / file, data)
        ranges = {name: [rows.start, rows.stop] for name, (rows, _) in contents.items()}
        entries.append({"file": file, "crc32": zlib.crc32(data), "rows": ranges})
    return entries


def _pack(tables: Mapping[str, Table]) -> Iterator[dict[str, tuple[range, np.ndarray]]]:
    """Group the chunks into files, so that small tables share one."""
    contents: dict[str, tuple[range, np.ndarray]] = {}
    for name, table in tables.items():
        for rows, array in table.chunks:
            held = sum(a.nbytes for _, a in contents.values())
            if name in contents or (contents and held + array.nbytes > FILE_BYTES):
                yield contents
                contents = {}
            contents[name] = (rows, np.ascontiguousarray(array))
    if contents:
        yield contents


def _write_durably(path: Path, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _File(NamedTuple):
    path: Path
    crc32: int
    rows: dict[str, range]


class Checkpoint:
    """A stored checkpoint. Anything missing or damaged raises a ValueError that names it."""

    def __init__(self, directory: PathLike, kind: str) -> None:
        self.path = Path(directory) / f"{kind}.json"
        if not self.path.is_file():
            raise ValueError(f"{directory} holds no {kind} checkpoint: {self.path.name} is missing")
        self._last: tuple[Path, dict[str, np.ndarray]] | None = None
        try:
            manifest = read_json(self.path)
            version = manifest["format_version"]
            if version == FORMAT_VERSION:
                self._parse(manifest)
        except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"{self.path} is damaged: {error}") from error
        if version != FORMAT_VERSION:
            raise ValueError(
                f"{self.path} has format version {version!r}, and this mpsoftmax reads version "
                f"{FORMAT_VERSION}: upgrade mpsoftmax"
            )

    def _parse(self, manifest: dict[str, Any]) -> None:
        if manifest["crc32"] != _checksum(manifest):
            raise ValueError("its contents do not match its checksum")
        self.shapes = {name: tuple(map(int, shape)) for name, shape in manifest["shapes"].items()}
        self.values: dict[str, Any] = dict(manifest["values"])
        self._files = []
        for entry in manifest["files"]:
            if Path(entry["file"]).name != entry["file"]:
                raise ValueError(f"{entry['file']} is not a file of this directory")
            rows = {name: range(start, stop) for name, (start, stop) in entry["rows"].items()}
            self._files.append(_File(self.path.with_name(entry["file"]), entry["crc32"], rows))
        for name, shape in self.shapes.items():
            ranges = [file.rows[name] for file in self._files if name in file.rows]
            starts, stops = sorted(r.start for r in ranges), sorted(r.stop for r in ranges)
            if [*starts, shape[0]] != [0, *stops]:
                raise ValueError(f"its files do not cover each of {name}'s {shape[0]} rows once")

    def verify(self, wanted: Iterable[tuple[str, range]] | None = None) -> None:
        """Check the files that hold these tables' rows, or all files."""
        needed = self._files if wanted is None else [f for w in wanted for f in self._holding(*w)]
        for file in {file.path: file for file in needed}.values():
            self._load(file)

    def read(self, name: str, rows: range) -> Iterator[tuple[range, np.ndarray]]:
        """The stored part of these rows, a file at a time."""
        for file in self._holding(name, rows):
            common = overlap(file.rows[name], rows)
            yield common, self._load(file)[name][as_slice(common, file.rows[name].start)]

    def whole(self, name: str) -> np.ndarray:
        files = sorted((f for f in self._files if name in f.rows), key=lambda f: f.rows[name].start)
        return np.concatenate([self._load(file)[name] for file in files])

    def _holding(self, name: str, rows: range) -> list[_File]:
        return [f for f in self._files if name in f.rows and overlap(f.rows[name], rows)]

    def _load(self, file: _File) -> dict[str, np.ndarray]:
        if self._last is None or self._last[0] != file.path:
            self._last = None
            if not file.path.is_file():
                raise ValueError(f"{file.path} is missing from the checkpoint")
            data = file.path.read_bytes()
            if zlib.crc32(data) != file.crc32:
                raise ValueError(f"{file.path} is damaged: its checksum is not the manifest's")
            arrays = safetensors.numpy.load(data)
            for name, rows in file.rows.items():
                shape = (len(rows), *self.shapes.get(name, ())[1:])
                if name not in arrays or arrays[name].shape != shape:
                    raise ValueError(
                        f"{self.path} is damaged: {file.path.name} has no {shape} {name}"
                    )
            self._last = (file.path, arrays)
        return self._last[1]
