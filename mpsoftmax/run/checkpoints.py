"""A run's checkpoints: a folder for each, which gets its name only once it is whole."""

import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mpsoftmax.core import checkpoint
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.run import folder, migrations
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.folder import CHECKPOINT_NAMES, CHECKPOINTS, UNFINISHED
from mpsoftmax.run.job import Job

_KIND = "run"


def stored(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run / CHECKPOINTS).glob(CHECKPOINT_NAMES))


def describe(path: Path) -> tuple[dict[str, Any], ClassNames | None]:
    """A checkpoint's values, and whose its head's rows are."""
    values = checkpoint.Checkpoint(path, _KIND).values
    if "class_names" not in values:
        return values, migrations.class_names_of(path)
    return values, values["class_names"] and ClassNames(**values["class_names"])


class Checkpoints:
    """Every process calls each method. `values` is the loop's own state, as JSON."""

    def __init__(self, run: Path, job: Job, devices: Devices) -> None:
        self._run, self._devices = run, devices
        self._keep, self._learner = job.config.keep_checkpoints, job.learner
        self._class_names = job.plan.class_names
        self.newest: Path | None = None

    def advice(self) -> str:
        if self.newest is None:
            return "there is no checkpoint yet"
        return f"--resume {self._run} goes on from {self.newest.name}"

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Names `path` in a failed write's error, which names nothing, and says how to go on."""
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write {path}: {error.strerror or error}; {self.advice()}"
            ) from error

    def save(self, step: int, values: dict[str, Any]) -> None:
        final, team = self._run / CHECKPOINTS / f"step-{step:09}", self._devices.team
        values = {**values, "class_names": self._class_names and vars(self._class_names)}
        with self.writing(final):
            if final == self.newest:  # The learner has not moved since.
                checkpoint.save(final, _KIND, {}, values, team)
            else:
                self._save_new(final, values)

    def _save_new(self, final: Path, values: dict[str, Any]) -> None:
        unfinished = final.with_suffix(UNFINISHED)
        try:
            self._learner.save(unfinished)
            checkpoint.save(unfinished, _KIND, {}, values, self._devices.team)
        except BaseException:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise
        self._devices.on_first(partial(self._commit, unfinished, final))
        self.newest = final

    def _commit(self, unfinished: Path, final: Path) -> None:
        checkpoint.sync(unfinished)
        unfinished.rename(final)
        checkpoint.sync(final.parent)
        self._tidy()

    def _tidy(self) -> None:
        """Also finishes what a killed process had begun."""
        folder.remove(self._run, folder.NO_CHECKPOINT_YET)
        unfinished = sorted((self._run / CHECKPOINTS).glob(CHECKPOINT_NAMES + UNFINISHED))
        for old in (*unfinished, *stored(self._run)[: -self._keep]):
            folder.remove_checkpoint(old)

    def load(
        self, accept: Callable[[dict[str, Any], ClassNames | None], dict[str, Any]]
    ) -> dict[str, Any] | None:
        """What `accept` makes of the newest whole checkpoint's values, or None if there is none.

        `accept` may refuse them before anything is loaded. Damaged ones are named and set aside.
        """
        team, damage = self._devices.team, {}
        for path in reversed(self._devices.from_first(stored(self._run))):
            try:
                description = raise_on_all_ranks(team, partial(describe, path))
            except ValueError as error:
                damage[path] = error
                continue
            values = raise_on_all_ranks(team, partial(accept, *description))
            try:
                self._learner.load(path)
            except ValueError as error:
                damage[path] = error
                continue
            for damaged, cause in damage.items():
                aside = damaged.with_suffix(f".damaged-{secrets.token_hex(2)}")
                self._devices.on_first(partial(damaged.rename, aside))
                self._devices.say(f"Cannot use {damaged.name}, now {aside.name}: {cause}")
            self.newest = path
            self._devices.on_first(self._tidy)
            return values
        if damage:
            raise ValueError(f"no checkpoint of {self._run} loads: {next(iter(damage.values()))}")
        return None
