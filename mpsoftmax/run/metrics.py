"""Writes a run's metrics as JSON Lines, as TensorBoard events and as a plot."""

import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from tensorboard.summary import Writer

from mpsoftmax.run import folder as names


class Metrics:
    """The plot shows `loss`, and beside it every metric whose name starts with `score`."""

    def __init__(self, folder: Path, score: str) -> None:
        self._folder, self._score = folder, score
        self._lines = (folder / names.METRICS).open("a", encoding="utf-8", buffering=1)
        self._events = Writer(str(folder / names.EVENTS))
        self._series: dict[str, dict[int, float]] = defaultdict(dict)

    def write(self, step: int, values: dict[str, float]) -> None:
        print(json.dumps({"step": step, **values}), file=self._lines)
        for name, value in values.items():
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
        self._lines.close()
        self._events.close()
