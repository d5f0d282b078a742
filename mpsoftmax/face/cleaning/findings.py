"""Decides, from embeddings alone, what is wrong with a data set and what the clean one holds."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from mpsoftmax.face.cleaning.people import duplicates, joined, own_cosines, rows_by_person
from mpsoftmax.face.cleaning.thresholds import Thresholds
from mpsoftmax.face.verification.batches import normalised
from mpsoftmax.run.bars import progress_bar

Search = Callable[[np.ndarray, Iterable[np.ndarray], int], tuple[np.ndarray, np.ndarray]]
"""Takes unit means, blocks of queries and k. Gives each query's k nearest and their cosines."""

NO_ONE = -1
WRONG, MERGED, ALIKE = "wrong_label", "merged", "maybe_same_person"
DUPLICATE, TESTED, DAMAGED = "duplicate", "in_test_set", "damaged"

_NEAREST = 5
_BLOCK = 1 << 14


class Finding(NamedTuple):
    image: int  # For a finding about a person, their most typical image.
    other: int  # A person; the image that a duplicate repeats; a person of the test set.
    cosine: float


@dataclass(frozen=True, eq=False)
class Cleaned:
    labels: np.ndarray  # Each image's person in the clean set, or `NO_ONE` if it is left out.
    findings: dict[str, list[Finding]]  # By kind, the surest first.
    examples: list[np.ndarray]  # Each person's good images, the most typical first, or else all.


def sound_labels(embeddings: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """With `NO_ONE` for damaged images, whose embeddings are zero."""
    doubtful = np.flatnonzero(embeddings[:, 0] == 0)
    sound = labels.astype(np.int64)
    sound[doubtful[~embeddings[doubtful].any(1)]] = NO_ONE
    return sound


def clean(
    embeddings: np.ndarray,
    labels: np.ndarray,
    thresholds: Thresholds,
    search: Search,
    test_means: np.ndarray,
) -> Cleaned:
    """`labels` are sound ones. `embeddings` may be mapped: a person's rows are read at a time."""
    people = rows_by_person(labels, int(labels.max()) + 1)
    own, means, typical = _judge_people(embeddings, people, thresholds.wrong_below)
    known = np.flatnonzero([len(rows) for rows in typical])
    if not len(known):
        raise ValueError(f"every image is under --wrong-below {thresholds.wrong_below}: lower it")
    # A lookalike's image may pass for this person's, but it is much nearer to its own.
    gap = max(thresholds.same_above - thresholds.wrong_below, 0)
    suspects = np.flatnonzero(own < max(thresholds.same_above, thresholds.wrong_below))
    queries = chain([means[known], test_means], _blocks(embeddings, suspects))
    places, cosines = search(means[known], queries, _NEAREST)
    ends = np.cumsum([len(known), len(test_means)])
    of_people, of_test, of_suspects = zip(np.split(known[places], ends), np.split(cosines, ends))

    pairs = _alike(known, *of_people, min(thresholds.same_above, thresholds.merge_above), typical)
    merges = [pair for pair in pairs if pair.cosine >= thresholds.merge_above]
    merged = _merged(merges, labels, typical)
    alike = [pair for pair in pairs if merged[labels[pair.image]] != merged[pair.other]]

    whose, best, lead = _whose(merged[of_suspects[0]], of_suspects[1])
    is_clear = (best >= thresholds.same_above) & (lead >= gap / 2)
    is_wrong = (own[suspects] < thresholds.wrong_below) | (is_clear & (best - own[suspects] > gap))
    result = np.where(labels == NO_ONE, NO_ONE, merged[labels])
    is_wrong &= ~is_clear | (whose != result[suspects])
    # Of images that all disagree, the last one stands for the person once the others have moved.
    leaving = np.bincount(labels[suspects[is_wrong & is_clear]], minlength=len(people))
    staying = np.bincount(labels[labels != NO_ONE]) - leaving
    is_wrong &= is_clear | (staying[labels[suspects]] > 1)
    wrong, whose = suspects[is_wrong], np.where(is_clear, whose, NO_ONE)[is_wrong]
    result[wrong] = whose
    order = np.argsort(own[wrong] - np.where(whose == NO_ONE, 0, best[is_wrong]), kind="stable")

    tested = _tested(*of_test, thresholds.same_above, typical)
    result[np.isin(result, [merged[labels[one.image]] for one in tested])] = NO_ONE
    repeats = _duplicates(embeddings, rows_by_person(result, len(people)), thresholds)
    result[[one.image for one in repeats]] = NO_ONE
    findings = {
        WRONG: list(map(Finding, *(x[order].tolist() for x in (wrong, whose, own[wrong])))),
        MERGED: merges,
        ALIKE: alike,
        DUPLICATE: repeats,
        TESTED: tested,
        DAMAGED: [Finding(row, NO_ONE, np.nan) for row in np.flatnonzero(labels == NO_ONE)],
    }
    examples = [good if len(good) else rows for good, rows in zip(typical, people)]
    return Cleaned(result, findings, examples)


def _judge_people(
    embeddings: np.ndarray, people: list[np.ndarray], wrong_below: float
) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """Each image's cosine with its person, and each person's mean and good images."""
    own = np.full(len(embeddings), np.inf, np.float32)
    sums, typical = np.zeros((len(people), embeddings.shape[1]), np.float32), []
    with progress_bar("comparing", len(people), "person") as bar:
        for person, rows in enumerate(people):
            units = embeddings[rows]
            own[rows] = cosines = own_cosines(units, wrong_below)
            good = own[rows] >= wrong_below
            sums[person] = good.astype(np.float32) @ units
            typical.append(rows[np.argsort(-cosines)[: good.sum()]])
            bar.update()
    return own, normalised(sums), typical


def _blocks(embeddings: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    return (embeddings[rows[start : start + _BLOCK]] for start in range(0, len(rows), _BLOCK))


def _alike(
    known: np.ndarray,
    nearest: np.ndarray,
    cosines: np.ndarray,
    above: float,
    typical: list[np.ndarray],
) -> list[Finding]:
    """Each pair once, about the person with fewer images."""
    pairs = {}
    for row, column in zip(*np.nonzero((cosines >= above) & (nearest != known[:, None]))):
        both = sorted((known[row], nearest[row, column]), key=lambda x: (len(typical[x]), -x))
        pairs[tuple(both)] = float(cosines[row, column])
    return _surest_first(Finding(typical[a][0], b, cosine) for (a, b), cosine in pairs.items())


def _merged(merges: list[Finding], labels: np.ndarray, typical: list[np.ndarray]) -> np.ndarray:
    """The label that each person gets: in a group of merged ones, that with the most images."""
    by_size = np.argsort([-len(rows) for rows in typical], kind="stable")
    place = np.argsort(by_size)
    roots = joined(len(place), ((place[labels[one.image]], place[one.other]) for one in merges))
    return by_size[roots[place]]


def _whose(nearest: np.ndarray, cosines: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's nearest person, the cosine, and its lead over anyone else's."""
    rivals = np.where(nearest == nearest[:, :1], -1, cosines).max(1)
    return nearest[:, 0], cosines[:, 0], cosines[:, 0] - rivals


def _tested(
    nearest: np.ndarray, cosines: np.ndarray, above: float, typical: list[np.ndarray]
) -> list[Finding]:
    """Each person who matches someone in the test set, with their best match."""
    matches = _surest_first(
        Finding(typical[nearest[row, column]][0], row, float(cosines[row, column]))
        for row, column in zip(*np.nonzero(cosines >= above))
    )
    return _surest_first({one.image: one for one in reversed(matches)}.values())


def _duplicates(
    embeddings: np.ndarray, people: list[np.ndarray], thresholds: Thresholds
) -> list[Finding]:
    return _surest_first(
        Finding(rows[copy], rows[original], cosine)
        for rows in people
        if len(rows) > 1
        for copy, original, cosine in duplicates(embeddings[rows], thresholds.duplicate_above)
    )


def _surest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda one: (-one.cosine, one.image))
