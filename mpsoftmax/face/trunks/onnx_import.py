"""Reads an ONNX face model as a list of layers and their weights, which PyTorch can train.

onnxruntime runs the graph once. What does not depend on the pixels, such as the arithmetic on
shapes that exporters leave, becomes a constant, and every reshaping gets the shape that it gave.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper

from mpsoftmax.face.trunks.architectures import ONNX_GRAPH, TrunkSpec
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.verification.onnx_model import LUMA, OnnxModel

INPUT = "input"

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max")
_WITH_WEIGHTS = ("Conv", "Gemm", "MatMul", "BatchNormalization", "LayerNormalization", "PRelu")
_PLAIN = """
    Concat Erf Gelu GlobalAveragePool HardSigmoid HardSwish Identity LeakyRelu LpNormalization Relu
    Sigmoid Sqrt Sum Tanh Transpose
""".split()  # noqa: SIM905
# The inputs after the first that are settings, which older opsets have as attributes.
_SETTINGS = {
    "Clip": ("min", "max"),
    "Dropout": ("ratio",),
    "Pad": ("pads", "value", "axes"),
    "ReduceL2": ("axes",),
    "ReduceMean": ("axes",),
    "ReduceSum": ("axes",),
    "Slice": ("starts", "ends", "axes", "steps"),
}
_OTHERS = ("AveragePool", "Cast", "Expand", "MaxPool", "Softmax")
_KNOWN = {*_RESHAPES, *_ARITHMETIC, *_WITH_WEIGHTS, *_PLAIN, *_SETTINGS, *_OTHERS}
_NORM_WEIGHTS = ("weight", "bias", "running_mean", "running_var")


def read_onnx(path: Path, options: ModelOptions) -> tuple[Model, OnnxModel]:
    """The model, which takes RGB from -1 to 1, and the file's own runner to check it against."""
    source = OnnxModel(path, options.embedding_output)
    pixels = options.pixel_range or source.pixel_range()
    nodes, values = source.every_value()
    nodes = _needed(nodes, source.output)
    variable, batch = {source.input}, len(values[source.input])
    for node in nodes:
        if node.op_type != "Shape" and variable.intersection(node.input):
            if node.op_type not in _KNOWN:
                raise ValueError(f"the operator {node.op_type} ({node.name}) cannot be trained")
            variable.update(node.output)
    layers = _Layers(values, variable, batch)
    layers.prepare(source, *pixels)
    for node in nodes:
        if node.output[0] in variable:
            layers.convert(node)
    width = values[source.output].size // batch
    layers.add("Reshape", [layers.names[source.output]], shape=[width])
    graph = json.dumps({"layers": layers.layers, "frozen": layers.frozen})
    note = options.describe(path, source.image_size, pixels, source.output)
    spec = TrunkSpec(ONNX_GRAPH, width, source.image_size)
    return Model(spec, layers.weights, graph, note, source.flip), source


def with_reversed_channels(graph: str) -> str:
    content = json.loads(graph)
    first = {"op": "ReverseChannels", "inputs": [INPUT], "output": INPUT, "settings": {}}
    return json.dumps(content | {"layers": [first, *content["layers"]]})


def _needed(nodes: list[Any], output: str) -> list[Any]:
    wanted, kept = {output}, []
    for node in reversed(nodes):
        if wanted.intersection(node.output):
            wanted.update(filter(None, node.input))
            kept.append(node)
    return kept[::-1]


