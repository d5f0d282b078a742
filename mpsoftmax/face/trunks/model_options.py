"""What a model's file does not say. Every command that takes a model has these options."""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

from mpsoftmax.face.trunks.pixel_range import Range

CHANNEL_ORDERS = ("rgb", "bgr")
HELP = {
    "pixel_range": "black and white as the model's graph takes them, such as -1 1, 0 1 or 0 255",
    "channel_order": "the order in which the model takes the colours (default: rgb)",
    "embedding_output": "which of the graph's outputs is the embedding",
}


@dataclass(frozen=True)
class ModelOptions:
    """The names are those of the flags."""

    pixel_range: Range | None = None
    channel_order: str | None = None
    embedding_output: str | None = None
    flip: bool | None = None

    def __post_init__(self) -> None:
        ends = self.pixel_range or (0, 1)
        if len(ends) != 2 or not -math.inf < ends[0] < ends[1] < math.inf:
            given = " ".join(f"{end:g}" for end in ends)
            raise ValueError(f"--pixel-range {given} is not a range from low to high")

    def check_not_for_a_graph(self, path: Path) -> None:
        flags = {
            "--pixel-range": self.pixel_range,
            "--embedding-output or --onnx-output": self.embedding_output,
        }
        for flag, value in flags.items():
            if value:
                raise ValueError(f"{flag} goes with an ONNX or MXNet graph, not with {path}")

    def describe(self, path: Path, size: tuple[int, int], pixels: Range, output: str) -> str:
        """A line for the user about how a graph is run."""
        doubt = "; this is assumed, and --pixel-range and --channel-order change it"
        return (
            f"{path.name} gets {size[0]}x{size[1]} {(self.channel_order or 'rgb').upper()} pixels "
            f"from {pixels[0]:g} to {pixels[1]:g}, and its output {output!r} is the embedding"
            + ("" if self.pixel_range else doubt)
        )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--trunk",
        metavar="MODULE:FUNCTION",
        help="the code that builds the model's trunk, if it is your own; this imports it",
    )
    add("--pixel-range", type=float, nargs=2, metavar=("BLACK", "WHITE"), help=HELP["pixel_range"])
    add("--channel-order", choices=CHANNEL_ORDERS, help=HELP["channel_order"])
    add("--embedding-output", "--onnx-output", metavar="NAME", help=HELP["embedding_output"])
    add(
        "--flip",
        action=argparse.BooleanOptionalAction,
        help="whether an image's embedding is added to its mirror image's (default: as stored)",
    )


def model_options(args: argparse.Namespace) -> ModelOptions:
    return ModelOptions(args.pixel_range, args.channel_order, args.embedding_output, args.flip)
