"""Runs an ONNX face model, as whichever tool exported it."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.trunks.architectures import USUAL_IMAGE_SIZE
from mpsoftmax.face.verification.onnx_graph import preparation, read_model

# Recent builds of onnxruntime report usage over the network unless told otherwise at start-up.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_INPUT_TYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_RAW, _UNIT, _CENTRED = (0.0, 255.0), (0.0, 1.0), (-1.0, 1.0)
_FAR_PAST_ONE = 16
_TRACED_BATCHES = (1, 2, 3, 4, 8, 10, 16, 32, 64)
_is_embedding_name = re.compile(r"emb|feat|fc1", re.IGNORECASE).search


class OnnxModel:
    """`embed` takes NCHW pixels that are already scaled. `output` names the embedding."""

    def __init__(self, path: Path, output: str | None = None) -> None:
        model = read_model(path)
        self._session = _start_session(str(path), _PROVIDERS)
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            names = ", ".join(value.name for value in inputs)
            raise ValueError(f"it has {len(inputs)} inputs ({names}), but only images can be given")
        self._input = inputs[0]
        shape = [x if isinstance(x, int) and x > 0 else None for x in self._input.shape]
        self._channels_last = len(shape) == 4 and shape[3] in (1, 3)
        if self._channels_last:
            shape.insert(1, shape.pop())
        if len(shape) != 4 or shape[1] not in (1, 3, None) or self._input.type not in _INPUT_TYPES:
            raise ValueError(
                f"its input is {self._input.type} {self._input.shape}, "
                "not floats or bytes of shape (batch, 3, height, width) or with channels last"
            )
        self._is_grey = shape[1] == 1
        self.image_size = shape[2] or USUAL_IMAGE_SIZE[0], shape[3] or USUAL_IMAGE_SIZE[1]
        self._outputs = [value.name for value in self._session.get_outputs()]
        if output is not None and output not in self._outputs:
            raise ValueError(f"it has no output {output!r}, only {', '.join(self._outputs)}")
        self._outputs = self._outputs if output is None else [output]
        self._batch = shape[0] or self._traced_batch()
        probe = self._probe(self._batch or 1)
        self.output = self._choose_output(self._embeddings(probe))
        self._outputs = [self.output]
        self._blank = self._as_input(np.zeros_like(probe))
        is_ours = model.producer_name == "mpsoftmax"  # Whatever its trunk does first.
        self._preparation = None if is_ours else preparation(model, self._input.name, path.parent)

    def pixel_range(self) -> tuple[float, float]:
        """The range of pixels that the model's first operators would bring to about -1 to 1.

        Exporters spell scaling in many ways, so those operators are run on 0 and on 1.
        """
        if self._blank.dtype == np.uint8:
            return _RAW
        if self._preparation is None:
            return _CENTRED
        session = _start_session(self._preparation, _PROVIDERS[-1:])
        at_zero, at_one = (
            session.run(None, {self._input.name: pixels})[0].astype(np.float64)
            for pixels in (self._blank, self._blank + 1)
        )
        slope, offset = float(np.median(at_one - at_zero)), float(np.median(at_zero))
        if abs(slope) < 1 / _FAR_PAST_ONE or -offset / slope > _FAR_PAST_ONE:
            return _RAW  # It divides by about 128, or subtracts a mean of that size.
        return _UNIT if 0.25 < -offset / slope < 0.75 else _CENTRED

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        rows = self._batch or len(pixels)
        padded = np.pad(pixels, [(0, -len(pixels) % rows), (0, 0), (0, 0), (0, 0)])
        batches = np.split(padded, len(padded) // rows)
        return np.concatenate([self._embeddings(x)[self.output] for x in batches])[: len(pixels)]

    def _as_input(self, pixels: np.ndarray) -> np.ndarray:
        if self._is_grey:
            pixels = np.einsum("nchw,c->nhw", pixels, _LUMA)[:, None]
        if self._channels_last:
            pixels = pixels.transpose(0, 2, 3, 1)
        kind = _INPUT_TYPES[self._input.type]
        return np.ascontiguousarray(np.rint(pixels) if kind is np.uint8 else pixels, kind)

    def _embeddings(self, pixels: np.ndarray) -> dict[str, np.ndarray]:
        """Each output that is a vector for each image, unlike a length, a score or a map."""
        values = self._session.run(self._outputs, {self._input.name: self._as_input(pixels)})
        vectors = {
            name: value.reshape(len(pixels), -1)
            for name, value in zip(self._outputs, values)
            if _is_vectors(np.shape(value), len(pixels))
        }
        if not vectors:
            shapes = " and ".join(str(np.shape(value)) for value in values)
            raise ValueError(f"for {len(pixels)} images it gives {shapes}, not (batch, width)")
        return vectors

    def _choose_output(self, vectors: dict[str, Any]) -> str:
        for names in (list(vectors), list(filter(_is_embedding_name, vectors))):
            if len(names) == 1:
                return names[0]
        raise ValueError(f"its embedding may be {' or '.join(vectors)}; choose with --onnx-output")

    def _traced_batch(self) -> int | None:
        """The batch size that tracing left inside a graph whose input claims to take any."""
        with suppress(Exception):  # onnxruntime's errors have no common base.
            two, three = (self._embeddings(self._probe(rows)) for rows in (2, 3))
            if two.keys() == three.keys() and all(_agree(two[x], three[x][:2]) for x in two):
                return None
        for rows in _TRACED_BATCHES:
            with suppress(Exception):
                self._embeddings(self._probe(rows))
                return rows
        return 1  # Whose error is then reported.

    def _probe(self, rows: int) -> np.ndarray:
        return np.random.default_rng(0).integers(0, 2, (rows, 3, *self.image_size)).astype("f4")


def _start_session(model: str | bytes, providers: Sequence[str]) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures are raised; it would also print them.
    available = [name for name in providers if name in onnxruntime.get_available_providers()]
    if "CUDAExecutionProvider" in available:
        # pip's CUDA libraries are on no search path. Without them, the model would run on the CPU.
        with redirect_stdout(sys.stderr):
            onnxruntime.preload_dlls()
    return onnxruntime.InferenceSession(model, options, available)


def _is_vectors(shape: Sequence[int], rows: int) -> bool:
    wide = [side for side in shape if side != 1]
    return len(wide) == 1 if rows == 1 else len(wide) == 2 and shape[0] == rows


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    """Loosely, since a GPU may pick other kernels for another batch size."""
    return np.abs(first - second).max() <= 0.05 * np.abs(first).max()
