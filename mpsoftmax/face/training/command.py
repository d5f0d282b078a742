"""`mpsoftmax train`."""

import argparse
from typing import Any

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.recipe import FaceJob
from mpsoftmax.run import command

DEFAULT_CONFIG = "orl"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser, FaceConfig, DEFAULT_CONFIG)


def run(args: argparse.Namespace) -> int:
    return command.run(args, FaceConfig, DEFAULT_CONFIG, FaceJob, _describe)


def _describe(summary: dict[str, Any]) -> str:
    lines = []
    if summary["accuracy"] is not None:
        before = summary["accuracy_before"]
        start = "" if before is None else f"{before:.4f} -> "
        lines.append(f"Accuracy  {start}{summary['accuracy']:.4f}")
    if summary["damaged_images"]:
        lines.append(f"Skipped   {summary['damaged_images']} damaged images")
    return "\n".join(lines)
