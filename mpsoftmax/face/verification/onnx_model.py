"""Runs an ONNX face model, as whichever tool exported it."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from mpsoftmax.face.export.names import FLIP, is_embedding_name
from mpsoftmax.face.trunks.architectures import USUAL_IMAGE_SIZE
from mpsoftmax.face.trunks.pixel_range import CENTRED, RAW, Range, from_scaling, from_statistics
from mpsoftmax.face.verification.onnx_graph import first_norm, preparation, read_model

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
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_TRACED_BATCHES = (1, 2, 3, 4, 8, 10, 16, 32, 64)


class OnnxModel:
    """`embed` takes NCHW pixels that are already scaled. `output` names the embedding."""

    def __init__(self, path: Path, output: str | None = None) -> None:
        model = read_model(path)
        self._session = _start_session(str(path), _PROVIDERS)
        inputs = self._session.get_inputs()
        if len(inputs) != 1:
            names = ", ".join(value.name for value in inputs)
            raise ValueError(f"it has {len(inputs)} inputs ({names}), but only images can be given")
        self._input, self._path = inputs[0], path
        self.input = self._input.name
        shape = [x if isinstance(x, int) and x > 0 else None for x in self._input.shape]
        self.channels_last = len(shape) == 4 and shape[3] in (1, 3)
        if self.channels_last:
            shape.insert(1, shape.pop())
        if len(shape) != 4 or shape[1] not in (1, 3, None) or self._input.type not in _INPUT_TYPES:
            raise ValueError(
                f"its input is {self._input.type} {self._input.shape}, "
                "not floats or bytes of shape (batch, 3, height, width) or with channels last"
            )
        self.is_grey = shape[1] == 1
        self.image_size = shape[2] or USUAL_IMAGE_SIZE[0], shape[3] or USUAL_IMAGE_SIZE[1]
        self._outputs = [value.name for value in self._session.get_outputs()]
        if output is not None and output not in self._outputs:
            raise ValueError(f"it has no output {output!r}, only {', '.join(self._outputs)}")
        self._outputs = self._outputs if output is None else [output]
        self._batch = shape[0] or self._traced_batch()
        probe = self._probe(self._batch or 1)
        self.output = self._choose_output(self._embeddings(probe))
        self._outputs = [self.output]
        self._blank = np.zeros_like(probe)
        self.has_float16 = any(x.data_type == x.FLOAT16 for x in model.graph.initializer)
        self._is_ours = model.producer_name == "mpsoftmax"
        self.flip = {x.key: x.value for x in model.metadata_props}.get(FLIP) != "false"
        self._preparation = preparation(model, self._input.name, path.parent)
        self._first_norm = first_norm(model, self._input.name, path.parent)

    def every_value(self) -> tuple[list[Any], dict[str, np.ndarray]]:
        """The graph's nodes, and its weights and all that it computes for a few images, by name."""
        model = read_model(self._path)
        onnx.load_external_data_for_model(model, str(self._path.parent))
        graph, values = model.graph, {self.input: self._as_input(self._probe(self._batch or 2))}
        used = {name for node in graph.node for name in node.input} | {self.output}
        names = [name for node in graph.node for name in node.output if name and name in used]
        del graph.output[:]
        graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
        session = _start_session(model.SerializeToString(), _PROVIDERS[-1:])
        values |= zip(names, session.run(names, values))
        weights = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
        return list(graph.node), weights | values

    def pixel_range(self) -> Range:
        """What the model's first operators show, or else its first BatchNorm's statistics."""
        if _INPUT_TYPES[self._input.type] is np.uint8:
            return RAW
        if self._is_ours:  # Whatever its trunk does first.
            return CENTRED
        prepare = self._on_colours(self._preparation)
        found = from_scaling(lambda colour: prepare(colour)[0])
        if found is None and self._first_norm is not None:
            run = self._on_colours(self._first_norm)
            _, mean, variance = run(np.zeros(3, np.float32))
            found = from_statistics(lambda colour: run(colour)[0], mean, variance)
        return found or CENTRED

    def _on_colours(self, part: bytes) -> Callable[[np.ndarray], list[np.ndarray]]:
        session = _start_session(part, _PROVIDERS[-1:])
        return lambda colour: session.run(
            None, {self._input.name: self._as_input(self._blank + colour[:, None, None])}
        )

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        rows = self._batch or len(pixels)
        padded = np.pad(pixels, [(0, -len(pixels) % rows), (0, 0), (0, 0), (0, 0)])
        batches = np.split(padded, len(padded) // rows)
        return np.concatenate([self._embeddings(x)[self.output] for x in batches])[: len(pixels)]

    def _as_input(self, pixels: np.ndarray) -> np.ndarray:
        if self.is_grey:
            pixels = np.einsum("nchw,c->nhw", pixels, LUMA)[:, None]
        if self.channels_last:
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
        for names in (list(vectors), list(filter(is_embedding_name, vectors))):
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
