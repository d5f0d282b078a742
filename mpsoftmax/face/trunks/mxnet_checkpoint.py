"""Reads someone else's MXNet checkpoint as a model that takes RGB pixels from 0 to 255."""

import json
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.export.names import FLIP, MXNET_EMBEDDING, MXNET_INPUT, is_embedding_name
from mpsoftmax.face.trunks import pixel_range
from mpsoftmax.face.trunks.architectures import SYMBOL, TrunkSpec
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.face.trunks.model_options import ModelOptions
from mpsoftmax.face.trunks.pixel_range import RAW, Range
from mpsoftmax.face.trunks.symbol_file import (
    Graph,
    checked_graph,
    checkpoint_files,
    needed_nodes,
    stated_image_size,
)
from mpsoftmax.face.trunks.symbol_repairs import repaired
from mpsoftmax.gluon.compat import mx

# These move, convert or scale pixels, and may come before a network's first layer.
_PREPARING_OPERATORS = """
    BlockGrad Cast Concat Pad Reshape SliceChannel SwapAxis _DivScalar _MinusScalar _MulScalar
    _PlusScalar _copy _div_scalar _minus_scalar _mul_scalar _plus_scalar amp_cast amp_multicast
    broadcast_add broadcast_div broadcast_mul broadcast_sub slice slice_axis transpose
""".split()  # noqa: SIM905
_LINEAR_OPERATORS = [*_PREPARING_OPERATORS, "Convolution", "Flatten", "FullyConnected"]


def read_checkpoint(path: Path, options: ModelOptions) -> Model:
    """`path` is the symbol file, which takes its latest epoch, or one epoch's parameters."""
    symbol_file, parameter_file = checkpoint_files(path)
    whole = json.loads(symbol_file.read_bytes())
    graph = checked_graph(whole, _embedding(whole, options.embedding_output))
    symbol, size = _symbol(graph), stated_image_size(graph)
    weights = _read_weights(parameter_file, set(symbol.list_inputs()) - {MXNET_INPUT})
    pixels = options.pixel_range or _pixel_range(symbol, weights, size) or RAW
    flip = symbol.attr_dict().get(MXNET_INPUT, {}).get(FLIP) != "false"
    note = options.describe(path, size, pixels, symbol.name)
    shape = _output_shape(graph)
    if not _is_vectors(shape):
        raise ValueError(f"its output has shape {shape}, not (batch, width)")
    if len(shape) > 2:
        symbol = mx.sym.flatten(symbol, name=MXNET_EMBEDDING)
    if tuple(pixels) != RAW:
        symbol = symbol(**{MXNET_INPUT: _scaled_input(*pixels)})
    return Model(TrunkSpec(SYMBOL, shape[1], size), weights, symbol.tojson(), note, flip)


def with_reversed_channels(model: Model) -> Model:
    data = mx.sym.var(MXNET_INPUT)
    with mx.name.Prefix("bgr_"):  # Names must differ from the graph's own.
        channels = [data.slice_axis(axis=1, begin=place, end=place + 1) for place in (2, 1, 0)]
        swapped = mx.sym.concat(*channels, dim=1)
    return replace(model, graph=mx.sym.load_json(model.graph)(**{MXNET_INPUT: swapped}).tojson())


def _scaled_input(low: float, high: float) -> Any:
    """InsightFace's tools give raw pixels to a graph that starts with nodes of such names."""
    step = (high - low) / 255
    with mx.name.Prefix("_minus_black"):
        shifted = mx.sym.var(MXNET_INPUT) - (0 - low) / step
    with mx.name.Prefix("_mul_step"):
        return shifted * step


def _symbol(graph: Graph) -> Any:
    if graph["attrs"].get("mxnet_version", ["int", 0])[1] >= 10000:
        # Graphs have not changed since 1.0, but MXNet would print that it upgrades this one.
        graph = graph | {"attrs": json.loads(mx.sym.var(MXNET_INPUT).tojson())["attrs"]}
    return mx.sym.load_json(json.dumps(graph))


