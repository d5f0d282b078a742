"""A trainer's checkpoint as one file, since Gluon's `CheckpointHandler` removes it as one."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mpsoftmax.core.checkpoint import files_of, sync

SUFFIX = ".states"


def wants_file(path: Path, kind: str) -> bool:
    """A directory of that name gives way only if it holds nothing but such a checkpoint."""
    return path.suffix == SUFFIX and (
        not path.is_dir() or set(path.iterdir()) == set(files_of(path, kind))
    )


@contextmanager
def packed(path: Path, kind: str) -> Iterator[Path]:
    """A directory to save to, which then replaces `path` as an uncompressed zip file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as scratch:
        yield (folder := Path(scratch))
        with zipfile.ZipFile(folder / "packed", "w") as archive:
            for member in files_of(folder, kind):
                archive.write(member, member.name)
        sync(folder / "packed")
        if path.is_dir():
            path.rename(folder / "earlier")
        os.replace(folder / "packed", path)


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """The directory itself, or one that holds the file's contents for a while."""
    if not path.is_file():
        yield path
        return
    with TemporaryDirectory(suffix=f"-{path.name}") as scratch:
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > path.stat().st_size:
                    raise zipfile.BadZipFile("it is compressed")
                archive.extractall(scratch)
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path} is damaged, or not a ShardedTrainer's: {error}") from error
        yield Path(scratch)
