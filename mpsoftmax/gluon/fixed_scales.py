"""Keeps a norm with `scale=False`, which face trunks end in, from slowing the backward pass.

Autograd makes a new array for each unwanted gradient. A block hybridized with `static_shape` then
rebuilds its whole backward pass at every step, which doubles the host's time for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpsoftmax.gluon.compat import mx


class FixedScales:
    """Gives each a lasting gradient that nothing reads, while the shift beside it is trained.

    That layer's backward pass runs anyway, so the devices get no more work. A scale that could be
    thawed is left alone, since the block would go on writing its gradient to our array.
    """

    def __init__(self, parameters: Sequence[Any]) -> None:
        by_name = {p.name: p for p in parameters}
        scales = [p for p in parameters if p.name.endswith("gamma") and not p._differentiable]
        shifts = (by_name.get(scale.name.removesuffix("gamma") + "beta") for scale in scales)
        self._pairs = [(scale, shift) for scale, shift in zip(scales, shifts) if shift is not None]
        # Gluon gives a parameter a new list of arrays when it is cast or moved.
        self._marked: dict[Any, list[Any]] = {}

    def refresh(self) -> None:
        """Between steps."""
        for scale, shift in self._pairs:
            arrays, trained = scale._data, shift.grad_req != "null"
            if arrays is not None and trained != (self._marked.get(scale) is arrays):
                gradients = [array.zeros_like() for array in arrays]
                mx.autograd.mark_variables(arrays, gradients, "write" if trained else "null")
                self._marked[scale] = arrays if trained else []
