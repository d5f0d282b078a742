"""The command line that every training job has."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mpsoftmax.run import checkpoints, folder, mpi, settings
from mpsoftmax.run.devices import Devices, choose_devices
from mpsoftmax.run.job import Job
from mpsoftmax.run.launchers import under_mpiexec, under_torchrun
from mpsoftmax.run.signals import Stopped
from mpsoftmax.run.start import Request


def add_arguments(parser: argparse.ArgumentParser, schema: type, default_config: str) -> None:
    names = ", ".join(settings.packaged_configs(schema))
    parser.add_argument(
        "--config", help=f"a YAML file, or one of {names} (default: {default_config})"
    )
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="RUN",
        help="go on from the newest checkpoint of RUN (default: --output, else the latest run)",
    )
    existing.add_argument("--overwrite", action="store_true", help="replace a run in --output")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    settings.add_flags(parser, schema)


def run(
    args: argparse.Namespace, schema: type, default_config: str,
    make_job: Callable[[Any, Devices], Job], describe: Callable[[dict[str, Any]], str],
    resolve: Callable[[Any], Any] = lambda config: config,
) -> int:  # fmt: skip
    """`make_job` may be sent to other processes. `describe` gives the job's lines of the result.

    `resolve` may complete or refuse the config before the devices are chosen.
    """
    with _output_to_the_log(), _sharing_failures():
        request = read_request(args, schema, default_config)
        request = request._replace(config=resolve(request.config))
        devices = choose_devices(request.config, request.config.cpu_will_do)
        if devices.rank == 0:
            folder.check_free(request.config.output, request.overwrite, request.resume)

        from mpsoftmax.run.loop import train

        result = run_on(devices, partial(train, make_job, request))
    if isinstance(result, Stopped):
        devices.say(f"mpsoftmax: {result.message}")
        return 128 + result.signal
    if devices.rank == 0:
        print(json.dumps(result) if args.json else _describe(result, describe(result)))
    return 0


def run_on(devices: Devices, job: Callable[[Devices], Any]) -> Any:
    """Runs `job` here or, in PyTorch, in a process for each device."""
    with _output_to_the_log():
        if devices.framework != "torch":
            return job(devices)
        from mpsoftmax.run.ranks import launch

        return launch(job, devices)


@contextmanager
def _output_to_the_log() -> Iterator[None]:
    """Keeps standard output for the result. Gloo, NCCL and MPI write their own news to it."""
    sys.stdout.flush()
    output = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(output, 1)
        os.close(output)


def _sharing_failures() -> AbstractContextManager[Any]:
    if under_torchrun():
        from mpsoftmax.run.watch import watching

        return watching()
    return mpi.aborting_on_error() if under_mpiexec() else nullcontext()


def read_request(args: argparse.Namespace, schema: type, default_config: str) -> Request:
    file = settings.find_config(args.config or default_config)
    config = settings.load(schema, file, args)
    if args.resume is None:
        note = f"No --config: using {default_config}, a recipe for a small data set."
        notes = () if config.cpu_will_do or args.config else (note,)
        return Request(config, file, args.overwrite, False, notes)
    output = Path(args.resume or config.output or folder.latest(file.stem)).expanduser()
    if args.resume and args.output and Path(config.output).resolve() != output.resolve():
        raise ValueError(f"a resumed run stays in {output}: copy it to {config.output} first")
    folder.check_free(str(output), overwrite=False, resume=True)
    if (stored := output / folder.CONFIG).is_file():
        config = settings.load(schema, file if args.config else stored, args, base=stored)
        if under_torchrun() and args.gpus is None:
            config = replace(config, gpus=None)
    elif args.resume:
        raise ValueError(f"{output} is not a run: it has no {folder.CONFIG}")
    given = config = replace(config, output=str(output))
    if stored.is_file() and checkpoints.stored(output):
        config = given.resumed(settings.load(schema, stored, argparse.Namespace()))
    cleared = [
        (key, value) for key, value in vars(given).items() if value and not getattr(config, key)
    ]
    return Request(config, file, False, True, cleared=tuple(cleared))


def _describe(summary: dict[str, Any], own: str) -> str:
    lines = [f"Loss      {summary['loss_first']:.3f} -> {summary['loss_last']:.3f}"]
    lines += own.splitlines()
    if summary["skipped_steps"]:
        lines.append(f"Skipped   {summary['skipped_steps']} steps that were not finite")
    lines.append(f"Saved in  {summary['output']} after {summary['seconds']:.0f} s")
    return "\n".join(lines)
