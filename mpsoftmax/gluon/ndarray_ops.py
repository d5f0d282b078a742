"""The core's array verbs for MXNet. Index arrays stay on the host, where labels are checked."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

from mpsoftmax.core.ops import TINY_SQUARE, Array
from mpsoftmax.core.partition import as_slice, blocks_of, classes_per_block
from mpsoftmax.core.passes import FLOOR
from mpsoftmax.gluon.compat import mx

nd = mx.nd
# Elements of one block's logits or rows, whichever is larger: a CPU wants them in its cache, and
# a GPU wants few operators.
CPU_BLOCK_ELEMENTS = 2**20
GPU_BLOCK_ELEMENTS = 2**27
# On a GPU, `topk` needs 28 bytes of workspace for each element, and counts them in an int32.
TOP_K_ELEMENTS = 2**26
_SCATTER_RUN = 4


class ElementwiseOps:
    """The verbs that NDArrays and Symbols share."""

    _f: Any = mx.sym

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return self._f.where(condition, chosen, otherwise)

    def clip(self, a: Array, low: float, high: float) -> Array:
        # MXNet refuses to parse "inf" after any underflow in the thread, which leaves `errno` set.
        return self._f.maximum(a, low) if high == math.inf else a.clip(low, high)

    def cos(self, a: Array) -> Array:
        return a.cos()

    def sin(self, a: Array) -> Array:
        return a.sin()

    def tanh(self, a: Array) -> Array:
        return a.tanh()

    def stop_gradient(self, a: Array) -> Array:
        return self._f.stop_gradient(a)

    def arccos(self, a: Array) -> Array:
        return a.arccos()

    def inverse_root(self, a: Array) -> Array:
        return self._f.maximum(a, TINY_SQUARE).rsqrt() * (a > TINY_SQUARE)

    def softplus(self, a: Array) -> Array:
        # MXNet's own `softrelu` is negative at -20. With `abs`, the slope at 0 would be 0.
        return a.relu() + self.where(a > 0, -a, a).exp().log1p()


def is_gpu(ctx: mx.Context) -> bool:
    return bool(ctx.device_type == "gpu")


def _allocate(shape: tuple[int, ...], ctx: mx.Context, dtype: str) -> Array:
    """Unlike `nd.empty`, it takes its memory only when it is first used."""
    return nd.NDArray(nd.ndarray._new_alloc_handle(shape, ctx, True, np.dtype(dtype).type))


class NDArrayOps(ElementwiseOps):
    """`linalg`'s products and, on a CPU, sums written as products are chosen for speed: `dot` and
    `sum` borrow scratch space that the CPU contexts share, and so wait for each other."""

    _f = nd
    xp: Any = np
    log, maximum, norm = (staticmethod(function) for function in (nd.log, nd.maximum, nd.norm))
    index_range = staticmethod(np.arange)
    index_sort = staticmethod(np.sort)
    index_concat = staticmethod(np.concatenate)

    def __init__(self, ctx: mx.Context) -> None:
        self.ctx = ctx
        self._gpu = self.pools_memory = is_gpu(ctx)
        self._ones: Array = None

    def differentiate(
        self, function: Callable[..., Array], inputs: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        leaves = [None if a is None else a.detach() for a in inputs]
        for leaf in leaves:
            if leaf is not None:
                leaf.attach_grad()
        with mx.autograd.record(train_mode=False):
            value = function(*leaves)
        value.backward(train_mode=False)
        return value.detach(), [None if leaf is None else leaf.grad for leaf in leaves]

    def free_bytes(self) -> int:
        if self.ctx.device_type == "gpu":
            return int(mx.context.gpu_memory_info(self.ctx.device_id)[0])
        return psutil.virtual_memory().available

    def block_size(self, batch: int, width: int) -> int:
        elements = GPU_BLOCK_ELEMENTS if self._gpu else CPU_BLOCK_ELEMENTS
        return classes_per_block(elements, batch, width)

    def _from_host(self, host: np.ndarray, dtype: str) -> Array:
        # `nd.array` would queue behind the operators in flight. No operator knows this array yet.
        host = np.ascontiguousarray(host, dtype)
        staged = _allocate(host.shape, mx.cpu() if self._gpu else self.ctx, dtype)
        address = ctypes.c_void_p()
        mx.base.check_call(mx.base._LIB.MXNDArrayGetData(staged.handle, ctypes.byref(address)))
        ctypes.memmove(address, host.ctypes.data, host.nbytes)
        return staged.copyto(self.empty(host.shape, dtype)) if self._gpu else staged

    def index(self, host: np.ndarray) -> np.ndarray:
        return host

    def to_index(self, a: Array) -> np.ndarray:
        return a.asnumpy().astype(np.int64)

    def floats(self, index: np.ndarray) -> Array:
        return self._from_host(index, "float32")

    def integers(self, host: np.ndarray) -> Array:
        return self._from_host(host, "int32")

    def sort(self, a: Array) -> tuple[Array, Array]:
        values, order = nd.topk(a, k=len(a), ret_typ="both", is_ascend=True, dtype="int32")
        return values, order

    @staticmethod
    def compile_kernel(source: str, name: str, signature: str) -> Any:
        """No architecture is named, so the driver translates the code for whatever card it has."""
        # NVRTC 11 leaves its thread in the C locale, where `open` would default to ASCII.
        with ThreadPoolExecutor(1) as other_thread:
            module = other_thread.submit(mx.rtc.CudaModule, source, ["--std=c++14"]).result()
        return module.get_kernel(name, signature)

    def host(self, a: Array) -> np.ndarray:
        return a.asnumpy()

    def upload(self, host: np.ndarray, out: Array) -> None:
        out[:] = host

    def fetch(self, a: Array) -> Array:
        return a if a.context == self.ctx else a.copyto(self.empty(a.shape, a.dtype))

    def empty(self, shape: tuple[int, ...], dtype: str = "float32") -> Array:
        return _allocate(shape, self.ctx, dtype)

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        return nd.full(shape, value, self.ctx)

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self.concat(arrays).reshape((len(arrays), *arrays[0].shape))

    def concat(self, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else nd.concat(*arrays, dim=0)

    def columns(self, vectors: Sequence[Array]) -> Array:
        return nd.stack(*vectors, axis=1)

    def beside(self, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else nd.concat(*arrays, dim=1)

    def split_columns(self, a: Array) -> list[Array]:
        return nd.split(a, num_outputs=a.shape[-1], axis=a.ndim - 1, squeeze_axis=True)

    def transpose(self, a: Array) -> Array:
        return nd.transpose(a)

    def widen(self, a: Array) -> Array:
        return a if a.dtype == np.float32 else a.astype("float32")

    def copy(self, a: Array, out: Array) -> Array:
        return a.copyto(out)

    def exp(self, a: Array, out: Array = None) -> Array:
        return nd.exp(a, out=out)

    def column_max(self, a: Array) -> Array:
        return nd.max(a, axis=0)

    def best_of(self, a: Array) -> tuple[Array, Array]:
        centers = nd.arange(a.shape[1], ctx=self.ctx).reshape((1, -1, 1))
        return nd.max(a, axis=1), nd.argmax(a, axis=1, keepdims=True) == centers

    def winners(self, a: Array, groups: int, first: int) -> Array:
        members = nd.argmax(a.reshape((-1, groups, a.shape[1])), axis=0)
        firsts = self.integers(np.arange(first, first + groups)[:, None])
        return nd.broadcast_add((members * groups).astype("int32"), firsts)

    def draw(self, log_weights: Array, choices: Array, points: Array) -> tuple[Array, Array]:
        top = nd.maximum(nd.max(log_weights, axis=1), FLOOR)
        weights = nd.exp(log_weights - top.reshape((-1, 1)))
        sums, size = nd.cumsum(weights, axis=1), weights.shape[1]
        points, rows = points * sums[:, -1:], self.floats(np.indices(points.shape)[0])

        def at(table: Array, places: Array) -> Array:
            return nd.gather_nd(table, nd.stack(rows, nd.minimum(places, size - 1)))

        # MXNet has no search, so this bisects.
        below = nd.zeros_like(points)
        for step in (2**bit for bit in reversed(range(size.bit_length()))):
            below = below + (at(sums, below + (step - 1)) < points) * step
        return nd.maximum(nd.log(nd.sum(weights, axis=1)) + top, FLOOR), at(choices, below)

    def _ones_of(self, size: int) -> Array:
        if self._ones is None or len(self._ones) < size:
            self._ones = self.full((size,), 1)
        return self._ones[:size]

    def column_sum(self, a: Array) -> Array:
        if self._gpu:
            return nd.sum(a, axis=0)
        ones = self._ones_of(len(a)).reshape((1, -1))
        return nd.linalg.gemm2(ones, a.reshape((len(a), -1))).reshape(a.shape[1:])

    def row_dot(self, a: Array, b: Array, scratch: Array = None) -> Array:
        products = nd.broadcast_mul(a, b, out=scratch)
        if self._gpu:
            return nd.sum(products, axis=1)
        return nd.linalg.gemm2(products, self._ones_of(a.shape[1]).reshape((-1, 1))).reshape((-1,))

    def unit_rows(self, a: Array, out: Array = None) -> tuple[Array, Array]:
        if self._gpu:
            factors = self.inverse_root(self.row_dot(a, a, out))
            return self.scale_rows(a, factors, out), factors
        out, norms = self.empty(a.shape) if out is None else out, self.empty(a.shape[:1])
        # One pass, whose second output is the norms. Its epsilon is added to every square, so it
        # must be too small to matter.
        nd.L2Normalization(a, eps=TINY_SQUARE * 1e-8, out=[out, norms])
        return out, self.inverse_root(norms * norms)

    def scale_rows(self, a: Array, factors: Array, out: Array = None) -> Array:
        return nd.broadcast_mul(a, factors.reshape((-1, 1)), out=out)

    def add_scaled_rows(self, out: Array, a: Array, factors: Array) -> None:
        if self._gpu:
            out += self.scale_rows(a, factors)
            return
        # A batch of one-row products makes one pass.
        rows = out.reshape((len(a), 1, -1))
        nd.linalg.gemm(factors.reshape((-1, 1, 1)), a.reshape(rows.shape), rows, out=rows)

    def matmul(
        self, a: Array, b: Array, out: Array = None, *, flip: str = "", add: bool = False,
        alpha: float = 1.0,
    ) -> Array:  # fmt: skip
        how: dict[str, Any] = {f"transpose_{operand}": True for operand in flip} | {"out": out}
        if a.dtype == np.float16:
            # `linalg` has no float16, and `batch_dot` would also sum in it.
            assert alpha == 1 and not add
            return nd.dot(a, b, **how)
        how["alpha"] = alpha
        return nd.linalg.gemm(a, b, out, **how) if add else nd.linalg.gemm2(a, b, **how)

    def _indices(self, rows: Any) -> Array:
        """No array is so large that they need 64 bits."""
        return rows if isinstance(rows, nd.NDArray) else self.integers(rows)

    def take(self, a: Array, rows: Any, out: Array = None) -> Array:
        return nd.take(a, self._indices(rows), out=out)

    def _scatter(self, out: Array, places: Any, values: Array) -> None:
        nd._internal._scatter_set_nd(out, values, self._indices(places), shape=out.shape, out=out)

    def put(self, out: Array, rows: Any, values: Array) -> None:
        rows, width = self._indices(rows), out.size // len(out)
        if self._gpu and width > _SCATTER_RUN:
            # One thread copies each indexed row, so the rows are cut into short runs.
            run = math.gcd(width, _SCATTER_RUN)
            within_row = nd.arange(width // run, ctx=self.ctx, dtype="int32").reshape((1, -1))
            rows = nd.broadcast_add(rows.reshape((-1, 1)) * (width // run), within_row)
            out, values = out.reshape((-1, run)), values.reshape((-1, run))
        self._scatter(out, rows.reshape((1, -1)), values)

    def add_rows(self, out: Array, rows: np.ndarray, values: Array) -> None:
        places = np.flatnonzero((rows >= 0) & (rows < len(out)))
        if not len(places):
            return
        places = places[np.argsort(rows[places], kind="stable")]
        rows, values = rows[places], self.take(values, places)
        # MXNet's scatters keep one of the repeated rows, or add them with atomics. So neighbours
        # are added in pairs until no row repeats. One without a partner is doubled and halved.
        while (repeats := np.append(rows[1:] == rows[:-1], False)).any():
            left = np.flatnonzero((np.arange(len(rows)) - np.searchsorted(rows, rows)) % 2 == 0)
            sums = self.take(values, left) + self.take(values, left + repeats[left])
            rows, values = rows[left], self.scale_rows(sums, self.floats(0.5 + repeats[left] / 2))
        self.put(out, rows, self.take(out, rows) + values)

    def add_picked_rows(
        self, out: Array, rows: np.ndarray, a: Array, picks: np.ndarray, factors: Array
    ) -> None:
        places = np.flatnonzero((rows >= 0) & (rows < len(out)))
        if len(places):
            places = places[np.argsort(rows[places], kind="stable")]
            starts = np.searchsorted(rows[places], np.arange(len(out) + 1))
            indices = (self._from_host(part, "int64") for part in (picks[places], starts))
            parts, shape = (self.take(factors, places), *indices), (len(out), len(a))
            out += nd.dot(nd.sparse.csr_matrix(parts, shape, self.ctx), a)

    def hide(self, logits: Array, rows: np.ndarray) -> None:
        columns = np.flatnonzero((rows >= 0) & (rows < len(logits)))
        if len(columns):
            self.hide_pairs(logits, rows[columns], columns)

    def hide_pairs(self, logits: Array, rows: np.ndarray, columns: np.ndarray) -> None:
        self._scatter(logits, np.stack([rows, columns]), self.full(columns.shape, -math.inf))

    def count_at_most(self, a: Array, limits: Array) -> Array:
        counts = self.column_sum(nd.broadcast_lesser_equal(a, limits, out=a))
        return counts.astype("int64").reshape((-1, 1))

    def top_k(self, scores: Array, k: int) -> tuple[Array, Array]:
        if scores.size <= TOP_K_ELEMENTS or scores.shape[1] == 1:
            values, rows = nd.topk(scores, axis=0, k=k, ret_typ="both", dtype="int64")
            return values, rows
        parts = blocks_of(range(scores.shape[1]), max(1, TOP_K_ELEMENTS // len(scores)))
        values, rows = zip(*(self.top_k(scores[:, as_slice(part)], k) for part in parts))
        return nd.concat(*values, dim=1), nd.concat(*rows, dim=1)

    def pick(self, a: Array, rows: Array) -> Array:
        columns = self._from_host(np.broadcast_to(np.arange(a.shape[1]), rows.shape), "int64")
        return nd.gather_nd(a, nd.stack(rows, columns))

    def offset(self, a: Array, amount: int) -> Array:
        return a + amount
