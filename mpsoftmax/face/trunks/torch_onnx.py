"""Runs the layers of an imported ONNX model in PyTorch. Settings keep ONNX's names and defaults."""

import json
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from mpsoftmax.face.trunks.model import Model

Settings = dict[str, Any]


class OnnxNetwork(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        graph = json.loads(model.graph or "")
        self._layers = graph["layers"]
        for layer in self._layers:
            op, settings = layer["op"], layer["settings"]
            if op == "BatchNormalization":  # A module, whose statistics a skipped step restores.
                kind = nn.BatchNorm2d if settings["dimensions"] == 4 else nn.BatchNorm1d
                self.add_module(layer["output"], kind(settings["size"], settings["epsilon"]))
            elif op not in (*_OPERATORS, "Dropout"):
                raise ValueError(f"the operator {op} needs a newer mpsoftmax")
        for name in sorted(name for name in model.weights if "." not in name):
            empty = torch.empty(model.weights[name].shape)
            if name in graph["frozen"]:
                self.register_buffer(name, empty)
            else:
                self.register_parameter(name, nn.Parameter(empty))

    def forward(self, images: Tensor) -> Tensor:
        values = {"input": images}
        for layer in self._layers:
            op, settings = layer["op"], layer["settings"]
            inputs = [
                x and (values[x] if x in values else getattr(self, x)) for x in layer["inputs"]
            ]
            if op == "BatchNormalization":
                norm, (x,) = getattr(self, layer["output"]), inputs
                result = norm(x.to(norm.weight.dtype) if x.ndim == 2 else x)
            elif op == "Dropout":
                result = functional.dropout(inputs[0], settings.get("ratio", 0.5), self.training)
            else:
                result = _OPERATORS[op](settings, *inputs)
            values[layer["output"]] = result
        return result


def _padded(x: Tensor, pads: list[int], value: float = 0) -> tuple[Tensor, list[int]]:
    """PyTorch's layers pad both sides alike, so uneven padding is added beforehand."""
    top, left, bottom, right = pads
    if (top, left) == (bottom, right):
        return x, [top, left]
    return functional.pad(x, [left, right, top, bottom], value=value), [0, 0]


def _conv(s: Settings, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    x, padding = _padded(x, s.get("pads", [0] * 4))
    strides, dilations, groups = (s.get(key, 1) for key in ("strides", "dilations", "group"))
    return functional.conv2d(x, weight, bias, strides, padding, dilations, groups)


def _max_pool(s: Settings, x: Tensor) -> Tensor:
    x, padding = _padded(x, s["pads"], -math.inf)
    strides, dilations, ceil = s.get("strides", 1), s.get("dilations", 1), bool(s.get("ceil_mode"))
    return functional.max_pool2d(x, s["kernel_shape"], strides, padding, dilations, ceil)


def _average_pool(s: Settings, x: Tensor) -> Tensor:
    def mean(maps: Tensor) -> Tensor:
        maps, padding = _padded(maps, s["pads"])
        kernel, strides, ceil = s["kernel_shape"], s.get("strides", 1), bool(s.get("ceil_mode"))
        return functional.avg_pool2d(maps, kernel, strides, padding, ceil)

    counts_padding = s.get("count_include_pad") or not any(s["pads"])
    return mean(x) if counts_padding else mean(x) / mean(torch.ones_like(x[:1, :1]))


def _gemm(s: Settings, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.T if s.get("transA") else x) @ (weight.T if s.get("transB") else weight)
    product = product * s.get("alpha", 1)
    return product if bias is None else product + bias * s.get("beta", 1)


def _prelu(_: Settings, x: Tensor, slopes: Tensor) -> Tensor:
    if slopes.numel() == 1 or slopes.shape[1 - x.ndim :] == (x.shape[1], *[1] * (x.ndim - 2)):
        return functional.prelu(x, slopes.flatten())
    return torch.where(x < 0, x * slopes, x)


def _layer_norm(s: Settings, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.layer_norm(
        x, x.shape[s.get("axis", -1) :], scale, bias, s.get("epsilon", 1e-5)
    )


def _slice(s: Settings, x: Tensor) -> Tensor:
    count = len(s["starts"])
    axes, steps = s.get("axes", range(count)), s.get("steps", [1] * count)
    for start, end, axis, step in zip(s["starts"], s["ends"], axes, steps):
        if step < 0:
            x, start, end, step = x.flip(axis), -1 - start, -1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


def _pad(s: Settings, x: Tensor) -> Tensor:
    axes = [axis % x.ndim for axis in s.get("axes", range(x.ndim))]
    sides = dict(zip(axes, zip(s["pads"], s["pads"][len(axes) :])))
    pads = [side for axis in reversed(range(1, x.ndim)) for side in sides.get(axis, (0, 0))]
    mode: str = s.get("mode", "constant")
    if mode == "constant":
        return functional.pad(x, pads, value=s.get("value", 0))
    return functional.pad(x, pads[:4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _reducing(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda s, x: function(x, dim=s.get("axes"), keepdim=bool(s.get("keepdims", 1)))


def _plain(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: function(*inputs)


def _folding(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda _, *inputs: reduce(function, inputs)


_OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Add": _plain(operator.add),
    "AveragePool": _average_pool,
    "Clip": lambda s, x: x.clamp(s.get("min", -math.inf), s.get("max", math.inf)),
    "Concat": lambda s, *inputs: torch.cat(inputs, s["axis"]),
    "Conv": _conv,
    "Div": _plain(operator.truediv),
    "Erf": _plain(torch.erf),
    "Expand": lambda s, x: x.expand(-1, *s["shape"]),
    "Gelu": lambda s, x: functional.gelu(x, approximate=s.get("approximate", "none")),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda _, x: x.mean(tuple(range(2, x.ndim)), keepdim=True),
    "HardSigmoid": lambda s, x: (x * s.get("alpha", 0.2) + s.get("beta", 0.5)).clamp(0, 1),
    "HardSwish": _plain(functional.hardswish),
    "Identity": lambda _, x: x,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda s, x: functional.leaky_relu(x, s.get("alpha", 0.01)),
    "LpNormalization": lambda s, x: functional.normalize(x, s.get("p", 2), s.get("axis", -1)),
    "MatMul": _plain(operator.matmul),
    "Max": _folding(torch.maximum),
    "MaxPool": _max_pool,
    "Min": _folding(torch.minimum),
    "Mul": _plain(operator.mul),
    "PRelu": _prelu,
    "Pad": _pad,
    "Pow": _plain(operator.pow),
    "ReduceL2": _reducing(torch.linalg.vector_norm),
    "ReduceMean": _reducing(torch.mean),
    "ReduceSum": _reducing(torch.sum),
    "Relu": _plain(torch.relu),
    "Reshape": lambda s, x: x.reshape(-1, *s["shape"]),
    "ReverseChannels": lambda _, x: x.flip(1),
    "Sigmoid": _plain(torch.sigmoid),
    "Slice": _slice,
    "Softmax": lambda s, x: x.softmax(s.get("axis", -1)),
    "Sqrt": _plain(torch.sqrt),
    "Sub": _plain(operator.sub),
    "Sum": _folding(operator.add),
    "Tanh": _plain(torch.tanh),
    "Transpose": lambda s, x: x.permute(s.get("perm") or [*reversed(range(x.ndim))]),
}
