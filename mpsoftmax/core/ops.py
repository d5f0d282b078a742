"""The array verbs that a framework supplies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

# A framework's floating-point array. It has `shape`, `reshape`, row slices that are views,
# and arithmetic and comparison operators that broadcast.
Array = Any
# An int64 or boolean array of `Ops.xp`.
Index = Any

# A vector shorter than 1e-12 has no direction: it normalises to zero and gets no gradient.
TINY_SQUARE = 1e-24


def as_rows(a: Array) -> Array:
    """A view of (classes, K, D) weights with a row for each sub-centre. Others stay as they are."""
    return a.reshape((-1, a.shape[2])) if a is not None and a.ndim == 3 else a


class Elementwise(Protocol):
    """The differentiable functions that margins and losses use, on arrays or MXNet's symbols."""

    def where(self, condition: Array, chosen: Array, otherwise: Array) -> Array: ...
    def clip(self, a: Array, low: float, high: float) -> Array: ...
    def cos(self, a: Array) -> Array: ...
    def arccos(self, a: Array) -> Array: ...
    def sin(self, a: Array) -> Array: ...
    def tanh(self, a: Array) -> Array: ...
    def softplus(self, a: Array) -> Array: ...
    def stop_gradient(self, a: Array) -> Array: ...

    def inverse_root(self, a: Array) -> Array:
        """`a ** -0.5`, or 0 where `a` is at most `TINY_SQUARE`."""


class Ops(Elementwise, Protocol):
    """The verbs of the head, bound to one device. Results are float32 unless `out` is not.

    Verbs that touch a whole block take `out` or `scratch`. Reusing those buffers bounds the
    workspace: MXNet's scheduler would otherwise start on every block at once.
    """

    # The module of index arrays: NumPy where labels are known on the host, else torch.
    xp: Any
    # False where freed memory goes back to the system, so that new arrays are slow to touch.
    pools_memory: bool

    def differentiate(
        self, function: Callable[..., Array], inputs: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """An elementwise function's value, and its derivative for each input that is not None."""

    def free_bytes(self) -> int: ...

    def block_size(self, batch: int, width: int) -> int:
        """How many classes to take at a time."""

    def index(self, host: np.ndarray) -> Index: ...
    def index_range(self, size: int) -> Index: ...
    def index_sort(self, index: Index) -> Index: ...
    def index_concat(self, indices: Sequence[Index]) -> Index: ...
    def to_index(self, a: Array) -> Index: ...
    def floats(self, index: Index) -> Array: ...
    def host(self, a: Array) -> np.ndarray: ...
    def upload(self, host: np.ndarray, out: Array) -> None: ...

    def fetch(self, a: Array) -> Array:
        """`a` on this device."""

    def empty(self, shape: tuple[int, ...], dtype: str = "float32") -> Array: ...
    def full(self, shape: tuple[int, ...], value: float) -> Array: ...
    def stack(self, arrays: Sequence[Array]) -> Array: ...
    def concat(self, arrays: Sequence[Array]) -> Array: ...

    def columns(self, vectors: Sequence[Array]) -> Array:
        """k vectors side by side, as (rows, k)."""

    def beside(self, arrays: Sequence[Array]) -> Array:
        """Joined along their second axis."""

    def split_columns(self, a: Array) -> list[Array]:
        """The slices of `a` along its last axis."""

    def widen(self, a: Array) -> Array:
        """`a` in float32, not copied if it is already."""

    def copy(self, a: Array, out: Array) -> Array: ...
    def exp(self, a: Array, out: Array = None) -> Array: ...
    def log(self, a: Array) -> Array: ...
    def maximum(self, a: Array, b: Array) -> Array: ...

    def norm(self, a: Array) -> Array:
        """The L2 norm of all elements."""

    def column_max(self, a: Array) -> Array:
        """Maximum over the first axis."""

    def best_of(self, a: Array) -> tuple[Array, Array]:
        """Of (n, K, m): the (n, m) maxima, and an (n, K, m) array with 1 at the first of each."""

    def winners(self, a: Array, groups: int, first: int) -> Array:
        """Int32 (groups, B): for each column, `first` plus the row of each group's largest.

        Row i of `a` is in group `i % groups`, and the groups are of one size.
        """

    def draw(self, log_weights: Array, choices: Array, points: Array) -> tuple[Array, Array]:
        """Each row's log-sum-exp, and its (B, n) `choices` at these (B, k) parts of its total."""

    def column_sum(self, a: Array) -> Array:
        """Sum over the first axis, in a fixed order."""

    def row_dot(self, a: Array, b: Array, scratch: Array = None) -> Array: ...

    def unit_rows(self, a: Array, out: Array = None) -> tuple[Array, Array]:
        """The rows normalised, and their factors: `inverse_root` of the squared lengths."""

    def scale_rows(self, a: Array, factors: Array, out: Array = None) -> Array: ...

    def add_scaled_rows(self, out: Array, a: Array, factors: Array) -> None:
        """`out += a * factors[:, None]`."""

    def matmul(
        self, a: Array, b: Array, out: Array = None, *, flip: str = "", add: bool = False,
        alpha: float = 1.0,
    ) -> Array:  # fmt: skip
        """`alpha * a @ b`, summed in float32. `flip` names the operands to transpose."""

    def take(self, a: Array, rows: Index, out: Array = None) -> Array: ...

    def put(self, out: Array, rows: Index, values: Array) -> None:
        """`out[rows] = values`. A row may repeat only with the same values."""

    def add_rows(self, out: Array, rows: Index, values: Array) -> None:
        """Add `values[i]` to `out[rows[i]]` in a fixed order, skipping rows outside `out`."""

    def add_picked_rows(
        self, out: Array, rows: Index, a: Array, picks: Index, factors: Array
    ) -> None:
        """As `add_rows` of `a[picks] * factors[:, None]`, which it does not store."""

    def hide(self, logits: Array, rows: Index) -> None:
        """Set `logits[rows[i], i]` to minus infinity, skipping rows outside `logits`."""

    def hide_pairs(self, logits: Array, rows: np.ndarray, columns: np.ndarray) -> None:
        """Set each `logits[rows[i], columns[i]]` to minus infinity."""

    def count_at_most(self, a: Array, limits: Array) -> Array:
        """Int64 (m, 1): how many of each column are at most its (1, m) limit. It overwrites `a`."""

    def top_k(self, scores: Array, k: int) -> tuple[Array, Array]:
        """Each column's `k` largest scores in descending order, and their int64 rows."""

    def pick(self, a: Array, rows: Array) -> Array:
        """`a[rows[i, j], j]`, exact for int64."""

    def offset(self, a: Array, amount: int) -> Array:
        """`a + amount`, exact for int64."""

    def transpose(self, a: Array) -> Array: ...
