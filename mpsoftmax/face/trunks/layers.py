"""The vocabulary in which a trunk is described, without a framework.

A layer's dotted path through the chains that hold it is the prefix of its weights' names.
"""

from collections.abc import Iterator
from dataclasses import dataclass

PIXEL_MIDPOINT = 127.5  # The first layer sees (pixel - 127.5) / 127.5.
NORM_EPSILON = 1e-5
SHORTCUT = "downsample"


@dataclass(frozen=True)
class Conv:
    """A convolution without a bias, whose initial weights are N(0, std)."""

    inputs: int
    outputs: int
    kernel: tuple[int, int]
    std: float
    stride: int = 1
    padding: int = 0
    groups: int = 1


@dataclass(frozen=True)
class Dense:
    inputs: int
    outputs: int
    std: float
    bias: bool


@dataclass(frozen=True)
class Norm:
    """Batch normalisation of feature maps or, if `flat`, of vectors."""

    channels: int
    flat: bool = False
    learn_scale: bool = True


@dataclass(frozen=True)
class PReLU:
    channels: int


@dataclass(frozen=True)
class ReLU:
    pass


@dataclass(frozen=True)
class MaxPool:
    """Halves the height and the width, rounding down."""


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Chain:
    """Layers in order. With a `shortcut`, what that makes of the input is added to the result."""

    layers: "dict[str, Layer]"
    shortcut: "Chain | None" = None


Layer = Conv | Dense | Norm | PReLU | ReLU | MaxPool | Flatten | Chain


def numbered(*layers: Layer) -> Chain:
    """A chain of layers named 0, 1, ...; an empty one is the identity."""
    return Chain({str(index): layer for index, layer in enumerate(layers)})


def leaves(layer: Layer, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Every layer that is not a chain, with the prefix of its weights' names."""
    if not isinstance(layer, Chain):
        yield prefix, layer
        return
    for name, child in layer.layers.items():
        yield from leaves(child, f"{prefix}{name}.")
    if layer.shortcut is not None:
        yield from leaves(layer.shortcut, f"{prefix}{SHORTCUT}.")


def weight_shapes(layer: Layer) -> dict[str, tuple[int, ...]]:
    """The arrays of one leaf, in the order in which ONNX operators take them."""
    match layer:
        case Conv():
            return {"weight": (layer.outputs, layer.inputs // layer.groups, *layer.kernel)}
        case Dense(bias=True):
            return {"weight": (layer.outputs, layer.inputs), "bias": (layer.outputs,)}
        case Dense():
            return {"weight": (layer.outputs, layer.inputs)}
        case Norm():
            names = ("weight", "bias", "running_mean", "running_var")
            return dict.fromkeys(names, (layer.channels,))
        case PReLU():
            return {"weight": (layer.channels,)}
    return {}
