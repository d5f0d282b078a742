"""The cosines at which a finding is made. They depend on the model, so the data gives them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpsoftmax.face.cleaning.people import against_the_others
from mpsoftmax.face.verification.batches import normalised

_PEOPLE_SAMPLED, _IMAGES_SAMPLED = 2000, 20

MEANINGS = {
    "wrong_below": "an image is not of its person, against the mean of their other images",
    "same_above": "an image or a person matches another person's mean",
    "merge_above": "two people's means are surely of one person",
    "duplicate_above": "two images of a person are one photograph",
}


class Thresholds(NamedTuple):
    wrong_below: float
    same_above: float
    merge_above: float
    duplicate_above: float


class Spread(NamedTuple):
    """A median, and a standard deviation that outliers do not move."""

    middle: float
    width: float

    @classmethod
    def of(cls, cosines: np.ndarray) -> "Spread":
        middle = float(np.median(cosines))
        return cls(middle, max(1.4826 * float(np.median(np.abs(cosines - middle))), 1e-6))


class Cosines(NamedTuple):
    """How a sample of the data's cosines is spread."""

    own: Spread  # An image against the mean of its person's other images.
    stranger: Spread  # An image against someone else's mean.
    pair: float  # The median for two images of one person.

    @property
    def separation(self) -> float:
        """How many widths lie between each middle and the border."""
        return (self.own.middle - self.stranger.middle) / (self.own.width + self.stranger.width)

    @property
    def border(self) -> float:
        return self.stranger.middle + self.separation * self.stranger.width

    def thresholds(self) -> Thresholds:
        # Right images have the longer tail, and a weak model mixes them with the strangers.
        strangers_end = self.stranger.middle + 3.5 * self.stranger.width
        wrong = min(self.border, strangers_end, self.own.middle - 3 * self.own.width)
        # Among many people, the nearest stranger is far out in the tail.
        same = max(
            (self.border + self.own.middle) / 2, self.stranger.middle + 5 * self.stranger.width
        )
        merge = max((1 + self.pair) / 2, same)
        duplicate = max(1 - (1 - self.pair) / 8, merge)
        return Thresholds(*(round(min(x, 0.9999), 4) for x in (wrong, same, merge, duplicate)))


def measure(embeddings: np.ndarray, people: Sequence[np.ndarray]) -> Cosines | None:
    """`people` has each one's rows. None unless there are two people, and one has two images."""
    generator = np.random.default_rng(0)
    shuffled = [people[person] for person in generator.permutation(len(people))]
    shuffled.sort(key=lambda rows: -min(len(rows), 2))
    groups = [
        embeddings[generator.permutation(rows)[:_IMAGES_SAMPLED]]
        for rows in shuffled[:_PEOPLE_SAMPLED]
        if len(rows)
    ]
    if len(groups) < 2 or len(groups[0]) < 2:
        return None
    means = normalised(np.stack([group.sum(0) for group in groups]))
    firsts = np.stack([group[0] for group in groups])
    stranger = Spread.of((firsts @ means.T)[~np.eye(len(groups), dtype=bool)])
    groups = [group for group in groups if len(group) > 1]
    for _ in range(2):
        # Half of the wrong images fall below the strangers' middle, which tells how many there are.
        owns = _own_cosines(groups)
        every = np.concatenate(owns)
        floor = np.quantile(every, min(2 * np.mean(every < stranger.middle), 0.8))
        kept = [group[own >= floor] for group, own in zip(groups, owns)]
        groups = [group for group in kept if len(group) > 1] or groups
    pairs = [(group @ group.T)[np.triu_indices(len(group), 1)] for group in groups]
    own = Spread.of(np.concatenate(_own_cosines(groups)))
    return Cosines(own, stranger, float(np.median(np.concatenate(pairs))))


def _own_cosines(groups: list[np.ndarray]) -> list[np.ndarray]:
    return [against_the_others(group, np.ones(len(group), bool)) for group in groups]
