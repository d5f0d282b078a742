"""The trunks. Those that arcface_torch has too have its weight names and shapes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial

from mpsoftmax.face.trunks.layers import (
    Chain,
    Conv,
    Dense,
    Flatten,
    Layer,
    MaxPool,
    Norm,
    PReLU,
    ReLU,
    leaves,
    numbered,
    weight_shapes,
)
from mpsoftmax.face.trunks.vit import PATCH, VITS, count_tokens, vit_shapes

USUAL_IMAGE_SIZE = (112, 112)
MIN_SIDE, MAX_SIDE = 8, 1024
MAX_EMBEDDING_SIZE = 8192
SYMBOL = "mxnet_symbol"  # The name of every trunk that came from a `*-symbol.json`.
ONNX_GRAPH = "onnx_graph"  # The same for ONNX files, and for MXNet's when PyTorch trains them.


class Kind(Enum):
    LAYERS = auto()  # Described below, for both frameworks.
    VIT = auto()
    SYMBOL = auto()
    ONNX = auto()
    USER_CODE = auto()


def kind_of(name: str) -> Kind:
    if name in ARCHITECTURES:
        return Kind.LAYERS
    if name in VITS:
        return Kind.VIT
    if name == SYMBOL:
        return Kind.SYMBOL
    if name == ONNX_GRAPH:
        return Kind.ONNX
    if re.fullmatch(r"\w[\w.-]*(?<!\.py):\w+", name):
        return Kind.USER_CODE
    raise ValueError(
        f"unknown trunk {name!r}: choose from {', '.join(BUILT_IN)}, "
        "or name your own code as in an import, package.module:function"
    )


@dataclass(frozen=True)
class TrunkSpec:
    """Which trunk, how wide its embedding is, and the (height, width) of its RGB input."""

    name: str
    embedding_size: int = 512
    image_size: tuple[int, int] = USUAL_IMAGE_SIZE

    def __post_init__(self) -> None:
        shortest = PATCH if self.kind is Kind.VIT else MIN_SIDE
        if not _is_within(self.embedding_size, 1, MAX_EMBEDDING_SIZE):
            raise ValueError(
                f"embedding size {self.embedding_size!r} is not a whole number "
                f"from 1 to {MAX_EMBEDDING_SIZE}"
            )
        sides = tuple(self.image_size)
        if len(sides) != 2 or not all(_is_within(side, shortest, MAX_SIDE) for side in sides):
            raise ValueError(
                f"image size {self.image_size!r} is not a height and a width "
                f"from {shortest} to {MAX_SIDE}"
            )
        object.__setattr__(self, "image_size", sides)  # YAML and JSON give lists.

    @property
    def kind(self) -> Kind:
        return kind_of(self.name)

    @property
    def has_graph(self) -> bool:
        """Whether a model's file, and no name, says what its layers are."""
        return self.kind in (Kind.SYMBOL, Kind.ONNX)

    def layers(self) -> Chain:
        return ARCHITECTURES[self.name](self)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight and running statistic of a built-in trunk, by name."""
        if self.kind is Kind.VIT:
            return vit_shapes(VITS[self.name], count_tokens(self.image_size), self.embedding_size)
        return {
            prefix + name: shape
            for prefix, layer in leaves(self.layers())
            for name, shape in weight_shapes(layer).items()
        }


def _is_within(value: object, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _after_four_strides(spec: TrunkSpec) -> tuple[int, int]:
    height, width = spec.image_size
    return -(-height // 16), -(-width // 16)


def _projection(inputs: int, spec: TrunkSpec, bias: bool) -> Dense:
    return Dense(inputs, spec.embedding_size, std=(3 * inputs) ** -0.5, bias=bias)


def _iresnet_conv(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> Conv:
    return Conv(inputs, outputs, (side, side), std=0.1, stride=stride, padding=side // 2)


def _iresnet_unit(inputs: int, outputs: int, stride: int) -> Chain:
    body: dict[str, Layer] = {
        "bn1": Norm(inputs),
        "conv1": _iresnet_conv(inputs, outputs),
        "bn2": Norm(outputs),
        "prelu": PReLU(outputs),
        "conv2": _iresnet_conv(outputs, outputs, stride=stride),
        "bn3": Norm(outputs),
    }
    if stride == 1:
        return Chain(body, shortcut=numbered())
    return Chain(body, numbered(_iresnet_conv(inputs, outputs, 1, stride), Norm(outputs)))


def _iresnet(depths: tuple[int, ...], spec: TrunkSpec) -> Chain:
    layers: dict[str, Layer] = {"conv1": _iresnet_conv(3, 64), "bn1": Norm(64), "prelu": PReLU(64)}
    inputs = 64
    for stage, (depth, outputs) in enumerate(zip(depths, (64, 128, 256, 512), strict=True), 1):
        rest = [_iresnet_unit(outputs, outputs, stride=1)] * (depth - 1)
        layers[f"layer{stage}"] = numbered(_iresnet_unit(inputs, outputs, stride=2), *rest)
        inputs = outputs
    height, width = _after_four_strides(spec)
    layers["bn2"] = Norm(512)
    layers["flatten"] = Flatten()
    layers["fc"] = _projection(512 * height * width, spec, bias=True)
    layers["features"] = Norm(spec.embedding_size, flat=True, learn_scale=False)
    return Chain(layers)


def _nested(*layers: Layer) -> Chain:
    """arcface_torch's MobileFaceNet keeps each group of layers under the name `layers`."""
    return Chain({"layers": numbered(*layers)})


