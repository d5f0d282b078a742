"""Works on many small arrays as one vector, since each operator costs the Python thread dearly."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from mpsoftmax.core.partition import as_slice, consecutive
from mpsoftmax.gluon.compat import mx
from mpsoftmax.gluon.holder import squared_norm
from mpsoftmax.gluon.ndarray_ops import is_gpu

T = TypeVar("T")

# Few enough messages that latency does not count, and enough to overlap with the copies.
BUCKET_BYTES = 2**25
# Copying a larger array in and out of a vector takes longer than its own operators would.
GPU_SMALL_ELEMENTS = 2**22
CPU_SMALL_ELEMENTS = 2**14
# Tensor cores need a view's first element on a 16-byte boundary.
_ALIGNMENT = 8


class Joined:
    """Arrays of one type on one device. They stay where they are, and the vector is a copy."""

    def __init__(self, arrays: Sequence[Any]) -> None:
        self.arrays = list(arrays)
        self._places = consecutive(array.size for array in arrays)
        self._on_gpu = is_gpu(arrays[0].context)
        # What needs no copying: a lone array, or the vector that the arrays have moved into.
        self._whole = arrays[0] if len(arrays) == 1 else None

    def read(self) -> Any:
        """The next call may overwrite the result."""
        if self._whole is not None:
            return self._whole
        if self._on_gpu:
            return self._join.forward()[0]
        return mx.nd.concat(*self._flat, dim=0)

    def copy(self) -> Any:
        # Unlike `copy`, a product runs in order with the operators around it.
        return self.read() * 1

    def write(self, vector: Any) -> None:
        if self._whole is None:
            self._split(vector, out=self._flat)
        elif vector is not self._whole:
            vector.copyto(self._whole)

    def move_in(self) -> list[Any]:
        """New arrays that are views of one vector. The old ones are left behind."""
        if self._whole is None:
            self._whole = mx.nd.concat(*self._flat, dim=0)
            self.arrays = [
                self._whole[as_slice(places)].reshape(array.shape)
                for array, places in zip(self.arrays, self._places, strict=True)
            ]
            del self._flat
        return self.arrays

    def scale(self, factor: Any) -> None:
        """By a float32 array of one element."""
        if self._whole is None:
            self._scale_and_split(self.read(), factor, out=self._flat)
        elif self._whole.dtype == np.float16:
            self._scale(self._whole, factor, out=self._whole)
        else:
            self._whole *= factor.astype(self._whole.dtype, copy=False)

    def squared_norms(self) -> Any:
        """Each array's, in float32."""
        first = self.arrays[0]
        # On a CPU the operator adds one number at a time, in the array's own type.
        precise = len(self.arrays) > 1 and first.dtype == np.float32
        if first.stype == "default" and (precise or self._on_gpu):
            return mx.nd.multi_sum_sq(*self.arrays, num_arrays=len(self.arrays))
        return mx.nd.concat(*map(squared_norm, self.arrays), dim=0)

    @cached_property
    def _flat(self) -> list[Any]:
        return [array.reshape(-1) for array in self.arrays]

    # For each array, an executor costs the host a fifth of what a call does, and a cached operator
    # half. Only the latter can write to given arrays.
    @cached_property
    def _join(self) -> Any:
        parts = [mx.sym.var(f"part{number}") for number in range(len(self.arrays))]
        return mx.sym.concat(*parts, dim=0).bind(self.arrays[0].context, self._flat)

    @cached_property
    def _split(self) -> Any:
        return self._splitting(mx.sym.var("vector"))

    @cached_property
    def _scale(self) -> Any:
        return mx.nd.CachedOp(_scaled(self.arrays[0].dtype))

    @cached_property
    def _scale_and_split(self) -> Any:
        return self._splitting(_scaled(self.arrays[0].dtype))

    def _splitting(self, vector: Any) -> Any:
        starts = tuple(places.start for places in self._places[1:])
        return mx.nd.CachedOp(mx.sym.split_v2(vector, starts))


