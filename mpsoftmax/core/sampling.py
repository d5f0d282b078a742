"""Partial FC's choice of classes, in time that follows the sample and with no wait for a device."""

from __future__ import annotations

from dataclasses import dataclass

from mpsoftmax.core.ops import Array, Index, Ops

# The two multipliers of the SplitMix64 mixer, as signed integers.
_MIX = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)


@dataclass
class Sample:
    """The shard's rows that take part in a step: the positives, then the drawn negatives.

    How many positives a batch has is known only on the device. Where they could outnumber the
    quota, `rows` has room for that, and `in_use` is 0 at the padding, which repeats `rows[0]`.
    """

    rows: Index
    in_use: Array | None
    # Each label's place in `rows`, or -1 if another shard owns it.
    targets: Index
    # The logarithm of how many classes each row stands for, or None for one each. It is added to
    # the row's logits after any cap, so that the sum of the exponentials is unbiased.
    log_weights: Array | None = None

    def with_centers(self, ops: Ops, centers: int) -> Sample:
        """The same sample of classes, as rows of a weight that has `centers` for each."""
        if centers == 1:
            return self
        rows = (self.rows[:, None] * centers + ops.index_range(centers)).reshape(-1)
        in_use = (
            None if self.in_use is None else ops.columns([self.in_use] * centers).reshape((-1,))
        )
        return Sample(rows, in_use, (self.targets * centers).clip(-1))


def local_rows(ops: Ops, labels: Index, classes: range, ignored: int | None = None) -> Index:
    """Each label's row in the shard that holds `classes`, or -1."""
    if ignored is not None and ignored in classes:
        labels = ops.xp.where(labels == ignored, -1, labels)
    rows = labels - classes.start
    return ops.xp.where(rows < len(classes), rows.clip(-1), -1)


def draw_sample(
    ops: Ops, targets: Index, classes: range, rate: float, key: Index, weighted: bool = False
) -> Sample:
    """Sample a shard, given each label's row in it or -1.

    The other rows are cut into as many equal runs as negatives are wanted, from a random start,
    and one is drawn from each run. So none repeats, and all are equally likely. If
    `weighted`, each counts for the inverse of that chance.
    """
    xp, batch, size = ops.xp, targets.shape[0], len(classes)
    quota = max(1, int(rate * size))
    places = ops.index_range(max(quota, min(batch, size)))
    order = ops.index_range(batch)
    random = scramble(ops.index_range(len(places) + 1) + (key + 2 * classes.start))

    # Absent and repeated labels become `size`, which sorts last.
    ordered = ops.index_sort(xp.where(targets < 0, size, targets))
    positives = ops.index_sort(xp.where(xp.searchsorted(ordered, ordered) == order, ordered, size))
    present = positives < size
    count = present.sum()

    pool, wanted = (size - count).clip(1), (quota - count).clip(1)
    run = places - count
    low = run * pool // wanted
    length = ((run + 1) * pool // wanted - low).clip(1)
    rank = (low + random[:-1] % length + random[-1:]) % pool
    negatives_before = xp.where(present, positives - order, size)
    negatives = rank + xp.searchsorted(negatives_before, rank, side="right")
    rows = xp.where(run < 0, positives[places.clip(0, batch - 1)], negatives)

    targets = xp.where(targets < 0, -1, xp.searchsorted(positives, targets))
    log_weights = None
    if weighted:
        log_weights = ops.log(ops.floats(xp.where(run < 0, wanted, pool) / wanted))
    if places.shape[0] == quota:
        return Sample(rows, None, targets, log_weights)
    in_use = places < count.clip(quota)
    return Sample(xp.where(in_use, rows, rows[:1]), ops.floats(in_use), targets, log_weights)


def scramble(counters: Index) -> Index:
    """Pseudo-random integers that are the same in NumPy and torch, on any device."""
    mixed = counters * _MIX[0]
    return ((mixed ^ (mixed >> 31)) * _MIX[1]) >> 24
