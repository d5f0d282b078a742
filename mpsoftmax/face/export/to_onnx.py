"""Writes a trunk as ONNX. One that is described as layers needs no framework for that."""

from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper

from mpsoftmax import __version__
from mpsoftmax.face.export.classifier import Classifier
from mpsoftmax.face.export.names import FLIP, ONNX_INPUT, ONNX_OUTPUT
from mpsoftmax.face.export.traced import traced_onnx
from mpsoftmax.face.trunks import layers
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.run.files import replacing

# Old enough for the runtimes and the converters that phones and edge devices use.
_OPSET, _IR_VERSION = 11, 6
_MAX_BYTES = 2**31 - 2**20  # Protocol Buffers' limit, less room for the graph.


def write_onnx(model: Model, path: Path, head: Classifier | None = None) -> None:
    """The graph takes (pixel - 127.5) / 127.5, like the models of the `insightface` package."""
    size = sum(weight.nbytes for weight in model.weights.values())
    size += head.rows.nbytes + 2 * sum(len(ascii(name)) + 4 for name in head.names) if head else 0
    if size > _MAX_BYTES:
        raise ValueError(f"an ONNX file holds under 2 GiB, and this model has {size} bytes")
    proto = _from_layers(model) if model.spec.kind is Kind.LAYERS else traced_onnx(model)
    proto.producer_name, proto.producer_version = "mpsoftmax", __version__
    proto.doc_string = (
        "Input: RGB, NCHW, (pixel - 127.5) / 127.5. Output: the unnormalised embedding."
    )
    if head:
        head.add_to_onnx(proto)
    if not model.flip:
        proto.metadata_props.add(key=FLIP, value="false")
    with replacing(path) as partial:
        partial.write_bytes(proto.SerializeToString())


def _from_layers(model: Model) -> onnx.ModelProto:
    builder = _GraphBuilder(model)
    builder.add(model.spec.layers(), "", ONNX_INPUT)
    builder.nodes[-1].output[0] = ONNX_OUTPUT
    graph = helper.make_graph(
        builder.nodes,
        model.spec.name,
        [_batch_of(ONNX_INPUT, 3, *model.spec.image_size)],
        [_batch_of(ONNX_OUTPUT, model.spec.embedding_size)],
        builder.weights,
    )
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


class _GraphBuilder:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def add(self, layer: layers.Layer, prefix: str, source: str) -> str:
        """Appends the nodes that apply `layer` to the value `source`, and names their result."""
        if isinstance(layer, layers.Chain):
            return self._add_chain(layer, prefix, source)
        inputs = [source]
        for name in layers.weight_shapes(layer):
            weight = self.model.weights[prefix + name]
            if isinstance(layer, layers.PReLU):
                weight = weight.reshape(-1, 1, 1)
            self.weights.append(numpy_helper.from_array(weight, prefix + name))
            inputs.append(prefix + name)
        return self._add_node(prefix, inputs, *_operator(layer))

    def _add_chain(self, chain: layers.Chain, prefix: str, source: str) -> str:
        value = source
        for name, layer in chain.layers.items():
            value = self.add(layer, f"{prefix}{name}.", value)
        if chain.shortcut is None:
            return value
        shortcut = self.add(chain.shortcut, f"{prefix}{layers.SHORTCUT}.", source)
        return self._add_node(prefix, [value, shortcut], "Add", {})

    def _add_node(self, prefix: str, inputs: list[str], kind: str, options: dict[str, Any]) -> str:
        name = prefix + kind
        self.nodes.append(helper.make_node(kind, inputs, [name], name, **options))
        return name


def _operator(layer: layers.Layer) -> tuple[str, dict[str, Any]]:
    match layer:
        case layers.Conv():
            return "Conv", {
                "kernel_shape": layer.kernel,
                "strides": [layer.stride] * 2,
                "pads": [layer.padding] * 4,
                "group": layer.groups,
            }
        case layers.Dense():
            return "Gemm", {"transB": 1}
        case layers.Norm():
            return "BatchNormalization", {"epsilon": layers.NORM_EPSILON}
        case layers.MaxPool():
            return "MaxPool", {"kernel_shape": [2, 2], "strides": [2, 2]}
    return {layers.PReLU: "PRelu", layers.ReLU: "Relu", layers.Flatten: "Flatten"}[type(layer)], {}


def _batch_of(name: str, *shape: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape])
