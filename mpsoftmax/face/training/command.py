"""`mpsoftmax train`."""

import argparse
import json
from functools import partial
from typing import Any

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.run import folder, settings
from mpsoftmax.run.devices import choose_devices

DEFAULT_CONFIG = "orl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(settings.packaged_configs())
    parser.add_argument(
        "--config", help=f"a YAML file, or one of {names} (default: {DEFAULT_CONFIG})"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a run in --output")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    settings.add_flags(parser, FaceConfig)


def run(args: argparse.Namespace) -> int:
    file = settings.find_config(args.config or DEFAULT_CONFIG)
    config = settings.load(FaceConfig, file, args)
    folder.check_free(config.output, args.overwrite)
    devices = choose_devices(config, cpu_will_do=config.data is None)
    if config.data is not None and args.config is None:
        devices.say(f"No --config: using {DEFAULT_CONFIG}, a recipe for a few hundred images.")

    from mpsoftmax.face.training.recipe import train

    job = partial(train, config, file.stem, args.overwrite)
    if devices.framework == "torch":
        from mpsoftmax.run.ranks import launch

        summary = launch(job, devices)
    else:
        summary = job(devices)
    if summary is not None:
        print(json.dumps(summary) if args.json else _describe(summary))
    return 0


def _describe(summary: dict[str, Any]) -> str:
    lines = [f"Loss      {summary['loss_first']:.3f} -> {summary['loss_last']:.3f}"]
    if summary["accuracy"] is not None:
        lines.append(f"Accuracy  {summary['accuracy_before']:.4f} -> {summary['accuracy']:.4f}")
    if summary["damaged_images"]:
        lines.append(f"Skipped   {summary['damaged_images']} damaged images")
    lines.append(f"Saved in  {summary['output']} after {summary['seconds']:.0f} s")
    return "\n".join(lines)
