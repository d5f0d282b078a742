"""Runs an ONNX face model, preprocessing as the `insightface` package does."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.trunks.architectures import USUAL_IMAGE_SIZE
from mpsoftmax.face.trunks.layers import PIXEL_MIDPOINT

# Recent builds of onnxruntime report usage over the network unless told otherwise at start-up.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnx
import onnxruntime

_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_INPUT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class OnnxModel:
    def __init__(self, path: Path) -> None:
        self._takes_raw_pixels = _scales_its_input(_read_graph(path))
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures are raised; it would also print them.
        providers = [name for name in _PROVIDERS if name in onnxruntime.get_available_providers()]
        self._session = onnxruntime.InferenceSession(str(path), options, providers)
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        if len(inputs) != 1 or len(outputs) != 1:
            raise ValueError(
                f"it has {len(inputs)} inputs and {len(outputs)} outputs, not one of each"
            )
        self._input = inputs[0]
        shape = [side if isinstance(side, int) else None for side in self._input.shape]
        if len(shape) != 4 or shape[1] not in (3, None) or self._input.type not in _INPUT_TYPES:
            raise ValueError(
                f"its input is {self._input.type} {self._input.shape}, "
                "not floats of shape (batch, 3, height, width)"
            )
        self._fixed_batch = shape[0]
        self.image_size = shape[2] or USUAL_IMAGE_SIZE[0], shape[3] or USUAL_IMAGE_SIZE[1]

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        data = pixels.astype(np.float32)
        if not self._takes_raw_pixels:
            data = (data - PIXEL_MIDPOINT) / PIXEL_MIDPOINT
        rows = self._fixed_batch or len(data)
        padded = np.pad(data, [(0, -len(data) % rows), (0, 0), (0, 0), (0, 0)])
        batches = padded.astype(_INPUT_TYPES[self._input.type]).reshape(-1, rows, *data.shape[1:])
        outputs = [self._session.run(None, {self._input.name: batch})[0] for batch in batches]
        return np.concatenate(outputs)[: len(data)]


def _read_graph(path: Path) -> Any:
    model = onnx.load_model_from_string(path.read_bytes())
    for body in (model.graph, *model.functions):
        for node in _nodes(body):
            if node.domain not in ("", "ai.onnx"):
                raise ValueError(f"the custom operator {node.domain}.{node.op_type} is refused")
    return model.graph


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _nodes(subgraph)


def _scales_its_input(graph: Any) -> bool:
    names = [node.name for node in graph.node[:8]]
    subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
    return subtracts and any(name.startswith(("Mul", "_mul")) for name in names)
