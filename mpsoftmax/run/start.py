"""Begins a run or takes one up again. Whatever can refuse does so before its folder changes."""

from contextlib import ExitStack
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mpsoftmax.core.team import raise_on_all_ranks
from mpsoftmax.run import folder, migrations, settings
from mpsoftmax.run.checkpoints import Checkpoints, stored
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.config import RunConfig
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.files import replacing, write_text
from mpsoftmax.run.job import Job
from mpsoftmax.run.progress import Progress

# The place in the data and the optimizer's state mean something else if one of these changes.
_FIXED_KEYS = ("seed", "batch_size", "accumulate", "optimizer", "momentum", "weight_decay")


class Request(NamedTuple):
    config: Any
    file: Path  # The config's. It names a folder under runs/, if the config names none.
    overwrite: bool
    resume: bool
    notes: tuple[str, ...] = ()
    # The keys that `RunConfig.resumed` has cleared. The stored config keeps their values.
    cleared: tuple[tuple[str, Any], ...] = ()


class Start(NamedTuple):
    output: Path
    checkpoints: Checkpoints
    progress: Progress
    fixed: dict[str, Any]
    # Whether the checkpoint is still to be scored on validation data that has changed.
    rescoring: bool


def begin(job: Job, request: Request, devices: Devices, stack: ExitStack) -> Start:
    """The folder stays locked until `stack` closes."""
    config, plan, learner = job.config, job.plan, job.learner
    fixed = {key: getattr(config, key) for key in _FIXED_KEYS}
    fixed = {"framework": devices.framework, **fixed, **plan.fixed}
    _check_processes(job, fixed, devices)
    devices.say(
        f"Training {plan.description}: {plan.steps:,} steps of {plan.units_per_step:,} "
        f"{plan.unit}, {devices.framework} on {devices.total} × "
        f"{'GPU' if devices.on_gpu else 'CPU'}, {learner.precision}, {learner.head.engine} head."
    )
    progress = Progress(
        validation_checksum=plan.validation_checksum, starts_trained=plan.starts_trained
    )
    resuming = devices.from_first(request.resume and bool(stored(Path(config.output))))
    for note in (*request.notes, *plan.notes, *(() if resuming else plan.origin)):
        devices.say(note)
    if plan.evaluates_untrained and not resuming and (scores := devices.from_first(job.evaluate())):
        progress.scores[0] = scores

    def claim() -> Path:
        output = folder.create(config.output, request.file.stem)
        stack.enter_context(folder.locked(output))
        if (output / folder.CHECKPOINTS).is_symlink():  # Another run may link to the same place.
            stack.enter_context(folder.locked(output / folder.CHECKPOINTS))
        if request.resume and not resuming:
            folder.check_nothing_saved(output)
            devices.say(f"{output} has no checkpoint yet: starting from step 0.")
        if not resuming:
            folder.check_inputs_stay(output, (request.file, *plan.first_weights))
            folder.clear(output, request.overwrite, request.resume)
            if progress.best_step(plan.higher_is_better) == 0:
                write_text(output / folder.NO_CHECKPOINT_YET, "")
        return output

    output = devices.on_first(claim)
    checkpoints = Checkpoints(output, job, devices)
    rescoring = False
    if resuming and (values := checkpoints.load(partial(_resumable, output, job, fixed))):
        progress = Progress.from_json(values["progress"])
        devices.say(f"Resuming {output} after step {progress.step:,}.")
        if rescoring := _validation_changed(job, progress, devices):
            _start_scores_afresh(progress, checkpoints, output, devices)
        progress.validation_checksum = plan.validation_checksum
    devices.on_first(partial(_write_config, job, request, output, devices))
    raise_on_all_ranks(devices.team, partial(_check_shared, output))
    return Start(output, checkpoints, progress, fixed, rescoring)


def _check_processes(job: Job, fixed: dict[str, Any], devices: Devices) -> None:
    """Each machine has read its own command line and its own copy of the data."""
    keys = [key.name for key in fields(RunConfig) if key.name not in ("output", "gpus")]
    mine = {**{key: getattr(job.config, key) for key in keys}, **fixed, **vars(job.plan)}
    del mine["notes"], mine["origin"], mine["first_weights"], mine["tables"]
    names = mine.pop("class_names")
    mine["checksum of the people's names"] = names and names.checksum()
    if devices.framework == "gluon":
        mine["gpus"] = devices.count
    first, *others = devices.team.allgather(mine)
    for rank, other in enumerate(others, 1):
        for key, value in first.items():
            if other[key] != value:
                raise ValueError(f"{key} is {value} on rank 0, but {other[key]} on rank {rank}")


def _resumable(
    output: Path, job: Job, fixed: dict[str, Any], values: dict[str, Any], names: ClassNames | None
) -> dict[str, Any]:
    """A checkpoint's values in this release's form. Raises if the job cannot go on from them."""
    values = migrations.upgraded_values(values, fixed)
    if names and job.plan.class_names and (difference := names.difference(job.plan.class_names)):
        raise ValueError(
            f"cannot resume {output}: {difference}; for other people, start a new run with "
            f"--init {output} --init-head {output}, which matches them by name"
        )
    for key, before in values["fixed"].items():
        if fixed.get(key) != before:
            raise ValueError(
                f"cannot resume {output}: its {key} is {before}, and this run's is {fixed.get(key)}"
            )
    if (step := values["progress"]["step"]) > job.plan.steps:
        raise ValueError(f"{output} is at step {step}, past this run's {job.plan.steps} steps")
    return values


def _validation_changed(job: Job, progress: Progress, devices: Devices) -> bool:
    if progress.validation_checksum is not None:
        return progress.validation_checksum != job.plan.validation_checksum
    return migrations.scores_differently(
        progress.scores, progress.step, lambda: devices.from_first(job.evaluate())
    )


def _start_scores_afresh(
    progress: Progress, checkpoints: Checkpoints, output: Path, devices: Devices
) -> None:
    with checkpoints.writing(output):
        kept = devices.on_first(partial(folder.keep_best, output, progress.step))
    devices.say(
        "The validation data has changed, so the best model is chosen afresh."
        + (f" The best one so far is kept in {kept}." if kept else "")
    )
    progress.earlier_scores.append(progress.scores)
    progress.scores = {}


def _write_config(job: Job, request: Request, output: Path, devices: Devices) -> None:
    resolved = replace(
        job.config,
        output=str(output),
        framework=devices.framework,
        gpus=devices.count,
        cpu=not devices.on_gpu,
        precision=job.learner.precision,
        **dict(request.cleared),
    )
    write_text(output / folder.CONFIG, settings.dump(resolved))
    for name, write in job.plan.tables.items():
        with replacing(output / name) as file:
            write(file)
    (output / folder.SUMMARY).unlink(missing_ok=True)  # Only a finished run has one.


def _check_shared(output: Path) -> None:
    if not (output / folder.CONFIG).is_file():
        raise ValueError(f"{output} must be on a file system that every machine shares")
