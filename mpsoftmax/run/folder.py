"""The run's folder: what is in it, and the rule that an earlier run is never lost unasked."""

import itertools
import shutil
from pathlib import Path

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVENTS = "tensorboard"
PLOT = "curves.png"
SUMMARY = "summary.json"
BEST = "best"
LAST = "last"
_ENTRIES = (CONFIG, METRICS, EVENTS, PLOT, SUMMARY, BEST, LAST)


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
            "choose another --output, or pass --overwrite to replace it"
        )


def create(output: str | None, name: str, overwrite: bool) -> Path:
    """Makes `output`, or the first free one of runs/NAME, runs/NAME-2, and so on."""
    if output is None:
        return _create_numbered(name)
    check_free(output, overwrite)
    folder = Path(output).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    for entry in (folder / name for name in _ENTRIES):  # The user's other files stay.
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)
    return folder


def _create_numbered(name: str) -> Path:
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        folder = Path("runs", name if number == 1 else f"{name}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder
