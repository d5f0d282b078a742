"""Ranges of classes: shards, and the pieces and blocks within them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise


def consecutive(sizes: Iterable[int], start: int = 0) -> list[range]:
    """Adjacent ranges of these sizes."""
    return [range(a, b) for a, b in pairwise(accumulate(sizes, initial=start))]


def split_evenly(rows: range, parts: int) -> list[range]:
    """The first ranges get the extra rows.

    >>> split_evenly(range(7), 3)
    [range(0, 3), range(3, 5), range(5, 7)]
    """
    size, extra = divmod(len(rows), parts)
    return consecutive((size + (part < extra) for part in range(parts)), rows.start)


def shard_ranges(num_classes: int, shards: int) -> list[range]:
    if num_classes < shards:
        raise ValueError(f"{num_classes} classes cannot fill {shards} shards")
    return split_evenly(range(num_classes), shards)


def blocks_of(rows: range, size: int) -> list[range]:
    """Ranges of `size` rows, the last one shorter."""
    return [range(a, min(a + size, rows.stop)) for a in range(rows.start, rows.stop, size)]


def classes_per_block(elements: int, batch: int, width: int) -> int:
    """For logits and rows of about `elements` each. Near batch sizes get the same blocks."""
    return max(256, elements >> (max(batch, width) - 1).bit_length())


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def as_slice(rows: range, origin: int = 0) -> slice:
    """`rows`, in an array whose first row is `origin`."""
    return slice(rows.start - origin, rows.stop - origin)
