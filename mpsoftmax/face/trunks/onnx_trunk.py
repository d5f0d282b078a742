"""Makes a trunk that PyTorch trains out of an ONNX or MXNet model, and checks it against that."""

from pathlib import Path

import numpy as np

from mpsoftmax.face.trunks.model import Model
from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.trunks.onnx_import import read_onnx
from mpsoftmax.face.trunks.torch import ModuleTrunk

_TOLERANCE = 1e-3  # Of the largest element. A wrong operator is off by far more.
_HALF_TOLERANCE = 2e-2


def from_onnx(path: Path, options: ModelOptions) -> Model:
    model, source = read_onnx(path, options)
    trunk = ModuleTrunk(model)
    if not list(trunk.parameters()):
        raise ValueError("it has no weights to train")
    low, high = options.pixel_range or source.pixel_range()
    pixels = np.random.default_rng(0).integers(0, 256, (3, 3, *source.image_size), np.uint8)
    expected = source.embed(pixels.astype(np.float32) * ((high - low) / 255) + low)
    error = np.abs(trunk.embed(pixels) - expected).max() / np.abs(expected).max()
    if not error <= (_HALF_TOLERANCE if source.has_float16 else _TOLERANCE):
        raise ValueError(
            f"in PyTorch its embeddings are off by {error:.2g} of their largest element"
        )
    return model