def _read_weights(file: Path, names: set[str]) -> dict[str, np.ndarray]:
    stored = mx.nd.load(str(file.absolute()))  # An absolute path cannot be taken for a URL.
    arrays = {name.split(":", 1)[-1]: array for name, array in stored.items()}
    if missing := names - arrays.keys():
        raise ValueError(f"{file.name} lacks the weight {min(missing)!r}")
    return {n: array.asnumpy().astype(np.float32) for n, array in arrays.items() if n in names}


def _embedding(graph: Graph, choice: str | None) -> list[int]:
    """The output or inner layer that is the embedding, as an entry of the graph's `heads`."""
    names = [node["name"] for node in graph["nodes"]]
    wanted = choice or MXNET_EMBEDDING
    if named := [at for at, name in enumerate(names) if wanted in (name, f"{name}_output")]:
        return [named[-1], 0, 0]
    heads = graph["heads"]
    listed = ", ".join(names[at] for at, *_ in heads[:8])
    if choice:
        raise ValueError(f"it has no layer {choice!r}; its outputs are {listed}")
    if len(heads) == 1:
        return heads[0]
    vectors = {}
    for head in heads:
        with suppress(ValueError):  # A loss has operators that may not run, or needs labels.
            if _is_vectors(_output_shape(checked_graph(graph, head))):
                vectors[head[0]] = head
    # Logits are made from the embedding.
    firsts = [at for at in vectors if vectors.keys() & needed_nodes(graph, at) == {at}]
    for places in (firsts, [at for at in firsts if is_embedding_name(names[at])]):
        if len(places) == 1:
            return vectors[places[0]]
    raise ValueError(f"its embedding may be any of {listed}; choose with --embedding-output")


def _output_shape(graph: Graph) -> tuple[int, ...]:
    """For two images. It is empty if the graph needs other inputs too."""
    shapes = _symbol(graph).infer_shape_partial(data=(2, 3, *stated_image_size(graph)))[1]
    return tuple(shapes[0] or ())


def _is_vectors(shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and shape[0] == 2 and shape[1] > 1 and set(shape[2:]) <= {1}


def _pixel_range(
    symbol: Any, weights: dict[str, np.ndarray], size: tuple[int, int]
) -> Range | None:
    graph = json.loads(repaired(symbol, size, keep_prelu=True).tojson())

    def runner(end: list[int]) -> pixel_range.Run:
        start = mx.sym.identity(mx.sym.load_json(json.dumps(graph | {"heads": [end]})))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cannot decide type")  # All are float32.
            block = mx.gluon.SymbolBlock(start, mx.sym.var(MXNET_INPUT))
        block.params.load_dict({name: mx.nd.array(weights[name]) for name in block.params})
        flat = np.ones((1, 3, *size), np.float32)
        return lambda colour: block(mx.nd.array(flat * colour[:, None, None])).asnumpy()

    end, _ = _first_other(graph, _PREPARING_OPERATORS)
    if found := pixel_range.from_scaling(runner(end)):
        return found
    end, layer = _first_other(graph, _LINEAR_OPERATORS)
    if layer is None or "BatchNorm" not in layer["op"]:
        return None
    mean, variance = (weights[graph["nodes"][at]["name"]] for at, *_ in layer["inputs"][3:])
    return pixel_range.from_statistics(runner(end), mean, variance)


def _first_other(graph: Graph, operators: list[str]) -> tuple[list[int], dict[str, Any] | None]:
    """Follows the pixels through `operators`, to where they enter another node, and that node."""
    pixels = set()
    for at, node in enumerate(graph["nodes"]):
        taken = [source for source in node["inputs"] if source[0] in pixels]
        if taken and node["op"] not in operators:
            return taken[0], node
        if taken or (node["op"], node["name"]) == ("null", MXNET_INPUT):
            pixels.add(at)
    return graph["heads"][0], None
