"""Opens a model in whichever format it has."""

import argparse
import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mpsoftmax.face.export.names import ONNX_SUFFIX, SYMBOL_SUFFIX
from mpsoftmax.face.trunks.embedding import add_trunk_argument, open_trunk
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.trunks.store import MXNET_SUFFIXES, TORCH_SUFFIXES, find_stored_model
from mpsoftmax.face.trunks.user_code import blaming

Opened = tuple[Embed, tuple[int, int]]

_SUFFIXES = (ONNX_SUFFIX, SYMBOL_SUFFIX, *TORCH_SUFFIXES)


@dataclass(frozen=True)
class ModelOptions:
    """What a model's file does not say. The names are those of the flags."""

    pixel_range: tuple[float, float] | None = None
    channel_order: str = "rgb"
    onnx_output: str | None = None
    trunk: str | None = None

    def __post_init__(self) -> None:
        low, high = self.pixel_range or (0, 1)
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"--pixel-range {low:g} {high:g} is not a range from low to high")


def add_model_arguments(parser: argparse.ArgumentParser, batch_size: int) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a run or model folder, *-symbol.json, model.pt or *.onnx")
    add_trunk_argument(parser)
    add(
        "--pixel-range",
        type=float,
        nargs=2,
        metavar=("BLACK", "WHITE"),
        help="what an ONNX or MXNet graph takes, such as -1 1, 0 1 or 0 255",
    )
    add("--channel-order", choices=("rgb", "bgr"), default="rgb", help="default: %(default)s")
    add("--onnx-output", metavar="NAME", help="the embedding, among an ONNX graph's outputs")
    add("--batch-size", type=int, default=batch_size, metavar="N", help="default: %(default)s")


def open_model(
    path: Path, options: ModelOptions | None = None, say: Callable[[str], None] = lambda _: None
) -> Opened:
    """A function that embeds pixels, on a GPU if there is one, and the size that it takes.

    `say` is told what had to be assumed about the model.
    """
    options = options or ModelOptions()
    if path.is_dir() and find_stored_model(path) is None:
        path = _only_model_in(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    name = path.name.lower() if path.is_file() else ""
    is_onnx, is_mxnet = name.endswith(ONNX_SUFFIX), name.endswith(MXNET_SUFFIXES)
    is_graph = is_onnx or is_mxnet
    misfits = {
        "--onnx-output goes with an ONNX model": options.onnx_output and not is_onnx,
        "--pixel-range goes with an ONNX or MXNet graph": options.pixel_range and not is_graph,
        "--trunk goes with stored weights": options.trunk and is_graph,
    }
    for rule, is_broken in misfits.items():
        if is_broken:
            raise ValueError(f"{rule}, not with {path}")
    if is_onnx:
        embed, image_size = _open_onnx(path, options, say)
    elif is_mxnet:
        embed, image_size = _open_mxnet(path, options)
    elif path.is_dir() or name.endswith((".safetensors", *TORCH_SUFFIXES)):
        embed, image_size = open_trunk(path, options.trunk)
    else:
        raise ValueError(f"{path} is not a model: expected a folder or *{', *'.join(_SUFFIXES)}")
    if options.channel_order == "bgr":
        return lambda pixels: embed(pixels[:, ::-1].copy()), image_size
    return embed, image_size


def open_named_model(args: argparse.Namespace) -> Opened:
    """The model of `add_model_arguments`."""
    if args.batch_size < 1:
        raise ValueError(f"--batch-size {args.batch_size} is not positive")
    options = ModelOptions(args.pixel_range, args.channel_order, args.onnx_output, args.trunk)
    return open_model(args.model, options, lambda note: print(note, file=sys.stderr))


def _only_model_in(folder: Path) -> Path:
    files = sorted(file.name for file in folder.glob("[!.]*") if file.name.endswith(_SUFFIXES))
    if "model.pt" in files:  # arcface_torch saves it beside its ranks' checkpoints.
        files = [name for name in files if not name.startswith("checkpoint_gpu_")]
    if len(files) != 1:
        found = f"several models ({', '.join(files)}): name one" if files else "no model"
        raise ValueError(f"{folder} holds {found}")
    return folder / files[0]


def _open_onnx(path: Path, options: ModelOptions, say: Callable[[str], None]) -> Opened:
    from mpsoftmax.face.verification.onnx_model import OnnxModel

    with _blaming(path):
        graph = OnnxModel(path, options.onnx_output)
        low, high = options.pixel_range or graph.pixel_range()
    height, width = graph.image_size
    doubt = "; this is assumed, and --pixel-range and --channel-order change it"
    say(
        f"{path.name} gets {height}x{width} {options.channel_order.upper()} pixels from {low:g} to "
        f"{high:g}, and its output {graph.output!r} is the embedding"
        + ("" if options.pixel_range else doubt)
    )
    return _on_raw_pixels(graph.embed, path, low, high), graph.image_size


def _open_mxnet(path: Path, options: ModelOptions) -> Opened:
    from mpsoftmax.face.verification.mxnet_model import MxnetModel

    with _blaming(path):
        graph = MxnetModel(path)
    return _on_raw_pixels(graph.embed, path, *options.pixel_range or (0, 255)), graph.image_size


def _on_raw_pixels(run: Embed, path: Path, low: float, high: float) -> Embed:
    def embed(pixels: np.ndarray) -> np.ndarray:
        with _blaming(path):
            output = run(pixels.astype(np.float32) * ((high - low) / 255) + low)
            if output.ndim < 2 or output.size != len(pixels) * output.shape[1]:
                raise ValueError(f"its output has shape {output.shape}, not (batch, width)")
            return output.reshape(len(pixels), -1)

    return embed


def _blaming(path: Path) -> AbstractContextManager[None]:
    return blaming(f"cannot use the model {path}")
