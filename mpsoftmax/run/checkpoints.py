"""A run's checkpoints: a folder for each, which gets its name only once it is whole."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mpsoftmax.core import checkpoint
from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.folder import CHECKPOINT_NAMES, CHECKPOINTS, remove
from mpsoftmax.run.job import Learner

_KIND = "run"
_UNFINISHED = ".partial"


def stored(run: Path) -> list[Path]:
    """Oldest first."""
    return sorted((run / CHECKPOINTS).glob(CHECKPOINT_NAMES))


class Checkpoints:
    """Every process calls each method. `values` is the loop's own state, as JSON."""

    def __init__(self, run: Path, keep: int, learner: Learner, devices: Devices) -> None:
        self._run, self._keep, self._learner, self._devices = run, keep, learner, devices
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
        with self.writing(final):
            if final == self.newest:  # The learner has not moved since.
                checkpoint.save(final, _KIND, {}, values, team)
            else:
                self._save_new(final, values)

    def _save_new(self, final: Path, values: dict[str, Any]) -> None:
        unfinished = final.with_suffix(_UNFINISHED)
        self._devices.on_first(self._remove_unfinished)
        try:
            self._learner.save(unfinished)
            checkpoint.save(unfinished, _KIND, {}, values, self._devices.team)
        except OSError:
            shutil.rmtree(unfinished, ignore_errors=True)
            raise
        self._devices.on_first(partial(self._commit, unfinished, final))
        self.newest = final

    def _commit(self, unfinished: Path, final: Path) -> None:
        _sync(unfinished)
        unfinished.rename(final)
        _sync(final.parent)
        for old in stored(self._run)[: -self._keep]:
            old.rename(old.with_suffix(_UNFINISHED))  # So that no half of it keeps the name.
        self._remove_unfinished()

    def _remove_unfinished(self) -> None:
        remove(self._run / CHECKPOINTS, CHECKPOINT_NAMES + _UNFINISHED)

    def load(self, check: Callable[[dict[str, Any]], None]) -> dict[str, Any] | None:
        """The newest whole checkpoint's values, or None if there is none at all.

        `check` may refuse them before anything is loaded. Damaged ones are named and set aside.
        """
        team, damage = self._devices.team, {}
        for path in reversed(self._devices.from_first(stored(self._run))):
            try:
                values = raise_on_all_ranks(
                    team, partial(checkpoint.Checkpoint, path, _KIND)
                ).values
            except ValueError as error:
                damage[path] = error
                continue
            check(values)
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
            return values
        if damage:
            raise ValueError(f"no checkpoint of {self._run} loads: {next(iter(damage.values()))}")
        return None


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
