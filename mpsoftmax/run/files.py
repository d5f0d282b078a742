"""Writing files so that a crash leaves the old content or the new, never a part."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpsoftmax.core.checkpoint import sync

# Endings of the hidden folder in which `replacing_all` works: while it writes, and while it moves.
_DRAFT, _READY = "draft", "ready"


def refuse_own_input(inputs: Iterable[Path], replaced: Iterable[Path], remedy: str) -> None:
    """Raises if the command would replace a file that it reads, under whichever name."""
    doomed = {os.path.realpath(path) for path in replaced if path.exists()}
    for file in inputs:
        if os.path.realpath(file) in doomed:
            raise ValueError(f"{file} is this command's input, and would be replaced: {remedy}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write to, and moves that file to `path` once it is safely on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    except OSError as error:
        if error.errno is not None:  # A failed write does not say which file it was.
            error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, "utf-8")


@contextmanager
def replacing_all(folder: Path, main: str, old: Iterable[Path]) -> Iterator[Path]:
    """Gives an empty folder to write to, and then puts its files in place of the `old` in `folder`.

    Readers need the file `main`. It is away for the few renames that the change takes, so old files
    are never read with new ones. The next call removes whatever a killed one has left.
    """
    draft, ready = (_scratch(folder, main, ending) for ending in (_DRAFT, _READY))
    draft.mkdir(parents=True, exist_ok=True)
    with locked(draft, f"another process is writing {folder / main}"):
        try:
            shutil.rmtree(draft / "new", ignore_errors=True)
            (draft / "new").mkdir()
            yield draft / "new"
            names = _synced_files(draft / "new", folder)
        except BaseException as error:
            shutil.rmtree(draft, ignore_errors=True)
            if isinstance(error, OSError) and error.errno is not None:
                error.filename = error.filename or str(folder / main)
            raise
        shutil.rmtree(ready, ignore_errors=True)
        draft.rename(ready)
        # Deleting a large file takes long, so the old ones are only set aside for now.
        stale = (path for path in old if path.relative_to(folder) not in names)
        for number, path in enumerate([folder / main, *stale]):
            if path.is_file():
                shutil.move(path, ready / f"old-{number}")
        for name in sorted(names, key=lambda name: name == Path(main)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.move(ready / "new" / name, folder / name)
        for parent in {(folder / name).parent for name in names}:
            sync(parent)
        shutil.rmtree(ready)


def existing(folder: Path, main: str, files: Iterable[Path]) -> Path | None:
    """The first of `files` that is there, unless they are half of what a killed command wrote."""
    if (_scratch(folder, main, _READY) / "new" / main).exists() and not (folder / main).exists():
        return None
    return next((file for file in files if file.exists()), None)


def remove_drafts(folder: Path, main: str) -> None:
    for ending in (_DRAFT, _READY):
        shutil.rmtree(_scratch(folder, main, ending), ignore_errors=True)


def _scratch(folder: Path, main: str, ending: str) -> Path:
    return folder / f".{Path(main).name}.{ending}"


def _synced_files(draft: Path, folder: Path) -> set[Path]:
    names = {path.relative_to(draft) for path in draft.rglob("*") if path.is_file()}
    for name in names:
        if (folder / name).is_dir():
            raise ValueError(f"cannot write the file {folder / name}, since it is a folder")
        sync(draft / name)
    return names


@contextmanager
def locked(folder: Path, refusal: str) -> Iterator[None]:
    """Keeps a second process out, on file systems that can lock a folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(refusal) from None
        yield
    finally:
        os.close(descriptor)
