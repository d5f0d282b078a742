"""Dropout in Gluon that follows the run's seed.

On GPUs, MXNet leaves dropout to cuDNN, whose generator `mx.random.seed` does not reach.
"""

import json
from typing import Any

from mpsoftmax.gluon.compat import mx


def seeded_dropout(rate: float) -> Any:
    """A block to use in place of `nn.Dropout(rate)`."""
    if not rate:
        return mx.gluon.contrib.nn.Identity()
    return mx.gluon.nn.HybridLambda(lambda F, x: F.Dropout(x, rate, cudnn_off=True))


def with_seeded_dropout(trunk: Any, dtype: str = "float32") -> Any:
    """A block to call in place of `trunk`, a HybridBlock with one input. They share parameters."""
    data = mx.sym.var("data", dtype=dtype)
    graph = json.loads(trunk(data).tojson())
    dropouts = [node for node in graph["nodes"] if node["op"] == "Dropout"]
    if not dropouts:
        return trunk
    for node in dropouts:
        node.setdefault("attrs", {})["cudnn_off"] = "True"
    return mx.gluon.SymbolBlock(mx.sym.load_json(json.dumps(graph)), data, trunk.collect_params())
