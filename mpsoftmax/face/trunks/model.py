"""A trunk's weights on the host: what the frameworks, the stored folder and the exports share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mpsoftmax.face.trunks.architectures import TrunkSpec
from mpsoftmax.face.trunks.layers import Conv, Dense, PReLU, leaves, weight_shapes

Embed = Callable[[np.ndarray], np.ndarray]
"""Maps (N, 3, height, width) uint8 RGB pixels to (N, D) embeddings."""


@dataclass(frozen=True, eq=False)
class Model:
    """A trunk and its float32 weights, under their PyTorch names."""

    spec: TrunkSpec
    weights: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        shapes = self.spec.shapes()
        for name in sorted(shapes.keys() ^ self.weights.keys()):
            fault = "lacks" if name in shapes else "has no place for"
            raise ValueError(f"the {self.spec.name} trunk {fault} the weight {name!r}")
        for name, weight in self.weights.items():
            if weight.shape != shapes[name] or weight.dtype != np.float32:
                raise ValueError(
                    f"{name} is {weight.dtype} {weight.shape}, "
                    f"but the {self.spec.name} trunk needs float32 {shapes[name]}"
                )


def random_model(spec: TrunkSpec, seed: int) -> Model:
    """Untrained weights: one seed gives the same ones in both frameworks and on every rank."""
    generator = np.random.default_rng(seed)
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
