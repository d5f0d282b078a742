"""The training loop: the same in both frameworks, and in every process of a run."""

import json
import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.inputs import Feed, open_scorers, open_training_set
from mpsoftmax.face.training.learner import make_learner
from mpsoftmax.face.trunks.model import Embed, Model, random_model
from mpsoftmax.face.trunks.store import load_model, replacing, save_model
from mpsoftmax.run import folder, settings
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.metrics import Metrics

HEAD = "head"
LABEL_MAP = "labels.json"


def train(config: FaceConfig, name: str, overwrite: bool, devices: Devices) -> Any:
    """Runs the job. The first process writes the run's folder and returns its summary."""
    return _Run(config, devices).train(name, overwrite)


def _first_model(config: FaceConfig) -> tuple[Model, FaceConfig]:
    """The trunk to start from. A trained one brings its own architecture."""
    if config.init is None:
        return random_model(config.trunk_spec(), config.seed), config
    model = load_model(Path(config.init).expanduser())
    spec = model.spec
    return model, replace(
        config, trunk=spec.name, embedding_size=spec.embedding_size, image_size=spec.image_size
    )


class _Run:
    """Everything that can refuse the input does so before the run's folder is touched."""

    def __init__(self, config: FaceConfig, devices: Devices) -> None:
        self.started = time.perf_counter()
        model, self.config = _first_model(config)
        self.devices, self.leads = devices, devices.rank == 0
        self.dataset = open_training_set(self.config)
        for note in self.dataset.notes:
            devices.say(note)
        self.feed = Feed(self.dataset, self.config, devices)
        self.steps = config.total_steps(self.feed.loader.steps_per_epoch)
        self.scorers = open_scorers(self.config) if self.leads else {}
        self.learner = make_learner(model, self.dataset.num_classes, self.config, devices)
        self.losses: list[float] = []
        self.accuracies: dict[int, dict[str, float]] = {}  # By step, then by set.
        self.metrics: Metrics | None = None

    def train(self, name: str, overwrite: bool) -> dict[str, Any] | None:
        self._announce()
        before = self._score(self.learner.snapshot()[1]) if self.scorers else {}
        created = folder.create(self.config.output, name, overwrite) if self.leads else None
        self.output: Path = self.devices.from_first(created)
        with ExitStack() as stack:
            if self.leads:
                self._write_config()
                self.metrics = stack.enter_context(closing(Metrics(self.output, "accuracy")))
                self._record_scores(0, before)
            stack.enter_context(logging_redirect_tqdm())
            bar = stack.enter_context(tqdm(total=self.steps, unit="step", disable=not self.leads))
            seconds = self._loop(bar)
        if not self.leads:
            return None
        summary = self._summary(seconds)
        (self.output / folder.SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
        return summary

    def _loop(self, bar: tqdm) -> float:
        """Returns the seconds spent on steps, without verifying and saving."""
        config, seconds = self.config, 0.0
        logged_step, logged_time = 0, time.perf_counter()
        with closing(self.feed.steps(0, self.steps)) as steps:
            for step, batches in enumerate(steps, 1):
                lr = config.learning_rate(step - 1, self.steps)
                self.learner.step(batches, lr)
                bar.update()
                saving = step % config.verify_every == 0 or step == self.steps
                if not (saving or step == 1 or step % config.log_every == 0):
                    continue
                loss = self._take_loss(logged_step + 1, step)
                elapsed = time.perf_counter() - logged_time
                seconds += elapsed
                speed = self._images(step - logged_step) / elapsed
                bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} images/s", refresh=False)
                if self.metrics is not None:
                    epoch = step * config.accumulate / self.feed.loader.steps_per_epoch
                    values = {"epoch": epoch, "loss": loss, "lr": lr, "images_per_second": speed}
                    self.metrics.write(step, values)
                if saving:
                    self._verify_and_save(step)
                logged_step, logged_time = step, time.perf_counter()
        return seconds

    def _take_loss(self, first: int, last: int) -> float:
        loss = self.learner.take_loss()
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss became {loss} in steps {first} to {last}; "
                "try a lower lr, a warmup or clip_norm"
            )
        self.losses.append(loss)
        return loss

    def _verify_and_save(self, step: int) -> None:
        last = self.output / folder.LAST
        if self.metrics is not None:
            model, embed = self.learner.snapshot()
            self._record_scores(step, self._score(embed))
            save_model(model, last)
            with replacing(last / LABEL_MAP) as partial:
                self.dataset.save_label_map(partial)
            if self._best_step() == step:
                save_model(model, self.output / folder.BEST)
            self.metrics.plot()
        self.learner.head.save(last / HEAD)

    def _score(self, embed: Embed) -> dict[str, float]:
        return {name: scorer(embed) for name, scorer in self.scorers.items()}

    def _record_scores(self, step: int, scores: dict[str, float]) -> None:
        if scores and self.metrics is not None:
            self.accuracies[step] = scores
            self.metrics.write(step, {f"accuracy/{name}": value for name, value in scores.items()})
            shown = ", ".join(f"{value:.4f} on {name}" for name, value in scores.items())
            self.devices.say(f"Step {step}: accuracy {shown}")

    def _accuracy(self, step: int | None) -> float | None:
        """On the first verification set."""
        return next(iter(self.accuracies[step].values())) if step in self.accuracies else None

    def _best_step(self) -> int | None:
        trained = [step for step in self.accuracies if step > 0]
        return max(reversed(trained), key=lambda step: self._accuracy(step) or 0, default=None)

    def _images(self, steps: int) -> int:
        return steps * self.feed.batch_size * self.config.accumulate

    def _announce(self) -> None:
        config, devices = self.config, self.devices
        self.devices.say(
            f"Training {config.trunk} with {config.loss} on {len(self.dataset):,} images of "
            f"{self.dataset.num_classes:,} people: {self.steps:,} steps of {self._images(1):,} "
            f"images, {devices.framework} on {devices.total} × {'GPU' if devices.on_gpu else 'CPU'}"
            f", {self.learner.precision}, {self.learner.head.engine} head."
        )

    def _write_config(self) -> None:
        resolved = replace(
            self.config,
            output=str(self.output),
            framework=self.devices.framework,
            gpus=self.devices.count,
            cpu=not self.devices.on_gpu,
            precision=self.learner.precision,
            batch_size=self.feed.batch_size,
        )
        (self.output / folder.CONFIG).write_text(settings.dump(resolved), "utf-8")

    def _summary(self, step_seconds: float) -> dict[str, Any]:
        return {
            "format_version": settings.FORMAT_VERSION,
            "accuracy_before": self._accuracy(0),
            "accuracy": self._accuracy(self.steps),
            "accuracy_best": self._accuracy(self._best_step()),
            "best_step": self._best_step(),
            "accuracies": self.accuracies.get(self.steps, {}),
            "loss_first": self.losses[0],
            "loss_last": self.losses[-1],
            "steps": self.steps,
            "images": len(self.dataset),
            "classes": self.dataset.num_classes,
            "damaged_images": len(self.feed.loader.damaged),
            "framework": self.devices.framework,
            "engine": self.learner.head.engine,
            "devices": self.devices.total,
            "device_type": "gpu" if self.devices.on_gpu else "cpu",
            "images_per_second": self._images(self.steps) / step_seconds,
            "seconds": time.perf_counter() - self.started,
            "output": str(self.output),
        }
