"""`mpsoftmax train-lm`."""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mpsoftmax.lm.config import LMConfig
from mpsoftmax.lm.job import LMJob
from mpsoftmax.run import command, folder, settings
from mpsoftmax.run.devices import Devices, choose_devices
from mpsoftmax.run.signals import Stopped

DEFAULT_CONFIG = "ptb_small"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--evaluate", metavar="RUN", help="do not train: score the best model of this run"
    )
    command.add_arguments(parser, LMConfig, DEFAULT_CONFIG)


def run(args: argparse.Namespace) -> int:
    if args.evaluate is None:
        return command.run(args, LMConfig, DEFAULT_CONFIG, LMJob, _describe)
    if args.config or args.resume is not None or args.overwrite or args.output:
        raise ValueError("--evaluate takes no --config, --resume, --overwrite or --output")
    trained = Path(args.evaluate).expanduser()
    if not (trained / folder.CONFIG).is_file():
        raise ValueError(f"{trained} is not a run: it has no {folder.CONFIG}")
    config = settings.load(LMConfig, trained / folder.CONFIG, args)
    if args.compute_dtype is None:  # So that --precision alone decides every product's type.
        config = replace(config, compute_dtype=None)
    devices = choose_devices(config, cpu_will_do=True)
    report = command.run_on(devices, partial(_score, config, trained / folder.BEST))
    if isinstance(report, Stopped):
        raise KeyboardInterrupt
    if devices.rank == 0:
        print(json.dumps(report) if args.json else _describe(report))
    return 0


def _score(config: LMConfig, stored: Path, devices: Devices) -> dict[str, Any]:
    return LMJob(config, devices, stored).report()


def _describe(report: dict[str, Any]) -> str:
    return (
        f"Valid     perplexity {report['valid_perplexity']:.2f}\n"
        f"Test      perplexity {report['test_perplexity']:.2f}, "
        f"with {report['test_unknown_share']:.1%} <unk>\n"
        f"Unigram   perplexity {report['unigram_perplexity']:.2f} on the same test text"
    )
