"""The run's folder: what is in it, and the rule that an earlier run is never lost unasked."""

import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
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

# Other programs use these folders' names too, so only what matches these patterns is ours.
CHECKPOINT_NAMES = "step-" + "[0-9]" * 9
EVENT_FILES = "events.out.tfevents.*.mpsoftmax"
_MODEL_FILES = (
    "model.safetensors",
    "labels.json",
    "lstm.json",
    "lstm-*.safetensors",
    "head/head.json",
    "head/head-*.safetensors",
)
_EARLIER_BEST = "best-until-step-"
# The config comes last, so that a run that is half removed is still known as a run.
_OWN = (
    *(f"{CHECKPOINTS}/{CHECKPOINT_NAMES}{suffix}" for suffix in ("", ".partial", ".damaged-*")),
    *(f"{model}/{file}" for model in (BEST, LAST, f"{_EARLIER_BEST}*") for file in _MODEL_FILES),
    f"{EVENTS}/{EVENT_FILES}",
    METRICS,
    PLOT,
    SUMMARY,
    CONFIG,
)


def check_free(output: str | None, overwrite: bool, resume: bool = False) -> None:
    """Raises if a run in `output` would replace something, or could not write there."""
    if output is None:
        return
    folder = Path(output).expanduser()
    for path in (folder, *(folder / name for name in (CHECKPOINTS, EVENTS, BEST, LAST))):
        if os.path.lexists(path) and not path.is_dir():
            what = "a file" if path.exists() else f"a link to {path.readlink()}, which is missing"
            raise ValueError(f"the output folder {path} is {what}")
    taken = [path.relative_to(folder) for path in _matching(folder, _OWN)]
    if not taken or overwrite:
        return
    if not _is_run(folder):
        files = ", ".join(map(str, taken[:6]))
        raise ValueError(
            f"{folder} already holds a run of another program, or files with our names "
            f"({files}); choose another --output, or pass --overwrite to replace them"
        )
    if not resume:
        entries = ", ".join(dict.fromkeys(path.parts[0] for path in taken))
        raise ValueError(
            f"{folder} already holds a run ({entries}); "
            "pass --resume to go on or --overwrite to replace it, or choose another --output"
        )


def _is_run(folder: Path) -> bool:
    """Whether it has one of our checkpoints, or a config with keys that only we write together."""
    if _matching(folder / CHECKPOINTS, [f"{CHECKPOINT_NAMES}/run.json"]):
        return True
    config = folder / CONFIG
    text = config.read_text("utf-8-sig", "replace") if config.is_file() else ""
    return {"format_version", "output", "max_skipped"} <= set(re.findall(r"(\w+):", text))


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))]


def check_nothing_saved(folder: Path) -> None:
    if saved := [name for name in (BEST, LAST) if _matching(folder / name, _MODEL_FILES)]:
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
    return _new_folder(Path("runs", name))


def _new_folder(wanted: Path) -> Path:
    for number in itertools.count(1):
        folder = wanted if number == 1 else wanted.with_name(f"{wanted.name}-{number}")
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
    return max(ours, key=os.path.getmtime).parent if ours else Path("runs", name)


def clear(folder: Path, overwrite: bool, resume: bool = False) -> None:
    """Removes what an earlier run wrote. Other files stay, and so do links to folders."""
    check_free(str(folder), overwrite, resume)
    for model in _matching(folder, (BEST, LAST, f"{_EARLIER_BEST}*")):
        remove_model(model)
    remove(folder, *_OWN)


def remove(folder: Path, *patterns: str) -> None:
    for path in _matching(folder, patterns):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def remove_model(model: Path) -> None:
    remove(model, *_MODEL_FILES)
    for emptied in (model / "head", model):
        with suppress(OSError):  # It holds the user's files, or is a link.
            emptied.rmdir()


def keep_best(folder: Path, step: int) -> Path | None:
    """Copies the best model to a name that later ones do not replace, and returns that."""
    if not _matching(folder / BEST, _MODEL_FILES):
        return None
    kept = _new_folder(folder / f"{_EARLIER_BEST}{step}")
    return shutil.copytree(folder / BEST, kept, dirs_exist_ok=True)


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
