"""Cuts an MXNet `*-symbol.json` down to one output, and checks it before MXNet sees it."""

import re
from pathlib import Path
from typing import Any

from mpsoftmax.face.export.names import MXNET_INPUT, SYMBOL_SUFFIX
from mpsoftmax.face.trunks.architectures import USUAL_IMAGE_SIZE

Graph = dict[str, Any]  # A symbol's JSON.

# A list of what may run, because `Custom`, `_Native` and others call code that the file names.
_OPERATORS = """
    Activation BatchNorm BatchNorm_v1 BlockGrad Cast Concat Convolution Convolution_v1 Crop
    Deconvolution Dropout ElementWiseSum Flatten FullyConnected InstanceNorm L2Normalization LRN
    LayerNorm LeakyReLU Pad Pooling Pooling_v1 Reshape SliceChannel SwapAxis UpSampling _Div
    _DivScalar _Minus _MinusScalar _Mul _MulScalar _Plus _PlusScalar _add
    _contrib_AdaptiveAvgPooling2D _contrib_SyncBatchNorm _copy _div_scalar _minus_scalar _mul
    _mul_scalar _plus _plus_scalar _rminus_scalar add_n amp_cast amp_multicast batch_dot
    broadcast_add broadcast_div broadcast_like broadcast_mul broadcast_sub clip elemwise_add
    elemwise_div elemwise_mul elemwise_sub expand_dims hard_sigmoid max mean null relu sigmoid
    slice slice_axis softmax sqrt square squeeze sum tanh transpose
""".split()  # noqa: SIM905


def checkpoint_files(path: Path) -> tuple[Path, Path]:
    if path.suffix == ".params":
        return path.with_name(re.sub(r"-\d+$", "", path.stem) + SYMBOL_SUFFIX), path
    prefix = path.name.removesuffix(SYMBOL_SUFFIX)
    epochs = {
        int(match[1]): file
        for file in path.parent.iterdir()
        if (match := re.fullmatch(rf"{re.escape(prefix)}-(\d+)\.params", file.name))
    }
    if not epochs:
        raise ValueError(f"there is no {prefix}-NNNN.params beside it")
    return path, epochs[max(epochs)]


def needed_nodes(graph: Graph, end: int) -> set[int]:
    """The places of the node `end` and of all that it is computed from."""
    needed = {end}
    for index in range(end, -1, -1):  # A node's inputs come before it.
        if index in needed:
            needed.update(source for source, *_ in graph["nodes"][index]["inputs"])
    return needed


def checked_graph(graph: Graph, head: list[int] | None = None) -> Graph:
    """Just the nodes that `head` or the first output needs, so MXNet never parses a loss."""
    end, *rest = head or graph["heads"][0]
    position = {index: place for place, index in enumerate(sorted(needed_nodes(graph, end)))}
    kept = [_plain_node(graph["nodes"][index], position) for index in position]
    variables = {node["name"]: node for node in kept if node["op"] == "null"}
    # Gluon numbers the inputs of a network that also takes labels.
    source = variables.get(MXNET_INPUT) or variables.get(f"{MXNET_INPUT}0")
    if source is None:
        raise ValueError(f"it has no input named {MXNET_INPUT!r}")
    source["name"] = MXNET_INPUT
    return {
        "nodes": kept,
        "arg_nodes": [place for place, node in enumerate(kept) if node["op"] == "null"],
        "heads": [[position[end], *rest]],
        "attrs": graph.get("attrs", {}),
    }


def _plain_node(node: dict[str, Any], position: dict[int, int]) -> dict[str, Any]:
    if node["op"] not in _OPERATORS:
        raise ValueError(f"the operator {node['op']} ({node['name']}) is not one that may run")
    plain = {key: node[key] for key in ("op", "name", "attrs", "attr", "param") if key in node}
    return plain | {"inputs": [[position[source], *rest] for source, *rest in node["inputs"]]}


def stated_image_size(graph: Graph) -> tuple[int, int]:
    """The height and width that the graph's input records, or else the usual ones."""
    source = next(node for node in graph["nodes"] if node["name"] == MXNET_INPUT)
    shape = source.get("attrs", source.get("attr", {})).get("__shape__", "")
    sides = [int(side) for side in re.findall(r"\d+", shape)[2:]]
    return (sides[0], sides[1]) if len(sides) == 2 else USUAL_IMAGE_SIZE
