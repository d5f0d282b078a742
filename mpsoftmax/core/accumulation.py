"""The gradient of several backward passes, which may each have sampled other rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpsoftmax.core.call import Backward
from mpsoftmax.core.gradient import Gradient
from mpsoftmax.core.ops import Index
from mpsoftmax.core.partition import as_slice
from mpsoftmax.core.shard import Shard


class SampledGradient(NamedTuple):
    """The gradient of some rows. A row may repeat: its first place then holds the whole sum."""

    rows: Index
    first_places: Index
    gradient: Gradient


def sampled_rows(backwards: Sequence[Backward]) -> list[Index] | None:
    """Each pass's sampled rows, or None if any pass used every row."""
    rows = [b.call.sample.rows for b in backwards if b.call.sample is not None]
    return rows if len(rows) == len(backwards) else None


def zero_gradient(shard: Shard, rows: int) -> Gradient:
    bias = None if shard.bias is None else shard.ops.full((rows,), 0)
    return Gradient(shard.ops.full((rows, shard.options.width), 0), bias)


def sampled_gradient(shard: Shard, backwards: Sequence[Backward]) -> SampledGradient:
    """The summed gradient of sampled passes, in memory that follows their samples."""
    ops, samples = shard.ops, sampled_rows(backwards)
    assert samples is not None
    rows = ops.index_sort(ops.index_concat(samples))
    gradient = zero_gradient(shard, rows.shape[0])
    for backward, sample in zip(backwards, samples, strict=True):
        _add_sampled(shard, backward, gradient, ops.xp.searchsorted(rows, sample))
    return SampledGradient(rows, ops.xp.searchsorted(rows, rows), gradient)


def store_gradient(
    shard: Shard, backwards: Sequence[Backward], out: Gradient, *, add: bool
) -> Iterator[None]:
    """Write or add the summed gradient to arrays of the shard's size, yielding between blocks."""
    unsampled = [b for b in backwards if b.call.sample is None]
    if unsampled:
        yield from shard.walk(unsampled).write(out, add=add)
    elif not add:
        for array in out:
            if array is not None:
                array[:] = 0
    for backward in backwards:
        if backward.call.sample is not None:
            _add_sampled(shard, backward, out, backward.call.sample.rows)
            yield


def _add_sampled(shard: Shard, backward: Backward, out: Gradient, places: Index) -> None:
    for block, gradient in shard.walk([backward]):
        shard.ops.add_rows(out.weight, places[as_slice(block)], gradient.weight)
        if out.bias is not None:
            column = gradient.bias.reshape((-1, 1))
            shard.ops.add_rows(out.bias.reshape((-1, 1)), places[as_slice(block)], column)
