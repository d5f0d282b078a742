"""The half-precision copy of a weight that one step's update leaves for the next step."""

from __future__ import annotations

import torch
from torch import Tensor


class OperandCopy:
    """Saves a pass over the float32 weight, and is dropped if anything may have written to that.

    The version counter misses writes through `.data` and by collectives. So the weight's storage
    is also marked copy-on-write. Nothing shares it, so no copy is ever made, but torch clears
    the mark whenever it hands out a pointer for writing.
    """

    def __init__(self) -> None:
        self._rows: Tensor | None = None
        self._storage: torch.UntypedStorage | None = None
        self._version = 0

    @property
    def bytes(self) -> int:
        return 0 if self._rows is None else self._rows.nbytes

    def keep(self, weight: Tensor, rows: Tensor | None) -> None:
        """`rows` is the copy of `weight` as it is now."""
        self._rows, self._storage = rows, None
        if rows is not None:
            self._storage, self._version = weight.untyped_storage(), weight._version
            torch._lazy_clone(weight)

    def check(self, weight: Tensor) -> None:
        if self._rows is None:
            return
        marked = torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]
        if (
            not marked
            or weight.untyped_storage() is not self._storage
            or weight._version != self._version
        ):
            self._rows = self._storage = None

    def rows(self, dtype: str) -> Tensor | None:
        """The copy, as of the last `check`."""
        usable = self._rows is not None and self._rows.dtype == getattr(torch, dtype)
        return self._rows if usable else None
