"""Opens a model in whichever format it has."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpsoftmax.face.export.names import ONNX_SUFFIX, SYMBOL_SUFFIX
from mpsoftmax.face.trunks.embedding import embedder
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.trunks.model_options import ModelOptions, add_model_options, model_options
from mpsoftmax.face.trunks.store import (
    MXNET_SUFFIXES,
    TORCH_SUFFIXES,
    find_stored_model,
    load_model,
)
from mpsoftmax.face.trunks.user_code import blaming

_SUFFIXES = (ONNX_SUFFIX, SYMBOL_SUFFIX, *TORCH_SUFFIXES)


class OpenedModel(NamedTuple):
    embed: Embed  # It runs on a GPU if there is one.
    image_size: tuple[int, int]
    flip: bool  # Whether to add each image's embedding to its mirror image's.


def add_model_arguments(parser: argparse.ArgumentParser, batch_size: int) -> None:
    add = parser.add_argument
    add("model", type=Path, help="a run or model folder, *-symbol.json, model.pt or *.onnx")
    add_model_options(parser)
    add("--batch-size", type=int, default=batch_size, metavar="N", help="default: %(default)s")


def open_model(
    path: Path,
    options: ModelOptions | None = None,
    trunk: str | None = None,
    say: Callable[[str], None] = lambda _: None,
) -> OpenedModel:
    """`say` is told what had to be assumed about the model."""
    options = options or ModelOptions()
    if path.is_dir() and find_stored_model(path) is None:
        path = _only_model_in(path)
    if not path.exists():
        raise ValueError(f"{path} does not exist")
    name = path.name.lower() if path.is_file() else ""
    if name.endswith(ONNX_SUFFIX):
        if trunk:
            raise ValueError(f"--trunk goes with stored weights, not with {path}")
        return _open_onnx(path, options, say)
    if name and not name.endswith((".safetensors", *TORCH_SUFFIXES, *MXNET_SUFFIXES)):
        raise ValueError(f"{path} is not a model: expected a folder or *{', *'.join(_SUFFIXES)}")
    # The user's own code cannot be changed, so it is given the pixels in its order.
    model = load_model(path, trunk, replace(options, channel_order=None) if trunk else options)
    if model.note:
        say(model.note)
    embed = embedder(model)
    embed = _in_order(embed, options) if trunk else embed
    return OpenedModel(embed, model.spec.image_size, model.flip)


def open_named_model(args: argparse.Namespace) -> OpenedModel:
    """The model of `add_model_arguments`."""
    if args.batch_size < 1:
        raise ValueError(f"--batch-size {args.batch_size} is not positive")
    return open_model(args.model, model_options(args), args.trunk, partial(print, file=sys.stderr))


def _only_model_in(folder: Path) -> Path:
    files = sorted(file.name for file in folder.glob("[!.]*") if file.name.endswith(_SUFFIXES))
    if "model.pt" in files:  # arcface_torch saves it beside its ranks' checkpoints.
        files = [name for name in files if not name.startswith("checkpoint_gpu_")]
    if len(files) != 1:
        found = f"several models ({', '.join(files)}): name one" if files else "no model"
        raise ValueError(f"{folder} holds {found}")
    return folder / files[0]


def _open_onnx(path: Path, options: ModelOptions, say: Callable[[str], None]) -> OpenedModel:
    from mpsoftmax.face.verification.onnx_model import OnnxModel

    guard = partial(blaming, f"cannot use the model {path}")
    with guard():
        graph = OnnxModel(path, options.embedding_output)
        low, high = options.pixel_range or graph.pixel_range()
    say(options.describe(path, graph.image_size, (low, high), graph.output))

    def embed(pixels: np.ndarray) -> np.ndarray:
        with guard():
            return graph.embed(pixels.astype(np.float32) * ((high - low) / 255) + low)

    flip = graph.flip if options.flip is None else options.flip
    return OpenedModel(_in_order(embed, options), graph.image_size, flip)


def _in_order(embed: Embed, options: ModelOptions) -> Embed:
    if options.channel_order == "bgr":
        return lambda pixels: embed(pixels[:, ::-1].copy())
    return embed