def _mobile_conv(
    inputs: int, outputs: int, side: int = 1, stride: int = 1, groups: int = 1, linear: bool = False
) -> Chain:
    std = (2 / outputs) ** 0.5 / side
    conv = Conv(inputs, outputs, (side, side), std, stride, side // 2, groups)
    return _nested(conv, Norm(outputs), *([] if linear else [PReLU(outputs)]))


def _bottleneck(inputs: int, hidden: int, outputs: int, stride: int) -> Chain:
    body = _nested(
        _mobile_conv(inputs, hidden),
        _mobile_conv(hidden, hidden, 3, stride, groups=hidden),
        _mobile_conv(hidden, outputs, linear=True),
    )
    return replace(body, shortcut=numbered()) if stride == 1 else body


def _mobilefacenet(narrow: int, depths: tuple[int, ...], spec: TrunkSpec) -> Chain:
    def stage(channels: int, hidden: int, depth: int) -> Chain:
        return _nested(*[_bottleneck(channels, hidden, channels, stride=1)] * depth)

    wide, plain = 2 * narrow, _mobile_conv(narrow, narrow, 3, groups=64)
    body = [
        _mobile_conv(3, narrow, 3, stride=2),
        plain if depths[0] == 1 else stage(narrow, 128, depths[0]),
        _bottleneck(narrow, 128, narrow, stride=2),
        stage(narrow, 128, depths[1]),
        _bottleneck(narrow, 256, wide, stride=2),
        stage(wide, 256, depths[2]),
        _bottleneck(wide, 512, wide, stride=2),
        stage(wide, 256, depths[3]),
    ]
    height, width = _after_four_strides(spec)
    whole_map = Conv(512, 512, (height, width), (2 / (512 * height * width)) ** 0.5, groups=512)
    features = _nested(
        _nested(whole_map, Norm(512)),
        Flatten(),
        Dense(512, spec.embedding_size, std=(2 / spec.embedding_size) ** 0.5, bias=False),
        Norm(spec.embedding_size, flat=True),
    )
    return Chain(
        {"layers": numbered(*body), "conv_sep": _mobile_conv(wide, 512), "features": features}
    )


def _small(spec: TrunkSpec) -> Chain:
    layers: dict[str, Layer] = {}
    for stage, (inputs, outputs) in enumerate([(3, 16), (16, 32), (32, 64)], 1):
        conv = Conv(inputs, outputs, (3, 3), std=(2 / (9 * inputs)) ** 0.5, padding=1)
        # Pooling commutes with ReLU, and leaves it a quarter of the work.
        layers[f"stage{stage}"] = numbered(conv, Norm(outputs), MaxPool(), ReLU())
    height, width = spec.image_size
    layers["flatten"] = Flatten()
    layers["fc"] = _projection(64 * (height // 8) * (width // 8), spec, bias=False)
    layers["features"] = Norm(spec.embedding_size, flat=True)
    return Chain(layers)


ARCHITECTURES: dict[str, Callable[[TrunkSpec], Chain]] = {
    "iresnet18": partial(_iresnet, (2, 2, 2, 2)),
    "iresnet34": partial(_iresnet, (3, 4, 6, 3)),
    "iresnet50": partial(_iresnet, (3, 4, 14, 3)),
    "iresnet100": partial(_iresnet, (3, 13, 30, 3)),
    "iresnet200": partial(_iresnet, (6, 26, 60, 6)),
    "mobilefacenet": partial(_mobilefacenet, 128, (1, 4, 6, 2)),
    "mobilefacenet_large": partial(_mobilefacenet, 256, (2, 8, 12, 4)),
    "small": _small,
}
BUILT_IN = (*ARCHITECTURES, *VITS)
