"""Opens a stored trunk in order to compute embeddings with it."""

import argparse
import importlib.util
from pathlib import Path

from mpsoftmax.face.trunks.frameworks import framework_of
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.trunks.store import load_model


def add_trunk_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trunk",
        metavar="MODULE:FUNCTION",
        help="the code that builds the model's trunk, if it is your own; this imports it",
    )


def open_trunk(path: Path, trunk: str | None = None) -> tuple[Embed, tuple[int, int]]:
    """A function that embeds pixels, on a GPU if there is one, and the size that it takes."""
    model = load_model(path, trunk)
    preferred = "torch" if importlib.util.find_spec("torch") else "gluon"
    if (framework_of(model.spec) or preferred) == "torch":
        import torch

        from mpsoftmax.face.trunks.torch import build_trunk

        device = "cuda" if torch.cuda.is_available() else "cpu"
        return build_trunk(model).to(device).embed, model.spec.image_size

    from mpsoftmax.face.trunks import gluon
    from mpsoftmax.gluon.compat import mx

    ctx = mx.gpu() if mx.context.num_gpus() else mx.cpu()
    return gluon.embedder(model, ctx), model.spec.image_size
