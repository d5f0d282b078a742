"""Reads an ONNX graph: which operators it may use, and which of them prepare its input."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner

# What onnxruntime's optimiser and quantiser write. Others of its operators load code.
_RUNTIME_OPERATORS = re.compile(r"(Fused|QLinear|DynamicQuantize|MatMulInteger)\w+|QGemm|\w*Gelu")
# These move, convert or scale pixels, and may come before a network's first layer.
_PREPARING_OPERATORS = """
    Add BatchNormalization Cast CastLike Concat DequantizeLinear Div Flatten Gather Identity Mul Pad
    QuantizeLinear Reshape Resize Slice Split Squeeze Sub Transpose Unsqueeze
""".split()  # noqa: SIM905
_NORM = "BatchNormalization"
_LINEAR_OPERATORS = {*_PREPARING_OPERATORS, "Conv", "Gemm", "MatMul"} - {_NORM}


def read_model(path: Path) -> Any:
    """The model, with its functions written out, and without weights that are in other files."""
    model = onnx.load_model_from_string(path.read_bytes())
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for body in (model.graph, *model.functions):
        for node in _nodes(body):
            is_known = node.domain == "com.microsoft" and _RUNTIME_OPERATORS.fullmatch(node.op_type)
            if node.domain not in ("", "ai.onnx") and not is_known:
                raise ValueError(f"the custom operator {node.domain}.{node.op_type} is refused")
    return model


def preparation(model: Any, name: str, folder: Path) -> bytes:
    """A model of the operators between the input `name` and the first layer."""
    nodes, last, _ = _follow(model, name, _PREPARING_OPERATORS)
    return _part(model, name, nodes, [last], folder)


def first_norm(model: Any, name: str, folder: Path) -> bytes | None:
    """A model of the first BatchNorm's input, mean and variance, if that input is linear."""
    nodes, _, norm = _follow(model, name, _LINEAR_OPERATORS)
    if norm is None or norm.op_type != _NORM:
        return None
    return _part(model, name, nodes, [norm.input[0], *norm.input[3:]], folder)


def _follow(model: Any, name: str, operators: Collection[str]) -> tuple[list[Any], str, Any]:
    """Follows the input through `operators`: the nodes so far, the value, and where it goes."""
    pixels, last = {name}, name
    nodes: list[Any] = []
    for node in model.graph.node:
        taken = [source for source in node.input if source in pixels]
        if taken and node.op_type in operators:
            pixels.update(node.output)
            last = node.output[0]
        elif taken and node.op_type != "Shape":
            return nodes, taken[0], node
        nodes.append(node)
    return nodes, last, None


def _part(model: Any, name: str, nodes: list[Any], values: list[str], folder: Path) -> bytes:
    ends = [onnx.helper.make_node("Identity", [value], [f"{value}/copy"]) for value in values]
    needed = {source for node in nodes + ends for source in node.input}
    graph = onnx.helper.make_graph(
        nodes + ends,
        "start",
        [value for value in model.graph.input if value.name == name],
        [onnx.helper.make_empty_tensor_value_info(end.output[0]) for end in ends],
        [weight for weight in model.graph.initializer if weight.name in needed],
    )
    part = onnx.helper.make_model(
        graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4)
    )
    onnx.load_external_data_for_model(part, str(folder))
    return part.SerializeToString()


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _nodes(subgraph)
