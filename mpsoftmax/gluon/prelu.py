"""In a graph, MXNet's PReLU gives its slopes a wrong gradient. This spells the operator out.

It overwrites the upstream gradient before it has summed theirs, which scales that by the slope.
"""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Sequence
from typing import Any

from mpsoftmax.gluon.compat import mx

Node = dict[str, Any]


def prelu(ops: Any, x: Any, alpha: Any, ndim: int | None = None) -> Any:
    """Of NDArrays or Symbols. With the number of dimensions, GPUs fuse it into one kernel."""
    if ndim is None:
        slopes = ops.broadcast_like(alpha.reshape((1, -1, 1)), x.reshape((0, 0, -1)))
        slopes = ops.reshape_like(slopes, x)
    else:
        slopes = ops.broadcast_like(alpha.reshape((1, -1) + (1,) * (ndim - 2)), x)
    above = ops.relu(x)
    return above + (x - above) * slopes


def is_prelu(node: Node) -> bool:
    return node["op"] == "LeakyReLU" and node.get("attrs", {}).get("act_type") == "prelu"


def spell_out(node: Node, nodes: list[Node], ndim: int | None = None) -> None:
    """Replace a PReLU among the nodes of a symbol's JSON."""
    parts = json.loads(prelu(mx.sym, mx.sym.var("0"), mx.sym.var("1"), ndim).tojson())["nodes"]
    entries: list[list[int]] = []
    for number, part in enumerate(parts):
        if part["op"] == "null":
            entries.append(node["inputs"][int(part["name"])])
            continue
        inputs = [entries[source] for source, *_ in part["inputs"]]
        nodes.append(part | {"name": f"{node['name']}_{number}", "inputs": inputs})
        entries.append([len(nodes) - 1, 0, 0])
    node.update({"attrs": {}} | nodes.pop() | {"name": node["name"]})


def repair_prelu(net: Any) -> None:
    """Give the slopes of every `nn.PReLU` and `SymbolBlock` in `net` their right gradient.

    The values, the parameters and their files stay as they are.
    """
    for block in _blocks(net):
        if getattr(type(block), "hybrid_forward", None) is mx.gluon.nn.PReLU.hybrid_forward:
            block.hybrid_forward = prelu
            block.params.setattr("prelu_repaired", True)
        elif isinstance(block, mx.gluon.SymbolBlock):
            inputs, symbol = block._cached_graph
            graph = json.loads(symbol.tojson(remove_amp_cast=False))
            for node in list(filter(is_prelu, graph["nodes"])):
                spell_out(node, graph["nodes"])
            del graph["node_row_ptr"]
            block._cached_graph = inputs, mx.sym.load_json(json.dumps(graph))
            block.params.setattr("prelu_repaired", True)
        if isinstance(block, mx.gluon.HybridBlock):
            block._clear_cached_op()


def _blocks(net: Any) -> list[Any]:
    found: list[Any] = []
    net.apply(found.append)
    return found


class PReLUCheck:
    """Refuses to train slopes whose gradient comes from the faulty operator."""

    def __init__(self, nets: Sequence[Any] = (), loose: Sequence[Any] = ()) -> None:
        """`loose` are parameters that came without their blocks, so that only names can tell."""
        hybrid = [b for net in nets for b in _blocks(net) if isinstance(b, mx.gluon.HybridBlock)]
        self._graphs: Any = weakref.WeakKeyDictionary(dict.fromkeys(hybrid, (None, [])))
        self._slopes = [p for p in loose if re.search(r"prelu\d*_alpha$", p.name)]

    def __call__(self) -> None:
        # A parameter has a variable once it has been traced.
        slopes = [p for p in self._slopes if not (p._var is None or hasattr(p, "prelu_repaired"))]
        for block, (graph, found) in list(self._graphs.items()):
            if block._cached_op is not None:
                if graph is not block._cached_graph:
                    self._graphs[block] = _, found = block._cached_graph, _faulty_slopes(block)
                slopes += found
        if names := [p.name for p in slopes if p.grad_req != "null"]:
            raise RuntimeError(
                f"in a hybridized block, MXNet's PReLU gives {names[0]} a wrong gradient: call "
                "mpsoftmax.repair_prelu(net) before training, which mends nn.PReLU and SymbolBlock"
            )

    def __reduce__(self) -> Any:
        return PReLUCheck, ()


def _faulty_slopes(block: Any) -> list[Any]:
    nodes = json.loads(block._cached_graph[1].tojson(remove_amp_cast=False))["nodes"]
    names = {nodes[node["inputs"][1][0]]["name"] for node in filter(is_prelu, nodes)}
    return [p for name, p in block.collect_params().items() if name in names]
