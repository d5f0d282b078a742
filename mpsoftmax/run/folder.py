"""The run's folder: what is in it, and the rule that an earlier run is never lost unasked."""

import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVENTS = "tensorboard"
PLOT = "curves.png"
SUMMARY = "summary.json"
BEST = "best"
LAST = "last"
CHECKPOINTS = "checkpoints"
_ENTRIES = (CHECKPOINTS, CONFIG, METRICS, EVENTS, PLOT, SUMMARY, BEST, LAST)


def check_free(output: str | None, overwrite: bool) -> None:
    """Raises if a run in `output` would replace something."""
    if output is None:
        return
    folder = Path(output).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"the output folder {folder} is a file")
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not overwrite:
        raise ValueError(
            f"{folder} already holds a run ({', '.join(taken)}); "
            "pass --resume to go on or --overwrite to replace it, or choose another --output"
        )


def check_nothing_saved(folder: Path) -> None:
    if saved := [name for name in (BEST, LAST) if (folder / name).exists()]:
        raise ValueError(
            f"{folder} has no checkpoint to resume from, and starting again would replace its "
            f"{' and '.join(saved)} model: pass --overwrite for that"
        )


def create(output: str | None, name: str) -> Path:
    """Makes `output`, or the first free one of runs/NAME, runs/NAME-2, and so on."""
    if output is not None:
        Path(output).expanduser().mkdir(parents=True, exist_ok=True)
        return Path(output).expanduser()
    Path("runs").mkdir(exist_ok=True)
    for folder in (_numbered(name, number) for number in itertools.count(1)):
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def latest(name: str) -> Path:
    """The one of runs/NAME, runs/NAME-2 and so on that started last, or else runs/NAME."""
    configs = Path("runs").glob(f"*/{CONFIG}")
    ours = [
        file for file in configs if re.fullmatch(rf"{re.escape(name)}(-\d+)?", file.parent.name)
    ]
    return max(ours, key=os.path.getmtime).parent if ours else _numbered(name, 1)


def _numbered(name: str, number: int) -> Path:
    return Path("runs", name if number == 1 else f"{name}-{number}")


def clear(folder: Path, overwrite: bool) -> None:
    """Removes an earlier run. The user's other files stay."""
    check_free(str(folder), overwrite)
    for entry in (folder / name for name in _ENTRIES):
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps a second run out, on file systems that can lock a folder."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another process is still training in {folder}") from None
        yield
    finally:
        os.close(descriptor)
