"""What one person's images show among themselves: which belong, and which repeat another."""

from collections.abc import Iterable, Iterator

import numpy as np

from mpsoftmax.core.partition import as_slice, blocks_of

_ROUNDS = 3
_SEEDS_TRIED = 256
_BLOCK = 2048


def rows_by_person(labels: np.ndarray, people: int) -> list[np.ndarray]:
    """Each person's rows, in order. A label of -1 is no one's."""
    ends = np.bincount(labels + 1, minlength=people + 1).cumsum()
    return np.split(np.argsort(labels, kind="stable"), ends[:-1])[1:]


def joined(count: int, links: Iterable[tuple[int, int]]) -> np.ndarray:
    """For each of `count` items, the lowest one that a chain of `links` connects it with."""
    parents = list(range(count))

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for link in links:
        low, high = sorted(map(root, link))
        parents[high] = low
    return np.array([root(item) for item in range(count)], np.int64)


def against_the_others(units: np.ndarray, good: np.ndarray) -> np.ndarray:
    """Each row's cosine with the mean of the `good` rows, itself left out. 0 if there is none."""
    total = good.astype(units.dtype) @ units
    products = units @ total
    squares = total @ total - good * (2 * products - 1)
    return np.where(squares > 1e-3, (products - good) / np.sqrt(squares.clip(min=1e-3)), 0)


def own_cosines(units: np.ndarray, wrong_below: float) -> np.ndarray:
    """Each image's cosine with the mean of its person's other good images. A lone image has 1."""
    if len(units) < 2:
        return np.ones(len(units))
    # Wrong images can outnumber the right ones, but they seldom resemble each other.
    tried = units[:: -(-len(units) // _SEEDS_TRIED)]
    seed = tried[(tried @ tried.T - wrong_below).clip(min=0).sum(1).argmax()]
    good = units @ seed >= wrong_below
    for _ in range(_ROUNDS):
        if good.sum() < 2:  # No two agree, so there is no telling who the person is.
            good[:] = True
        cosines = against_the_others(units, good)
        before, good = good, cosines >= wrong_below
        if (good == before).all():
            break
    return cosines


def duplicates(units: np.ndarray, above: float) -> Iterator[tuple[int, int, float]]:
    """Each row that repeats an earlier one that stays, with that row and their cosine."""
    stays = np.ones(len(units), bool)
    for block in blocks_of(range(len(units)), max(1, _BLOCK**2 // max(len(units), _BLOCK))):
        cosines = units[as_slice(block)] @ units[: block.stop].T
        close = np.tril(cosines >= above, block.start - 1)
        for row in np.flatnonzero(close.any(1)):
            earlier = np.flatnonzero(close[row] & stays[: block.stop])
            if len(earlier):
                stays[block[row]] = False
                original = earlier[cosines[row, earlier].argmax()]
                yield block[row], original, float(cosines[row, original])
