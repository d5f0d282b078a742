"""`mpsoftmax train`."""

import argparse
import json
from functools import partial
from typing import Any

from mpsoftmax.face.training import dry_run
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_trunk import with_framework
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.run import command
from mpsoftmax.run.job import describe_scores

DEFAULT_CONFIG = "orl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser, FaceConfig, DEFAULT_CONFIG)
    parser.add_argument(
        "--dry-run", action="store_true", help="print the run's steps, memory and disk, and stop"
    )


def run(args: argparse.Namespace) -> int:
    if args.dry_run:
        config = _resolve(args, command.read_request(args, FaceConfig, DEFAULT_CONFIG).config)
        plan = dry_run.plan(config)
        print(json.dumps(plan) if args.json else dry_run.describe(plan))
        return int(bool(plan["problems"]))
    resolve = partial(_resolve, args)
    return command.run(args, FaceConfig, DEFAULT_CONFIG, FaceJob, _describe, resolve)


def _resolve(args: argparse.Namespace, config: FaceConfig) -> FaceConfig:
    if config.trunk_spec().kind is Kind.USER_CODE and args.trunk != [config.trunk]:
        raise ValueError(
            f"the config's trunk is built by {config.trunk}, and no file may make mpsoftmax "
            f"import code: if you trust that code, pass --trunk {config.trunk}"
        )
    return with_framework(config)


def _describe(summary: dict[str, Any]) -> str:
    lines = []
    if summary["accuracy"] is not None:
        before = summary["accuracy_before"]
        start = "" if before is None else f"{before:.4f} -> "
        lines.append(f"Accuracy  {start}{summary['accuracy']:.4f}")
    if (step := summary["best_step"]) is not None:  # This is the model that `export` takes.
        when = f"after step {step:,}" if step else "the model that the run began with"
        lines.append(f"Best      {when}: {describe_scores(summary['scores_best'])}")
    if summary["damaged_images"]:
        lines.append(f"Skipped   {summary['damaged_images']} damaged images")
    return "\n".join(lines)
