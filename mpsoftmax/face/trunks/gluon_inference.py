"""Runs a Gluon network for inference alone, without MXNet's slow CPU PReLU.

On a CPU, convolutions keep their maps in oneDNN's blocked layout. MXNet's PReLU is a plain loop
that needs them copied out of it and back, which takes three quarters of a MobileFaceNet's time.
ReLU, BatchNorm and addition all work in that layout, and PReLU(x) = a x + (1 - a) ReLU(x).
"""

import json
import warnings
from typing import Any

import numpy as np

from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.gluon.compat import mx

_INPUT = "data"
# It vanishes beside a variance of 1. No network has it, so no cached kernel is shared with one.
_EPSILON = "1e-12"


def frozen_embed(block: Any, image_size: tuple[int, int], ctx: Any) -> Embed:
    """Embeds with the present weights of `block`, a HybridBlock that is on `ctx`.

    It is given raw pixels. Its PReLUs must be MXNet's own operator to be replaced.
    """
    symbol = block(mx.sym.var(_INPUT))
    weights = {name: parameter.data(ctx) for name, parameter in block.collect_params().items()}
    if ctx.device_type == "cpu":
        symbol = _without_prelu(symbol, weights, image_size)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Cannot decide type")  # The weights' types are used.
        frozen = mx.gluon.SymbolBlock(symbol, mx.sym.var(_INPUT))
    frozen.collect_params().setattr("grad_req", "null")
    frozen.collect_params().load_dict(
        weights, ctx, ignore_extra=True, cast_dtype=True, dtype_source="saved"
    )
    frozen.hybridize(static_alloc=True, static_shape=True)
    return lambda pixels: frozen(mx.nd.array(pixels, ctx, np.float32)).asnumpy()


def _without_prelu(symbol: Any, weights: dict[str, Any], image_size: tuple[int, int]) -> Any:
    """Replaces each PReLU on a map, and adds the weights of its replacement to `weights`."""
    internals = symbol.get_internals()
    shapes = internals.infer_shape_partial(**{_INPUT: (1, 3, *image_size)})[1]
    shape_of = dict(zip(internals.list_outputs(), shapes))
    graph = json.loads(symbol.tojson())
    nodes: list[dict[str, Any]] = []
    places: list[int] = []  # Where each of the graph's nodes is now.

    def add(op: str, name: str, inputs: list[list[int]], **attrs: str) -> list[int]:
        nodes.append({"op": op, "name": name, "inputs": inputs, "attrs": attrs})
        return [len(nodes) - 1, 0, 0]

    def scale(source: list[int], factors: Any, name: str) -> list[int]:
        zeros = factors.zeros_like()
        values = {"gamma": factors, "beta": zeros, "mean": zeros, "var": factors.ones_like()}
        weights.update({f"{name}_{role}": value for role, value in values.items()})
        inputs = [source, *(add("null", f"{name}_{role}", []) for role in values)]
        return add("BatchNorm", name, inputs, eps=_EPSILON, fix_gamma="False")

    for node in graph["nodes"]:
        name, inputs = node["name"], [[places[at], *rest] for at, *rest in node["inputs"]]
        is_prelu = node["op"] == "LeakyReLU" and node.get("attrs", {}).get("act_type") == "prelu"
        shape = shape_of.get(f"{name}_output") or ()
        slopes = weights.get(nodes[inputs[1][0]]["name"]) if is_prelu else None
        if slopes is not None and slopes.ndim == 1 and len(shape) == 4:
            slopes, own = slopes.broadcast_to(shape[1:2]), f"prelu{len(nodes)}"
            positive = add("Activation", f"{own}_relu", inputs[:1], act_type="relu")
            terms = [scale(inputs[0], slopes, f"{own}_a"), scale(positive, 1 - slopes, f"{own}_b")]
            add("elemwise_add", name, terms)
        else:
            nodes.append(node | {"inputs": inputs})
        places.append(len(nodes) - 1)
    rewritten = {
        "nodes": nodes,
        "arg_nodes": [place for place, node in enumerate(nodes) if node["op"] == "null"],
        "heads": [[places[at], *rest] for at, *rest in graph["heads"]],
        "attrs": graph["attrs"],
    }
    return mx.sym.load_json(json.dumps(rewritten))
