"""Builds a trunk in Gluon."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpsoftmax.face.trunks import layers
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.gluon_graph import (
    GraphTrunk,
    embed_with,
    host_weights,
    scaled,
    set_weights,
)
from mpsoftmax.face.trunks.gluon_inference import frozen_embed
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.face.trunks.symbol_repairs import FLAT_EPSILON_FACTOR
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.prelu import prelu

nn = mx.gluon.nn

_STORED_NAMES = {"gamma": "weight", "beta": "bias", "alpha": "weight"}


class _TrainablePReLU(mx.gluon.nn.PReLU):
    def hybrid_forward(self, ops: Any, x: Any, alpha: Any) -> Any:
        return prelu(ops, x, alpha, ndim=4)


class _Chain(mx.gluon.HybridBlock):
    def __init__(self, chain: layers.Chain, prefix: str, activation: type) -> None:
        super().__init__(prefix=prefix)
        self.body = nn.HybridSequential(prefix=prefix)
        for name, layer in chain.layers.items():
            self.body.add(_build(layer, f"{prefix}{name}.", activation))
        self.residual = chain.shortcut is not None
        if chain.shortcut is not None:
            self.shortcut = _Chain(chain.shortcut, f"{prefix}{layers.SHORTCUT}.", activation)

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
        set_weights(self._stored_parameters(), model, ctx)

    def hybrid_forward(self, ops: Any, x: Any) -> Any:
        return super().hybrid_forward(ops, scaled(x))

    def to_model(self) -> Model:
        """A copy of the current weights, with running statistics averaged over the devices."""
        return Model(self.spec, host_weights(self._stored_parameters()))

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        return embed_with(self, pixels)

    def _stored_parameters(self) -> dict[str, Any]:
        parameters = {}
        for name, parameter in self.collect_params().items():
            path, _, role = name.rpartition(".")
            parameters[f"{path}.{_STORED_NAMES.get(role, role)}"] = parameter
        return parameters


def build_trunk(model: Model, ctx: Sequence[Any], for_export: bool = False) -> Trunk | GraphTrunk:
    return (Trunk if model.spec.kind is Kind.LAYERS else GraphTrunk)(model, ctx, for_export)


def embedder(model: Model, ctx: Any) -> Embed:
    return frozen_embed(build_trunk(model, [ctx], for_export=True), model.spec.image_size, ctx)


def _build(layer: layers.Layer, prefix: str, activation: type) -> Any:
    match layer:
        case layers.Conv(_, outputs, kernel, _, stride, padding, groups):
            return nn.Conv2D(
                outputs, kernel, stride, padding, groups=groups, use_bias=False, prefix=prefix
            )
        case layers.Dense():
            return nn.Dense(layer.outputs, use_bias=layer.bias, prefix=prefix)
        case layers.Norm():
            epsilon = layers.NORM_EPSILON * (FLAT_EPSILON_FACTOR if layer.flat else 1)
            norm = nn.BatchNorm(epsilon=epsilon, prefix=prefix)
            if not layer.learn_scale:  # scale=False would also ignore a loaded scale.
                norm.gamma.grad_req = "null"
            return norm
        case layers.PReLU():
            return activation(in_channels=layer.channels, prefix=prefix)
        case layers.ReLU():
            return nn.Activation("relu", prefix=prefix)
        case layers.MaxPool():
            return nn.MaxPool2D(2, prefix=prefix)
        case layers.Flatten():
            return nn.Flatten(prefix=prefix)
        case layers.Chain():
            return _Chain(layer, prefix, activation)
