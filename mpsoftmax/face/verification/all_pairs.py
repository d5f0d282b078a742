"""Scores labelled images on all their pairs, a block of cosines at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpsoftmax.core.partition import as_slice, blocks_of
from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification.batches import decoded_batches, embed_views, normalised
from mpsoftmax.face.verification.rates import Rates, thresholds
from mpsoftmax.run.bars import progress_bar

_BLOCK_ELEMENTS = 1 << 24
_SORTED_WHOLE = 2048  # Up to this many rivals are sorted. More are first counted in bins.
_RANK_BINS = 1 << 15


@dataclass(frozen=True, eq=False)
class AllPairs:
    """`views` are as `embed_views` orders them. The first gives the scores."""

    views: Sequence[Rates]
    rank1: float
    map: float
    images: int
    people: int

    def summary(self, fars: Sequence[float]) -> dict[str, Any]:
        rates = self.views[0]
        return {
            "accuracy": rates.balanced_accuracy(),
            "tar_at_far": {str(far): rates.at_far(far)[1] for far in fars},
            **thresholds(self.views, fars),
            "rank1": self.rank1,
            "map": self.map,
            "pairs": sum(rates.pairs),
            "same_pairs": rates.pairs[1],
            "images": self.images,
            "people": self.people,
        }


def check_scorable(labels: np.ndarray, name: object) -> None:
    counts = np.bincount(labels, minlength=1)
    if np.count_nonzero(counts) < 2 or counts.max() < 2:
        raise ValueError(f"{name} cannot be scored: it needs two people, and one with two images")


def embed_labelled(
    embed: Embed,
    dataset: Dataset,
    image_size: tuple[int, int],
    flip: bool,
    batch_size: int,
    workers: int | None,
    on_damage: Callable[[str], None],
) -> tuple[np.ndarray, np.ndarray]:
    """The sound images' (views, images, width) unit embeddings, and their labels."""
    sound, units = [], []
    for indices, images in decoded_batches(dataset, image_size, batch_size, workers, on_damage):
        sound += indices.tolist()
        units.append(normalised(embed_views(embed, images, flip)).astype(np.float32))
    check_scorable(dataset.labels[sound], "the data without its damaged images")
    return np.concatenate(units, axis=1), dataset.labels[sound]


def score_all_pairs(views: np.ndarray, labels: np.ndarray) -> AllPairs:
    """For rank-1 and mAP, each image whose person has another is searched for among the rest."""
    order = np.argsort(labels, kind="stable")
    labels = labels[order]
    starts, ends = (np.searchsorted(labels, labels, side) for side in ("left", "right"))
    rates, hits, precisions = [Rates() for _ in views], 0, []
    for view, counts in enumerate(rates):
        for rows, cosines in _blocks(views[view][order], whole_rows=view == 0):
            # Counted from the end, since a block may lack the first columns.
            after = [(row[x + 1 - len(labels) :], ends[x] - x - 1) for x, row in zip(rows, cosines)]
            after = after[: len(labels) - 1 - rows.start]  # Nothing comes after the last image.
            if after:
                counts.add(np.concatenate([row[:mates] for row, mates in after]), same=True)
                counts.add(np.concatenate([row[mates:] for row, mates in after]), same=False)
            for image, row in zip(rows, cosines) if view == 0 else ():
                if ends[image] - starts[image] > 1:
                    ranks = _ranks_of_mates(row, image, range(starts[image], ends[image]))
                    hits += int(ranks[0] == 1)
                    precisions.append((np.arange(1, len(ranks) + 1) / ranks).mean())
    people = len(np.unique(labels))
    return AllPairs(rates, hits / len(precisions), float(np.mean(precisions)), len(labels), people)


def _blocks(units: np.ndarray, whole_rows: bool) -> Iterator[tuple[range, np.ndarray]]:
    """Rows of the matrix of cosines, whole or from the diagonal on."""
    with progress_bar("scoring", len(units), "image") as bar:
        for rows in blocks_of(range(len(units)), max(1, _BLOCK_ELEMENTS // len(units))):
            yield rows, units[as_slice(rows)] @ units[0 if whole_rows else rows.start :].T
            bar.update(len(rows))


def _ranks_of_mates(cosines: np.ndarray, image: int, person: range) -> np.ndarray:
    """The places, from 1, of the person's other images. A stranger wins a tie."""
    mates = np.sort(np.delete(cosines[as_slice(person)], image - person.start))[::-1]
    cosines[as_slice(person)] = -np.inf
    rivals, ahead = cosines[cosines >= mates[-1]], np.arange(len(mates))
    if len(rivals) > _SORTED_WHOLE:  # Only those that share a bin with a mate need sorting.
        scale = np.float32(_RANK_BINS / 2 / max(1 - mates[-1], 1e-3))
        of_rivals, of_mates = (((x - mates[-1]) * scale).astype(np.intp) for x in (rivals, mates))
        counts = np.bincount(of_rivals, minlength=_RANK_BINS)
        shared = np.zeros(len(counts), bool)
        shared[of_mates] = True
        counts[of_mates] = 0
        ahead += counts.sum() - counts.cumsum()[of_mates]
        rivals = rivals[shared[of_rivals]]
    return 1 + ahead + len(rivals) - np.searchsorted(np.sort(rivals), mates)
