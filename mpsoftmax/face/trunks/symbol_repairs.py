"""Steers someone else's MXNet graph around the faults that our own Gluon trunks avoid."""

import json
from typing import Any

from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.prelu import Node, is_prelu, spell_out

# MXNet caches CPU BatchNorm kernels by shape and epsilon. With AVX-512 it crashes in inference when
# vectors get the kernel of equally wide 1×1 maps, so their epsilon differs in its last bits.
FLAT_EPSILON_FACTOR = 1 + 2**-22
_DEFAULT_EPSILON = 1e-3


def repaired(symbol: Any, image_size: tuple[int, int], keep_prelu: bool) -> Any:
    """The same function, which computes in the type of its input."""
    graph = json.loads(symbol.tojson())
    nodes = graph["nodes"]
    suspects = [node for node in nodes if node["op"] == "BatchNorm" or is_prelu(node)]
    for node, shape in zip(suspects, _input_shapes(graph, suspects, image_size)):
        if node["op"] == "BatchNorm" and len(shape) == 2:
            epsilon = float(node.setdefault("attrs", {}).get("eps", _DEFAULT_EPSILON))
            node["attrs"]["eps"] = repr(epsilon * FLAT_EPSILON_FACTOR)
        elif is_prelu(node) and not keep_prelu:
            spell_out(node, nodes, len(shape))
    for node in nodes:
        attributes = node.setdefault("attrs", {})
        if node["op"] == "Dropout":
            attributes["cudnn_off"] = "True"  # mx.random.seed does not reach cuDNN's generator.
        elif node["op"] == "FullyConnected":
            attributes.setdefault("flatten", "True")  # The ONNX exporter has the other default.
        elif node["op"] == "null":
            attributes.pop("__dtype__", None)
        elif node["op"] in ("Cast", "amp_cast") and attributes["dtype"] == "float16":
            node.update(op="_copy", attrs={})  # The run's `precision` decides that.
    del graph["node_row_ptr"]
    return mx.sym.load_json(json.dumps(graph))


def unused_scales(symbol: Any) -> list[str]:
    """The names of the BatchNorm scales that `fix_gamma` replaces with 1."""
    nodes = json.loads(symbol.tojson())["nodes"]
    return [
        nodes[node["inputs"][1][0]]["name"]
        for node in nodes
        if "BatchNorm" in node["op"]
        and node.get("attrs", {}).get("fix_gamma", "true").lower() in ("true", "1")
    ]


def _input_shapes(graph: dict[str, Any], nodes: list[Node], image_size: tuple[int, int]) -> Any:
    if not nodes:
        return []
    inputs = mx.sym.load_json(json.dumps(graph | {"heads": [node["inputs"][0] for node in nodes]}))
    return inputs.infer_shape(data=(2, 3, *image_size))[1]