class _Layers:
    """`values` are those of one run. `variable` names the ones that depend on the pixels."""

    def __init__(self, values: dict[str, np.ndarray], variable: set[str], batch: int) -> None:
        self.values, self._variable, self._batch = values, variable, batch
        self.layers: list[dict[str, Any]] = []
        self.weights: dict[str, np.ndarray] = {}
        self.frozen: list[str] = []
        self.names: dict[str, str] = {}  # Ours for the file's values.
        self._has_weights = False

    def add(self, op: str, inputs: list[str], **settings: Any) -> str:
        output = f"layer{len(self.layers)}"
        self.layers.append({"op": op, "inputs": inputs, "output": output, "settings": settings})
        return output

    def weight(self, array: Any, role: object, trained: bool) -> str:
        """Each use gets a copy: exporters merge equal arrays, which training must move apart."""
        name = f"layer{len(self.layers)}_{role}"
        self.weights[name] = np.array(array, np.float32)
        if not trained:
            self.frozen.append(name)
        return name

    def prepare(self, source: OnnxModel, low: float, high: float) -> None:
        value = INPUT
        if (low, high) != (-1, 1):
            value = self.add("Mul", [value, self.weight((high - low) / 2, "spread", False)])
            value = self.add("Add", [value, self.weight((high + low) / 2, "middle", False)])
        if source.is_grey:
            value = self.add("Conv", [value, self.weight(LUMA[None, :, None, None], "luma", False)])
        if source.channels_last:
            value = self.add("Transpose", [value], perm=[0, 2, 3, 1])
        self.names[source.input] = value

    def convert(self, node: Any) -> None:
        op, sources = node.op_type, list(node.input)
        settings = {x.name: _plain(helper.get_attribute_value(x)) for x in node.attribute}
        shape = self.values[node.output[0]].shape
        if op in _SETTINGS:
            for key, name in zip(_SETTINGS[op], sources[1:]):
                if name in self._variable:
                    raise ValueError(f"{op} ({node.name}) takes its {key} from the image")
                settings |= {key: self.values[name].tolist()} if name else {}
            del sources[1:]
        elif op in (*_RESHAPES, "Expand"):
            if not shape or shape[0] % self._batch:
                raise ValueError(f"{op} ({node.name}) mixes the images of a batch")
            op, sources, settings = op if op == "Expand" else "Reshape", sources[:1], {}
            settings["shape"] = list(shape[1:])
        elif op == "Cast":
            if self.values[node.output[0]].dtype.kind != "f":
                raise ValueError(f"Cast ({node.name}) rounds to whole numbers")
            op, settings = "Identity", {}
        elif op in ("Conv", "MaxPool", "AveragePool"):
            if len(shape) != 4:
                raise ValueError(f"{op} ({node.name}) is not two-dimensional")
            settings["pads"] = self._pads(node, settings)
        elif op == "BatchNormalization":
            for role, name in zip(_NORM_WEIGHTS, sources[1:]):
                self.weights[f"layer{len(self.layers)}.{role}"] = self.values[name].astype("f4")
            sources, epsilon = sources[:1], settings.get("epsilon", 1e-5)
            settings = {"epsilon": epsilon, "size": shape[1], "dimensions": len(shape)}
        self._has_weights |= op in _WITH_WEIGHTS
        self.names[node.output[0]] = self.add(op, list(self._inputs(op, sources)), **settings)

    def _inputs(self, op: str, sources: list[str]) -> Iterator[str]:
        for place, name in enumerate(sources):
            if name in self._variable:
                yield self.names[name]
            elif name:  # Lone numbers, and whatever scales the pixels, are no weights.
                learns = op in _WITH_WEIGHTS or (self._has_weights and self.values[name].size > 1)
                yield self.weight(self.values[name], f"input{place}", learns)

    def _pads(self, node: Any, settings: dict[str, Any]) -> list[int]:
        """Top, left, bottom and right."""
        if not (automatic := settings.pop("auto_pad", "")).startswith("SAME"):
            return settings.get("pads", [0] * 4)
        before, after = (np.array(self.values[x[0]].shape[2:]) for x in (node.input, node.output))
        kernel = np.array(settings.get("kernel_shape") or self.values[node.input[1]].shape[2:])
        reach = (kernel - 1) * settings.get("dilations", 1) + 1
        total = ((after - 1) * settings.get("strides", 1) + reach - before).clip(min=0)
        first = total // 2 if automatic == "SAME_UPPER" else total - total // 2
        return [*first.tolist(), *(total - first).tolist()]


def _plain(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value
