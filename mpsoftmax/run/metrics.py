"""Writes a run's metrics as JSON Lines, as TensorBoard events and as a plot."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from mpsoftmax.run import folder as names
from mpsoftmax.run.files import replacing, write_text


class Metrics:
    """The plot shows `loss`, `lr`, and under the title `score` every metric named `SCORE/SET`.

    A resumed run keeps the lines up to `step`, its checkpoint's, since it repeats the later steps.
    Each write happens inside `writing(path)`, which explains a failure.
    """

    def __init__(
        self,
        folder: Path,
        score: str,
        step: int,
        writing: Callable[[Path], AbstractContextManager[None]],
    ) -> None:
        self._folder, self._score, self._writing = folder, score, writing
        file, events = folder / names.METRICS, folder / names.EVENTS
        rows = [row for row in _read(file) if row["step"] <= step] if step else []
        with writing(file):
            write_text(file, "".join(json.dumps(row) + "\n" for row in rows))
            self._lines = file.open("a", encoding="utf-8", buffering=1)
        with writing(events):
            events.mkdir(exist_ok=True)
            names.remove(events, names.EVENT_FILES)
            self._events = (events / names.EVENT_FILES.replace("*", str(time.time_ns()))).open("wb")
        self._emit(file_version="brain.Event:2")
        self._series: dict[str, dict[int, float]] = defaultdict(dict)
        for row in rows:
            self._add(row.pop("step"), row)

    def write(self, step: int, values: Mapping[str, float | str]) -> None:
        with self._writing(Path(self._lines.name)):
            print(json.dumps({"step": step, **values}), file=self._lines)
        self._add(step, values)

    def _add(self, step: int, values: Mapping[str, float | str]) -> None:
        for name, value in values.items():
            if not isinstance(value, str):
                self._emit(step=step, summary=scalar_pb(name, value))
                self._series[name][step] = value

    def _emit(self, **fields: Any) -> None:
        """TensorBoard's own `Writer` writes from a thread, whose failures cannot be caught."""
        event = Event(wall_time=time.time(), **fields)
        with self._writing(Path(self._events.name)):
            RecordWriter(self._events).write(event.SerializeToString())
            self._events.flush()

    def plot(self, best_step: int | None) -> None:
        scores = [name for name in self._series if "/" in name or name == f"train_{self._score}"]
        every = {"loss": ["loss"], self._score: scores, "learning rate": ["lr"]}
        panels = {title: curves for title, curves in every.items() if curves}
        figure = Figure(figsize=(5 * len(panels), 4), layout="constrained")
        for position, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), position, xlabel="step", ylabel=title)
            axes.grid(alpha=0.3)
            for name in curves:
                series, label = self._series[name], name.replace("$", r"\$")
                style = "o-" if "/" in name else ".-" if len(series) < 50 else "-"
                axes.plot(list(series), list(series.values()), style, label=label)
            if best_step is not None:
                axes.axvline(best_step, color="grey", linestyle="--", label=f"best: {best_step:,}")
            if curves is scores:
                axes.legend(fontsize="small")
        with self._writing(file := self._folder / names.PLOT), replacing(file) as partial:
            figure.savefig(partial, dpi=110, format="png")

    def close(self) -> None:
        for stream in (self._lines, self._events):
            with suppress(OSError):  # `write` has reported it.
                stream.close()


def _read(file: Path) -> Iterator[dict[str, Any]]:
    """Without the line that a crash has cut short."""
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):
            yield json.loads(line)