def _scaled(dtype: Any) -> Any:
    vector, factor = mx.sym.var("vector"), mx.sym.var("factor")
    if dtype == np.float16:  # The factor itself may be too small for float16.
        return mx.sym.broadcast_mul(vector.astype("float32"), factor).astype(dtype)
    return mx.sym.broadcast_mul(vector, factor.astype(dtype))


class Bucket:
    """Parameters of one type, with their values and their gradients joined on each device."""

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.parameters = list(parameters)
        self.values = [Joined(arrays) for arrays in zip(*(p._data for p in parameters))]
        self.gradients = [Joined(arrays) for arrays in zip(*(p._grad or () for p in parameters))]
        # For each device, the optimizer's joined state, once there is one.
        self.states: list[Any] = []
        self._parts: list[Bucket] = []

    def parts(self, key: Callable[[Any], Hashable]) -> list[tuple[Any, Bucket]]:
        """Buckets whose parameters agree on `key`, each with its key.

        Those that have once differed stay apart, so that no step has to join them anew.
        """
        found = []
        for part in self._parts or [self]:
            groups = _grouped((key(parameter), parameter) for parameter in part.parameters)
            found += [(k, part if len(groups) == 1 else Bucket(p)) for k, p in groups.items()]
        if len(found) > 1:
            self._parts, self.states = [part for _, part in found], []
        return found

    def move_in(self) -> None:
        """Give the parameters views of the vectors. Nothing else may hold their old arrays."""
        for field, devices in (("_data", self.values), ("_grad", self.gradients)):
            for device, joined in enumerate(devices):
                for parameter, view in zip(self.parameters, joined.move_in(), strict=True):
                    getattr(parameter, field)[device] = view


class Buckets:
    """Small, dense parameters share a bucket if they agree on `key`. The rest have one each.

    With `resident`, the parameters move into their buckets, and nothing needs copying. That is only
    for a model whose arrays no one else holds, and which never runs inference on a CPU, where
    oneDNN would rearrange a whole vector as one layer's weight.
    """

    def __init__(self, key: Callable[[Any], Hashable], resident: bool = False) -> None:
        self._key, self._resident = key, resident
        self._lists: list[Any] = []
        self._buckets: list[Bucket] = []

    def of(self, parameters: Sequence[Any]) -> list[Bucket]:
        # Gluon gives a parameter new lists on `cast`, `reset_ctx` or a change of `grad_req`.
        lists = [arrays for p in parameters for arrays in (p._data, p._grad)]
        if list(map(id, lists)) != list(map(id, self._lists)):
            with mx.autograd.pause():
                groups = _grouped((self._group(p), p) for p in parameters).values()
                self._buckets = [Bucket(run) for g in groups for run in up_to_capacity(g, _bytes)]
                for bucket in self._buckets if self._resident else ():
                    bucket.move_in()
            self._lists = lists
        return self._buckets

    def _group(self, parameter: Any) -> Hashable:
        arrays, size = parameter.list_data(), math.prod(parameter.shape)
        on_gpus = all(is_gpu(array.context) for array in arrays)
        small = size <= (GPU_SMALL_ELEMENTS if on_gpus else CPU_SMALL_ELEMENTS)
        misaligned = self._resident and size % _ALIGNMENT
        if not small or misaligned or parameter._grad_stype != "default":
            return parameter
        return arrays[0].dtype, self._key(parameter)

    def __reduce__(self) -> Any:
        """A copy makes buckets of its own."""
        return Buckets, (self._key, self._resident)


def up_to_capacity(items: Iterable[T], size: Callable[[T], int]) -> Iterator[list[T]]:
    """Runs of items that fill a bucket, given each one's bytes."""
    run: list[T] = []
    held = 0
    for item in items:
        if run and held + size(item) > BUCKET_BYTES:
            yield run
            run, held = [], 0
        run.append(item)
        held += size(item)
    if run:
        yield run


def _bytes(parameter: Any) -> int:
    return math.prod(parameter.shape) * np.dtype(parameter.dtype).itemsize


def _grouped(pairs: Iterable[tuple[Hashable, T]]) -> dict[Hashable, list[T]]:
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups
