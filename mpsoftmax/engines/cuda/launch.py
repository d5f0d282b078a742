"""Compiles the kernels with MXNet's `rtc` on first use, and launches them."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

import numpy as np

from mpsoftmax.core.ops import TINY_SQUARE, Array, Ops
from mpsoftmax.core.passes import FLOOR, ForwardPass

WARP = 32
# What each batch row's exponentials add up to in a block. In float16, more would let class rows
# with large elements overflow their product, and less would lose the smallest exponentials.
ROW_TOTAL = 256.0
_THREADS = 256
_KEPT_INTEGERS = 4096
_C_TYPES = {"float32": "float", "float16": "__half"}


class KernelOps(Ops, Protocol):
    """What the engine needs of MXNet beyond the core's verbs."""

    ctx: Any

    @staticmethod
    def compile_kernel(source: str, name: str, signature: str) -> Any:
        """An `mx.rtc.CudaKernel`."""

    def integers(self, host: np.ndarray) -> Array:
        """An int32 array on the device."""

    def sort(self, a: Array) -> tuple[Array, Array]:
        """An int32 vector in ascending order, and each element's int32 place in `a`."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def logit_function(forward: ForwardPass) -> tuple[int, float]:
    """The number and the `limit` of `LogitFunction` in exponentials.cu."""
    options = forward.options
    if options.softcap is not None:
        return 1, options.softcap
    if options.interclass_threshold is not None:
        return 2, options.interclass_threshold * options.scale
    return 0 if forward.curriculum is None else 3, options.scale


class Constants(NamedTuple):
    """What the kernels are compiled for. Their source has these names in capitals."""

    dtype: str = "float32"  # of the products' operands: `operand_t`
    width: int = 1
    unit_rows: bool = False
    unit_embeddings: bool = False
    bias: bool = False
    smoothing: bool = False
    logit_function: int = 0  # see `logit_function`
    centers: int = 1
    weighted: bool = False  # whether a sample's drawn classes stand for those left out
    several_labels: bool = False  # whether a row of logits hides more than one
    drawn: bool = False  # whether a gradient comes from draws, and has no product
    of_bias: bool = False  # whether a gradient kernel works on the bias, or on the weight

    @classmethod
    def of(cls, forward: ForwardPass) -> Constants:
        options = forward.options
        return cls(
            forward.dtype,
            options.width,
            options.unit_weights,
            options.unit_embeddings,
            options.bias,
            options.label_smoothing > 0,
            logit_function(forward)[0],
            options.sub_centers,
        )

    @property
    def stride(self) -> int:
        """The width of the forward products' operands. Tensor cores need a multiple of 8."""
        return round_up(self.width, 8)

    @property
    def gradient_stride(self) -> int:
        """The width of the weight-gradient product, where the bias has one more column."""
        return round_up(self.width + self.bias, 8)


class Grid(NamedTuple):
    blocks: int
    threads: int


def thread_each(count: int) -> Grid:
    threads = min(_THREADS, round_up(count, WARP))
    return Grid(-(-count // threads), threads)


def warp_each(rows: int) -> Grid:
    return thread_each(rows * WARP)


def _read(name: str) -> str:
    text = (files(__package__) / "kernels" / name).read_text("utf-8")
    return re.sub(r'#include "(.+)"', lambda found: _read(found[1]), text)


def source(name: str, constants: Constants) -> str:
    """The whole text of one kernel's module."""
    whole = [*constants._fields[1:], "stride", "gradient_stride"]
    lines = [f"constexpr int {key.upper()} = {getattr(constants, key):d};" for key in whole]
    reals = {"FLOOR": FLOOR, "ROW_TOTAL": ROW_TOTAL, "TINY_SQUARE": TINY_SQUARE}
    lines += [f"constexpr float {key} = {value};" for key, value in reals.items()]
    text = "\n".join([*lines, _read("half.cuh"), _read("common.cuh"), _read(f"{name}.cu")])
    return text.replace("operand_t", _C_TYPES[constants.dtype])


class _Kernel(NamedTuple):
    compiled: Any
    # The places of the `int` arguments; and those of the rest, with their declarations.
    integers: list[int]
    others: list[tuple[int, str]]


@cache
def _compiled(compiler: Callable[[str, str, str], Any], name: str, constants: Constants) -> _Kernel:
    """Each kernel has a module of its own, since MXNet selects the device only to load a module.

    Its `int` parameters become one array: MXNet takes as long to pass a number as to launch.
    """
    text = source(name, constants)
    (declared,) = re.findall(rf" {name}\(([^)]*)\) {{", text)
    parameters = list(enumerate(" ".join(part.split()) for part in declared.split(",")))
    integers = [(place, p) for place, p in parameters if p.startswith("int ")]
    others = [parameter for parameter in parameters if parameter not in integers]
    signature = ", ".join(["const int* integers", *(p for _, p in others)])
    unpacking = "".join(f" const {p} = integers[{n}];" for n, (_, p) in enumerate(integers))
    text = text.replace(f"({declared}) {{", f"({signature}) {{{unpacking}")
    compiled = compiler(text, name, signature.replace(" __restrict__", ""))
    return _Kernel(compiled, [place for place, _ in integers], others)


class Launcher:
    """Queues kernels on one GPU.

    MXNet orders them by their arrays: `const` ones are read, and the others written. It would wait
    for ever on an array, or two views of one, that is given both ways.
    """

    def __init__(self, ops: KernelOps) -> None:
        self.ops = ops
        self._unused: dict[str, Any] = {}
        self._integers: dict[tuple[int, ...], Array] = {}

    def __call__(self, name: str, constants: Constants, grid: Grid, *arguments: Any) -> None:
        """An array that the kernel will not touch may be None."""
        kernel = _compiled(self.ops.compile_kernel, name, constants)
        given = [self._on_device(tuple([arguments[place] for place in kernel.integers]))]
        given += [
            self._placeholder(parameter) if arguments[place] is None else arguments[place]
            for place, parameter in kernel.others
        ]
        kernel.compiled.launch(given, self.ops.ctx, (grid.blocks, 1, 1), (grid.threads, 1, 1))

    def _on_device(self, integers: tuple[int, ...]) -> Array:
        if integers not in self._integers:
            if len(self._integers) == _KEPT_INTEGERS:
                self._integers.clear()
            self._integers[integers] = self.ops.integers(np.array(integers))
        return self._integers[integers]

    def _placeholder(self, parameter: str) -> Any:
        if parameter not in self._unused:
            c_type = parameter.removeprefix("const ").partition("*")[0]
            dtype = {"int": "int32", "float": "float32", "__half": "float16"}[c_type]
            self._unused[parameter] = self.ops.empty((1,), dtype)
        return self._unused[parameter]
