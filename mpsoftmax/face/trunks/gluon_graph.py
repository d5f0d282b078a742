"""A Gluon trunk that is a symbol: one from an MXNet checkpoint, or a trace of a user's block."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpsoftmax.face.export.names import MXNET_INPUT
from mpsoftmax.face.trunks import symbol_repairs, user_code
from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.layers import PIXEL_MIDPOINT
from mpsoftmax.face.trunks.model import Model, check_shapes, is_statistic
from mpsoftmax.gluon.compat import mx


def scaled(pixels: Any) -> Any:
    """To [-1, 1]. Converters of InsightFace's MXNet models look for a subtraction and a product."""
    return (pixels - PIXEL_MIDPOINT) * (1 / PIXEL_MIDPOINT)


def set_weights(parameters: dict[str, Any], model: Model, ctx: Sequence[Any]) -> None:
    for name, parameter in parameters.items():
        parameter.shape = model.weights[name].shape
        parameter.initialize(mx.init.Zero(), ctx=list(ctx), force_reinit=True)
        parameter.set_data(mx.nd.array(model.weights[name], dtype=parameter.dtype))


def host_weights(parameters: dict[str, Any]) -> dict[str, np.ndarray]:
    """Float32 copies, with running statistics averaged over the devices."""
    weights = {}
    for name, parameter in parameters.items():
        copies = parameter.list_data() if is_statistic(name) else parameter.list_data()[:1]
        mean = np.mean([copy.asnumpy() for copy in copies], axis=0, dtype=np.float64)
        weights[name] = mean.astype(np.float32)
    return weights


def embed_with(block: Any, pixels: np.ndarray) -> np.ndarray:
    """Embeds a host batch on the first context, with that context's running statistics."""
    first = next(iter(block.collect_params().values())).list_data()[0]
    with mx.autograd.pause():
        embeddings = block(mx.nd.array(pixels, ctx=first.context, dtype=first.dtype))
    return embeddings.asnumpy().astype(np.float32)


class _Graph(mx.gluon.SymbolBlock):
    """Without a `graph`, it traces the user's block and shares its parameters."""

    def __init__(self, spec: TrunkSpec, graph: str | None, for_export: bool = False) -> None:
        symbol, shared = _traced(spec) if graph is None else (mx.sym.load_json(graph), None)
        with user_code.trying_images(spec):
            weights, (output,), statistics = symbol.infer_shape(data=(2, 3, *spec.image_size))
            self.symbol = symbol_repairs.repaired(symbol, spec.image_size, keep_prelu=for_export)
        user_code.check_output(spec, output)
        names = symbol.list_arguments() + symbol.list_auxiliary_states()
        self.shapes = {n: s for n, s in zip(names, weights + statistics) if n != MXNET_INPUT}
        super().__init__(self.symbol, mx.sym.var(MXNET_INPUT, dtype=np.float32), shared)
        for name, attributes in symbol.attr_dict().items():
            if name in self.shapes:
                self.params[name].lr_mult = float(attributes.get("__lr_mult__", 1))
                self.params[name].wd_mult = float(attributes.get("__wd_mult__", 1))
        for name in symbol_repairs.unused_scales(symbol):
            self.params[name].grad_req = "null"


class GraphTrunk(_Graph):
    """It has the interface of `gluon.Trunk`."""

    def __init__(self, model: Model, ctx: Sequence[Any], for_export: bool = False) -> None:
        super().__init__(model.spec, model.graph, for_export)
        check_shapes(model, self.shapes)
        self.spec, self._model = model.spec, replace(model, weights={})
        set_weights(self.params, model, ctx)

    def cast(self, dtype: Any) -> None:
        """Each parameter gets the type that its operator wants for pixels of this type."""
        weights, _, statistics = self.symbol.infer_type(data=dtype)
        names = self.symbol.list_arguments() + self.symbol.list_auxiliary_states()
        for name, kind in zip(names, weights + statistics):
            if name != MXNET_INPUT:
                self.params[name].cast(kind)

    def to_model(self) -> Model:
        return replace(self._model, weights=host_weights(self.params))

    def embed(self, pixels: np.ndarray) -> np.ndarray:
        return embed_with(self, pixels)


def users_model(spec: TrunkSpec, seed: int) -> Model:
    mx.random.seed(seed)
    block = _Graph(spec, None)
    for parameter in block.params.values():
        try:
            parameter.reset_ctx(mx.cpu())
        except ValueError:  # The user's function has not initialised it.
            parameter.initialize(ctx=mx.cpu(), default_init=mx.init.Xavier(magnitude=2))
    with user_code.trying_images(spec):
        block(mx.nd.zeros((2, 3, *spec.image_size))).wait_to_read()  # Ends deferred initialisation.
    return Model(spec, host_weights(block.params))


def _traced(spec: TrunkSpec) -> tuple[Any, Any]:
    # Gluon numbers its layers through the whole process. Stored names need a fresh count.
    with mx.name.NameManager():
        block = user_code.build_network(spec)
        with user_code.blaming(f"the trunk {spec.name} cannot be hybridized"):
            output = block(scaled(mx.sym.var(MXNET_INPUT)))
    if not isinstance(output, mx.sym.Symbol) or len(output) != 1:
        raise ValueError(f"the trunk {spec.name} gives {len(output)} outputs, not the embeddings")
    return output, block.collect_params()
