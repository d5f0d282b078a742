"""The training loop: the same for every job, in both frameworks, and in every process of a run."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from typing import Any

from tqdm.contrib.logging import logging_redirect_tqdm

from mpsoftmax.run import folder, settings, start
from mpsoftmax.run.bars import progress_bar
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.files import write_text
from mpsoftmax.run.job import Job, Outcome, describe_scores
from mpsoftmax.run.metrics import Metrics
from mpsoftmax.run.signals import Stopped, StopRequest, handling
from mpsoftmax.run.space import memory_used

PLOT_SECONDS = 30


def train(
    make_job: Callable[[Any, Devices], Job], request: start.Request, devices: Devices
) -> dict[str, Any] | Stopped:
    """Runs the job and returns its summary. The first process writes the run's folder."""
    started = time.perf_counter()
    job = make_job(request.config, devices)
    with ExitStack() as stack:
        loop = _Loop(job, devices, start.begin(job, request, devices, stack), started)
        return loop.run(stack)


class _Loop:
    def __init__(self, job: Job, devices: Devices, begun: start.Start, started: float) -> None:
        self.job, self.plan, self.config, self.devices = job, job.plan, job.config, devices
        self.output, self.checkpoints, self.progress, self.fixed, self.rescoring = begun
        self.started = started - self.progress.seconds
        self.leads = devices.rank == 0
        self.metrics: Metrics | None = None
        self.figures: Mapping[str, float] = {}  # Of the last step that was read.
        self.plotted = -float("inf")
        # Steps whose outcome has not been read. One stays queued, so the devices never idle.
        self.queued: list[tuple[int, Callable[[], Outcome]]] = []

    def run(self, stack: ExitStack) -> dict[str, Any] | Stopped:
        progress, stop = self.progress, StopRequest()
        stack.enter_context(handling(stop))
        if self.leads:
            metrics = Metrics(self.output, self.plan.score, progress.step, self.checkpoints.writing)
            self.metrics = stack.enter_context(closing(metrics))
        if progress.step == 0:
            self._show_scores()
            self._save_if_best()
        elif self.rescoring:
            self._evaluate()
        elif progress.evaluated == progress.step:
            self._save_models()  # The run may have died between its checkpoint and these.
        stack.enter_context(logging_redirect_tqdm())
        style = {"initial": progress.step, "unit_scale": False, "delay": 0, "leave": True}
        with progress_bar(
            "training", self.plan.steps, "step", disable=not self.leads, **style
        ) as self.bar:
            if number := self._steps(stop):
                self._save()
                if progress.evaluated < progress.step:
                    self._save_model(folder.LAST)
                return Stopped(number, f"stopped and saved; {self.checkpoints.advice()}")
            if progress.loss_first is None:
                raise FloatingPointError("every step of the run was skipped as not finite")
            if progress.evaluated < progress.step:
                self._evaluate()
        return self._finish()

    def _steps(self, stop: StopRequest) -> int:
        """Returns the signal that ended them early, or 0."""
        progress, config = self.progress, self.config
        self.timed = progress.step, time.perf_counter()
        with closing(self.job.batches(progress.step)) as steps:
            for batches in steps:
                lr = self.job.learning_rate(
                    progress.step, [*progress.earlier_scores, progress.scores]
                )
                if lr is None:
                    break
                progress.step += 1
                self.queued.append((progress.step, self.job.learner.step(batches, lr)))
                self.bar.update()
                self._settle(leave=1)

                step, last = progress.step, progress.step == self.plan.steps
                number = 0 if last else max(self.devices.team.allgather(stop.signal))
                evaluating = progress.passed(self.plan.evaluate_every, progress.evaluated)
                saving = progress.passed(config.checkpoint_every, progress.saved)
                logging = config.logs(step) or evaluating or last
                if logging or saving or number or progress.skipped_in_a_row:
                    self._settle()
                if logging or saving or number:
                    self._log(lr, self._speed(), write=logging)
                    # After a skipped step the weights are suspect, so saving waits for a good one.
                    if (evaluating or saving) and not progress.skipped_in_a_row:
                        (self._evaluate if evaluating else self._save)()
                    self.timed = step, time.perf_counter()
                if number:
                    return number
        self._settle()
        return 0

    def _settle(self, leave: int = 0) -> None:
        while len(self.queued) > leave:
            step, wait = self.queued.pop(0)
            outcome = wait()
            self.progress.count(outcome)
            self.figures = outcome.figures if outcome.skipped is None else {}
            if outcome.skipped is None:
                continue
            self.devices.say(f"Step {step} skipped: not finite in {outcome.skipped}")
            if self.metrics is not None:
                self.metrics.write(step, {"skipped": outcome.skipped})
            if (count := self.progress.skipped_in_a_row) >= self.config.max_skipped:
                raise FloatingPointError(
                    f"steps {step - count + 1} to {step} were all skipped, the last as not finite "
                    f"in {outcome.skipped}; try a lower lr, a warmup or clip_norm; "
                    f"{self.checkpoints.advice()}"
                )

    def _speed(self) -> float:
        elapsed = time.perf_counter() - self.timed[1]
        self.progress.step_seconds += elapsed
        return (self.progress.step - self.timed[0]) * self.plan.units_per_step / elapsed

    def _log(self, lr: float, speed: float, write: bool) -> None:
        step, unit = self.progress.step, self.plan.unit
        loss = self.progress.take_loss() if write else None
        if loss is not None and self.metrics is not None:
            self.bar.set_postfix_str(f"loss {loss:.3f}, {speed:,.0f} {unit}/s", refresh=False)
            values = {"epoch": step / self.plan.steps_per_epoch, "loss": loss, "lr": lr}
            usage = {f"{unit}_per_second": speed, "memory_gib": memory_used(self.devices) / 2**30}
            self.metrics.write(step, {**values, **self.figures, **usage})

    def _evaluate(self) -> None:
        """The checkpoint comes before the models, so that `best` is never ahead of the scores."""
        progress = self.progress
        progress.evaluated = progress.step
        if scores := self.devices.from_first(self.job.evaluate()):
            progress.scores[progress.step] = scores
        self._show_scores()
        self._save()
        self._save_models()
        if self.metrics is not None and time.monotonic() > self.plotted + PLOT_SECONDS:
            self.metrics.plot(self.best_step)
            self.plotted = time.monotonic()

    def _show_scores(self) -> None:
        step = self.progress.step
        if self.metrics is not None and (scores := self.progress.scores.get(step)):
            self.metrics.write(step, scores)
            self.devices.say(f"Step {step}: {describe_scores(scores)}")

    def _save(self) -> None:
        progress = self.progress
        progress.saved, progress.seconds = progress.step, time.perf_counter() - self.started
        self.checkpoints.save(progress.step, {"fixed": self.fixed, "progress": progress.to_json()})

    @property
    def best_step(self) -> int | None:
        return self.progress.best_step(self.plan.higher_is_better)

    def _save_models(self) -> None:
        self._save_model(folder.LAST)
        self._save_if_best()

    def _save_if_best(self) -> None:
        if self.best_step == self.progress.step:
            self._save_model(folder.BEST)
        elif self.best_step is None and self.progress.earlier_scores and self.leads:
            with self.checkpoints.writing(best := self.output / folder.BEST):
                folder.remove_model(best)  # The run no longer validates, and has kept a copy.

    def _save_model(self, name: str) -> None:
        model, on_first = self.output / name, self.devices.on_first
        with self.checkpoints.writing(model), ExitStack() as replacing:
            draft = on_first(lambda: replacing.enter_context(folder.replacing_model(model)))
            self.job.save_trunk(draft)
            self.job.learner.head.save(draft / folder.HEAD)
            if names := self.plan.class_names:
                on_first(lambda: names.save(draft / folder.LABEL_MAP))
            if self.progress.step == 0 and not self.plan.head_starts_trained:
                on_first((draft / folder.UNTRAINED_HEAD).touch)
            on_first(replacing.close)

    def _finish(self) -> dict[str, Any]:
        progress, devices, plan = self.progress, self.devices, self.plan
        summary = {
            "format_version": settings.FORMAT_VERSION,
            **self.job.finish(self.output, progress.scores, self.best_step),
            "best_step": self.best_step,
            "loss_first": progress.loss_first,
            "loss_last": progress.loss_last,
            "steps": progress.step,
            "skipped_steps": progress.skipped,
            "framework": devices.framework,
            "engine": self.job.learner.head.engine,
            "devices": devices.total,
            "device_type": "gpu" if devices.on_gpu else "cpu",
            f"{plan.unit}_per_second": progress.step * plan.units_per_step / progress.step_seconds,
            "seconds": time.perf_counter() - self.started,
            "output": str(self.output),
        }
        if self.metrics is not None:
            self.metrics.plot(self.best_step)
            with self.checkpoints.writing(self.output / folder.SUMMARY):
                write_text(self.output / folder.SUMMARY, json.dumps(summary, indent=2) + "\n")
        return devices.from_first(summary)
