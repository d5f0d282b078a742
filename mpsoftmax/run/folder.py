"""The run's folder: what is in it, and the rule that an earlier run is never lost unasked."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from mpsoftmax.core.checkpoint import files_of
from mpsoftmax.run import files

CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
EVENTS = "tensorboard"
PLOT = "curves.png"
SUMMARY = "summary.json"
HOLDOUT = "holdout.csv"
BEST = "best"
LAST = "last"
CHECKPOINTS = "checkpoints"
# In a model's folder, and in a checkpoint.
HEAD = "head"
TRUNK = "model.safetensors"
LABEL_MAP = "labels.json"
UNTRAINED_HEAD = f"{HEAD}/untrained"  # Marks the random one that a fine-tuned run began with.

# Other programs use these folders' names too, so only what matches these patterns is ours.
CHECKPOINT_NAMES = "step-" + "[0-9]" * 9
UNFINISHED = ".partial"
EVENT_FILES = "events.out.tfevents.*.mpsoftmax"
# Marks a run whose only model is the one that it began with, so that starting again loses nothing.
NO_CHECKPOINT_YET = f"{CHECKPOINTS}/none-yet"
_EARLIER_BEST = "best-until-step-"
_MODELS = (BEST, LAST, f"{_EARLIER_BEST}[0-9]*")
_STEPS = [f"{CHECKPOINTS}/{CHECKPOINT_NAMES}{end}" for end in ("", UNFINISHED, ".damaged-????")]
_LOGS = (f"{EVENTS}/{EVENT_FILES}", METRICS, PLOT, SUMMARY, HOLDOUT, NO_CHECKPOINT_YET)
_HEAD_MANIFEST = f"{HEAD}/head.json"
_KINDS_IN_CHECKPOINT = ("run", "trunk", "devices", "head", "trainer", "optimizer")


def check_free(output: str | None, overwrite: bool, resume: bool = False) -> None:
    """Raises if a run in `output` would replace something, or could not write there."""
    if output is None:
        return
    folder = Path(output).expanduser()
    for path in (folder, *(folder / name for name in (CHECKPOINTS, EVENTS, BEST, LAST))):
        if os.path.lexists(path) and not path.is_dir():
            what = "a file" if path.exists() else f"a link to {path.readlink()}, which is missing"
            raise ValueError(f"the output folder {path} is {what}")
    taken = [path.relative_to(folder) for path in _own(folder)]
    if not taken or overwrite:
        return
    if not _is_run(folder):
        names = ", ".join(map(str, taken[:6]))
        raise ValueError(
            f"{folder} already holds a run of another program, or files with our names "
            f"({names}); choose another --output, or pass --overwrite to replace them"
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


def _own(folder: Path) -> list[Path]:
    models = (file for model in _matching(folder, _MODELS) for file in _model_files(model))
    return [*_matching(folder, _STEPS), *models, *_matching(folder, (*_LOGS, CONFIG))]


def _model_files(model: Path) -> list[Path]:
    plain = _matching(model, (TRUNK, LABEL_MAP, UNTRAINED_HEAD, f"{HEAD}/{LABEL_MAP}"))
    return [*plain, *files_of(model, "lstm"), *files_of(model / HEAD, "head")]


def _checkpoint_files(step: Path) -> list[Path]:
    places = (step, *(path for path in step.glob("*") if not path.is_symlink()))
    stored = (files_of(place, kind) for place in places for kind in _KINDS_IN_CHECKPOINT)
    plain = _matching(step, (TRUNK, f".{TRUNK}.partial", LABEL_MAP))
    return [*plain, *itertools.chain(*stored)]


def saved_files(folder: Path) -> list[Path]:
    """Those of the run's checkpoints and models, which later ones replace."""
    in_steps = (file for step in _matching(folder, _STEPS) for file in _checkpoint_files(step))
    models = (file for model in _matching(folder, (BEST, LAST)) for file in _model_files(model))
    return [*in_steps, *models]


def check_inputs_stay(folder: Path, inputs: Iterable[Path]) -> None:
    """Raises if a new run in `folder` would remove a file that it starts from."""
    # A run's own config comes back with the same keys. A user's would lose its comments.
    replaced = [path for path in _own(folder) if path != folder / CONFIG or not _is_run(folder)]
    files.refuse_own_input(inputs, [*replaced, *saved_files(folder)], "choose another --output")


def check_nothing_saved(folder: Path) -> None:
    trained = (LAST,) if (folder / NO_CHECKPOINT_YET).exists() else (BEST, LAST)
    if saved := [name for name in trained if _model_files(folder / name)]:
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
    """Removes what an earlier run wrote. Other files stay, and so do links to folders.

    So does the config, until the new one replaces it: a half removed run is still known as a run.
    """
    check_free(str(folder), overwrite, resume)
    for step in _matching(folder, reversed(_STEPS)):  # Unfinished ones first, to free their names.
        remove_checkpoint(step)
    for model in _matching(folder, _MODELS):
        remove_model(model)
    remove(folder, *_LOGS)


def remove(folder: Path, *patterns: str) -> None:
    for file in _matching(folder, patterns):
        file.unlink()


def remove_checkpoint(step: Path) -> None:
    """Other people's files in it end up in `step-N.others`."""
    if step.is_symlink() or not step.is_dir():
        return step.unlink()
    if not step.suffix:  # So that no half of it keeps the name.
        step = step.rename(step.with_suffix(UNFINISHED))
    for file in _checkpoint_files(step):
        file.unlink()
    _remove_if_empty(*step.iterdir(), step)
    if step.exists():
        step.rename(_new_folder(step.with_suffix(".others")))


def remove_model(model: Path) -> None:
    for file in _model_files(model):
        file.unlink()
    files.remove_drafts(model, _HEAD_MANIFEST)
    _remove_if_empty(model / HEAD, model)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):  # It holds the user's files, or is a link.
            folder.rmdir()


def replacing_model(model: Path) -> AbstractContextManager[Path]:
    """Gives a folder to write to. No head ever stands beside another step's trunk."""
    return files.replacing_all(model, _HEAD_MANIFEST, _model_files(model))


def keep_best(folder: Path, step: int) -> Path | None:
    """Copies the best model to a name that later ones do not replace, and returns that."""
    if not (best := _model_files(folder / BEST)):
        return None
    kept = _new_folder(folder / f"{_EARLIER_BEST}{step}")
    with replacing_model(kept) as draft:
        (draft / HEAD).mkdir()
        for file in best:
            shutil.copyfile(file, draft / file.relative_to(folder / BEST))
    return kept


def locked(folder: Path) -> AbstractContextManager[None]:
    return files.locked(folder, f"another process is still training in {folder}")
