"""Writes a run's metrics as JSON Lines, as TensorBoard events and as a plot."""

import json
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tensorboard.summary import Writer

from mpsoftmax.run import folder as names
from mpsoftmax.run.files import write_text


class Metrics:
    """The plot shows `loss`, and beside it every metric whose name starts with `score`.

    A resumed run keeps the lines up to `step`, its checkpoint's, since it repeats the later steps.
    """

    def __init__(self, folder: Path, score: str, step: int) -> None:
        self._folder, self._score, file = folder, score, folder / names.METRICS
        rows = [row for row in _read(file) if row["step"] <= step] if step else []
        write_text(file, "".join(json.dumps(row) + "\n" for row in rows))
        shutil.rmtree(folder / names.EVENTS, ignore_errors=True)
        self._lines = file.open("a", encoding="utf-8", buffering=1)
        self._events = Writer(str(folder / names.EVENTS))
        self._series: dict[str, dict[int, float]] = defaultdict(dict)
        for row in rows:
            self._add(row.pop("step"), row)

    def write(self, step: int, values: Mapping[str, float | str]) -> None:
        try:
            print(json.dumps({"step": step, **values}), file=self._lines)
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._lines.name) from None
        self._add(step, values)

    def _add(self, step: int, values: Mapping[str, float | str]) -> None:
        for name, value in values.items():
            if not isinstance(value, str):
                self._events.add_scalar(name, value, step)
                self._series[name][step] = value

    def plot(self) -> None:
        scores = [name for name in self._series if name.startswith(self._score)]
        panels = {"loss": ["loss"], self._score: scores} if scores else {"loss": ["loss"]}
        figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
        for position, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), position, xlabel="step", ylabel=title)
            axes.grid(alpha=0.3)
            for name in curves:
                series = self._series[name]
                label = name.rpartition("/")[2].replace("$", r"\$")
                axes.plot(list(series), list(series.values()), marker=".", label=label)
            if len(curves) > 1:
                axes.legend()
        figure.savefig(self._folder / names.PLOT, dpi=110)

    def close(self) -> None:
        with suppress(OSError):  # `write` has reported it.
            self._lines.close()
        self._events.close()


def _read(file: Path) -> Iterator[dict[str, Any]]:
    """Without the line that a crash has cut short."""
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)
