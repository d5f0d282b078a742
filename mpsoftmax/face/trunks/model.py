"""A trunk's weights on the host: what the frameworks, the stored folder and the exports share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from mpsoftmax.face.trunks.architectures import Kind, TrunkSpec
from mpsoftmax.face.trunks.layers import Conv, Dense, PReLU, leaves, weight_shapes
from mpsoftmax.face.trunks.vit import initial_weight

Embed = Callable[[np.ndarray], np.ndarray]
"""Maps (N, 3, height, width) uint8 RGB pixels to (N, D) embeddings."""


@dataclass(frozen=True, eq=False)
class Model:
    """A trunk and its weights: for a built-in trunk, float32 under their PyTorch names.

    Other trunks' weights are checked when the trunk is built. `graph` is an imported trunk's JSON.
    `note` tells the user how someone else's file was read. `flip` is whether a mirror image shows
    the same person, as with faces but not with handwriting.
    """

    spec: TrunkSpec
    weights: dict[str, np.ndarray]
    graph: str | None = None
    note: str = ""
    flip: bool = True

    def __post_init__(self) -> None:
        if (self.graph is None) == self.spec.has_graph:
            raise ValueError("a trunk has a graph if, and only if, it came from MXNet or ONNX")
        if self.spec.kind in (Kind.LAYERS, Kind.VIT):
            check_shapes(self, self.spec.shapes())


def check_shapes(model: Model, shapes: Mapping[str, tuple[int, ...]]) -> None:
    trunk = f"the {model.spec.name} trunk"
    for name in sorted(shapes.keys() ^ model.weights.keys()):
        fault = "lacks" if name in shapes else "has no place for"
        raise ValueError(f"{trunk} {fault} the weight {name!r}")
    for name, weight in model.weights.items():
        # A user's module may hold whole numbers too, such as a table of positions.
        whole = model.spec.kind is Kind.USER_CODE and weight.dtype.kind in "biu"
        if weight.shape != shapes[name] or not (weight.dtype == np.float32 or whole):
            raise ValueError(
                f"{name} is {weight.dtype} {weight.shape}, but {trunk} needs float32 {shapes[name]}"
            )


def is_statistic(name: str) -> bool:
    """Whether this is a BatchNorm's running mean or variance, of which each device has its own."""
    return name.endswith(("running_mean", "running_var", "moving_mean", "moving_var"))


def random_model(spec: TrunkSpec, seed: int) -> Model:
    """Untrained weights: one seed gives the same ones in both frameworks and on every rank."""
    generator = np.random.default_rng(seed)
    if spec.kind is Kind.VIT:
        shapes = spec.shapes().items()
        return Model(spec, {name: initial_weight(name, shape, generator) for name, shape in shapes})
    weights = {}
    for prefix, layer in leaves(spec.layers()):
        for name, shape in weight_shapes(layer).items():
            if name in ("bias", "running_mean"):
                weight = np.zeros(shape, np.float32)
            elif isinstance(layer, Conv | Dense):
                weight = layer.std * generator.standard_normal(shape, np.float32)
            else:
                weight = np.full(shape, 0.25 if isinstance(layer, PReLU) else 1, np.float32)
            weights[prefix + name] = weight
    return Model(spec, weights)
