"""Opens a model in whichever format it has."""

import importlib.util
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mpsoftmax.face.export.names import ONNX_SUFFIX, SYMBOL_SUFFIX
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.store import TORCH_SUFFIXES, find_stored_model, load_model

_SUFFIXES = (ONNX_SUFFIX, SYMBOL_SUFFIX, *TORCH_SUFFIXES)


def open_model(path: Path) -> tuple[Embed, tuple[int, int]]:
    """A function that embeds pixels, on a GPU if there is one, and the size that it takes."""
    if path.is_dir() and find_stored_model(path) is None:
        path = _only_model_in(path)
    if path.is_file() and path.suffix.lower() == ONNX_SUFFIX:
        from mpsoftmax.face.verification.onnx_model import OnnxModel

        return _open_graph(OnnxModel, path)
    if path.is_file() and path.name.endswith((SYMBOL_SUFFIX, ".params")):
        from mpsoftmax.face.verification.mxnet_model import MxnetModel

        return _open_graph(MxnetModel, path)
    if path.is_file() and path.suffix.lower() not in (".safetensors", *TORCH_SUFFIXES):
        raise ValueError(f"{path} is not a model: expected a folder or *{', *'.join(_SUFFIXES)}")
    model = load_model(path)
    return _build(model), model.spec.image_size


def _only_model_in(folder: Path) -> Path:
    files = sorted(file.name for file in folder.glob("[!.]*") if file.name.endswith(_SUFFIXES))
    if len(files) != 1:
        found = f"several models ({', '.join(files)}): name one" if files else "no model"
        raise ValueError(f"{folder} holds {found}")
    return folder / files[0]


def _build(model: Model) -> Embed:
    if importlib.util.find_spec("torch"):
        import torch

        from mpsoftmax.face.trunks.torch import Trunk

        return Trunk(model).to("cuda" if torch.cuda.is_available() else "cpu").embed

    from mpsoftmax.face.trunks import gluon
    from mpsoftmax.face.trunks.gluon_inference import frozen_embed
    from mpsoftmax.gluon.compat import mx

    ctx = mx.gpu() if mx.context.num_gpus() else mx.cpu()
    return frozen_embed(gluon.Trunk(model, [ctx], for_export=True), model.spec.image_size, ctx)


def _open_graph(kind: Callable, path: Path) -> tuple[Embed, tuple[int, int]]:
    with _blaming(path):
        graph = kind(path)

    def embed(pixels: np.ndarray) -> np.ndarray:
        with _blaming(path):
            output = graph.embed(pixels)
            if output.ndim < 2 or output.size != len(pixels) * output.shape[1]:
                raise ValueError(f"its output has shape {output.shape}, not (batch, width)")
            return output.reshape(len(pixels), -1)

    return embed, graph.image_size


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Runtimes report a bad file with exceptions of their own, MXNet with a C++ stack trace."""
    try:
        yield
    except Exception as error:
        lines = [line for line in str(error).splitlines() if not re.match(r"\s|Traceback|$", line)]
        cause = f"it lacks the entry {error}" if isinstance(error, KeyError) else " ".join(lines)
        raise ValueError(f"cannot use the model {path}: {cause[:400]}") from error
