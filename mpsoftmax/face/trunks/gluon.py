"""Builds a trunk in Gluon."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsoftmax.face.trunks import layers
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.gluon.compat import mx

nn = mx.gluon.nn

_STORED_NAMES = {"gamma": "weight", "beta": "bias", "alpha": "weight"}
# MXNet caches CPU BatchNorm kernels by shape and epsilon. With AVX-512 it crashes in inference when
# vectors get the kernel of equally wide 1×1 maps, so their epsilon differs in its last bits.
_FLAT_EPSILON = layers.NORM_EPSILON * (1 + 2**-22)


class _TrainablePReLU(mx.gluon.nn.PReLU):
    """In a hybridized block, MXNet's own operator gives the slopes a wrong gradient.

    It overwrites the upstream gradient before it has summed theirs, which scales that by the slope.
    """

    def hybrid_forward(self, ops: Any, x: Any, alpha: Any) -> Any:
        return ops.relu(x) + ops.broadcast_mul(ops.minimum(x, 0), alpha.reshape((1, -1, 1, 1)))


class _Chain(mx.gluon.HybridBlock):
    def __init__(self, chain: layers.Chain, prefix: str, prelu: type) -> None:
        super().__init__(prefix=prefix)
        self.body = nn.HybridSequential(prefix=prefix)
        for name, layer in chain.layers.items():
            self.body.add(_build(layer, f"{prefix}{name}.", prelu))
        self.residual = chain.shortcut is not None
        if chain.shortcut is not None:
            self.shortcut = _Chain(chain.shortcut, f"{prefix}{layers.SHORTCUT}.", prelu)

    def hybrid_forward(self, ops: Any, x: Any) -> Any:
        y = self.body(x) if len(self.body) else x
        return y + self.shortcut(x) if self.residual else y


class Trunk(_Chain):
    """Maps (N, 3, height, width) RGB pixels, 0 to 255 in the weights' type, to embeddings.

    It comes initialised, with a copy of the model's weights on every context. `for_export` builds
    it from the operators that converters know, and such a trunk must not be trained.
    """

    def __init__(self, model: Model, ctx: Sequence[Any], for_export: bool = False) -> None:
        super().__init__(model.spec.layers(), "", nn.PReLU if for_export else _TrainablePReLU)
        self.spec = model.spec
        for name, parameter in self._stored_parameters().items():
            weight = model.weights[name]
            parameter.shape = weight.shape
            parameter.initialize(mx.init.Zero(), ctx=list(ctx))
            parameter.set_data(mx.nd.array(weight))

    def hybrid_forward(self, ops: Any, x: Any) -> Any:
        # The converters of InsightFace's MXNet models look for a subtraction and a product.
        scaled = (x - layers.PIXEL_MIDPOINT) * (1 / layers.PIXEL_MIDPOINT)
        return super().hybrid_forward(ops, scaled)

    def to_model(self) -> Model:
        """A copy of the current weights, with running statistics averaged over the devices."""
        weights = {}
        for name, parameter in self._stored_parameters().items():
            copies = parameter.list_data() if ".running_" in name else parameter.list_data()[:1]
            mean = np.mean([copy.asnumpy() for copy in copies], axis=0, dtype=np.float64)
            weights[name] = mean.astype(np.float32)
        return Model(self.spec, weights)

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        """Embeds a host batch on the first context, with that context's running statistics."""
        first = next(iter(self.collect_params().values())).list_data()[0]
        with mx.autograd.pause():
            embeddings = self(mx.nd.array(pixels, ctx=first.context, dtype=first.dtype))
        return embeddings.asnumpy().astype(np.float32)

    def _stored_parameters(self) -> dict[str, Any]:
        parameters = {}
        for name, parameter in self.collect_params().items():
            path, _, role = name.rpartition(".")
            parameters[f"{path}.{_STORED_NAMES.get(role, role)}"] = parameter
        return parameters


def _build(layer: layers.Layer, prefix: str, prelu: type) -> Any:
    match layer:
        case layers.Conv(_, outputs, kernel, _, stride, padding, groups):
            return nn.Conv2D(
                outputs, kernel, stride, padding, groups=groups, use_bias=False, prefix=prefix
            )
        case layers.Dense():
            return nn.Dense(layer.outputs, use_bias=layer.bias, prefix=prefix)
        case layers.Norm():
            epsilon = _FLAT_EPSILON if layer.flat else layers.NORM_EPSILON
            norm = nn.BatchNorm(epsilon=epsilon, prefix=prefix)
            if not layer.learn_scale:  # scale=False would also ignore a loaded scale.
                norm.gamma.grad_req = "null"
            return norm
        case layers.PReLU():
            return prelu(in_channels=layer.channels, prefix=prefix)
        case layers.ReLU():
            return nn.Activation("relu", prefix=prefix)
        case layers.MaxPool():
            return nn.MaxPool2D(2, prefix=prefix)
        case layers.Flatten():
            return nn.Flatten(prefix=prefix)
        case layers.Chain():
            return _Chain(layer, prefix, prelu)
