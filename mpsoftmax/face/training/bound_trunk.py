"""Runs a Gluon trunk outside autograd, whose backward pass costs the host 20 times as much."""

import os
from typing import Any

from mpsoftmax.gluon.compat import mx

_PIXELS = "pixels"
_SETTINGS = {
    # A GPU idles after each run of this many operators, by default 15. With no limit, the first
    # gradients could not travel until the last were done.
    "MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN": "100",
    "MXNET_SUBGRAPH_VERBOSE": "0",  # Or each CPU context announces oneDNN.
}


class BoundTrunk:
    """The trunk's graph, bound to its parameters on the context of these (N, H, W, 3) pixels."""

    def __init__(self, trunk: Any, pixels: Any, precision: str) -> None:
        ctx, parameters = pixels.context, trunk.collect_params()
        symbol = trunk(mx.sym.var(_PIXELS).transpose((0, 3, 1, 2)))
        self._pixels = mx.nd.zeros(pixels.shape, ctx, precision)
        arrays = {name: p.data(ctx) for name, p in parameters.items()} | {_PIXELS: self._pixels}
        trained = {name: p for name, p in parameters.items() if p.grad_req != "null"}
        for name, value in _SETTINGS.items():
            os.environ.setdefault(name, value)
        self._executor = symbol.bind(
            ctx,
            args=arrays,
            args_grad={name: p.grad(ctx) for name, p in trained.items()},
            grad_req={name: p.grad_req for name, p in trained.items()},
            aux_states=arrays,
        )
        (self._embeddings,) = self._executor.outputs
        self._embeddings.attach_grad()

    def forward(self, pixels: Any) -> Any:
        """The embeddings, as a leaf of autograd's graph."""
        mx.nd.cast(pixels, dtype=self._pixels.dtype, out=self._pixels)
        self._executor.forward(is_train=True)
        return self._embeddings

    def backward(self) -> None:
        """After autograd's backward pass has reached the embeddings."""
        self._executor.backward(self._embeddings.grad)
