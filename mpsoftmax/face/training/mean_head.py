"""Starts a new head from its people's mean embeddings, so that its first steps harm no trunk."""

from typing import Any

import numpy as np

from mpsoftmax.core.partition import as_slice, split_evenly
from mpsoftmax.core.team import Team, raise_on_all_ranks
from mpsoftmax.face.data import Dataset
from mpsoftmax.face.data.subset import subset
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification.batches import decoded_batches, embed_images, normalised

IMAGES_EACH = 8
_BATCH = 64


def start_from_means(
    head: Any, embed: Embed, dataset: Dataset, config: FaceConfig, team: Team
) -> None:
    """Each process embeds its share of the people.

    The rows get length 1. As short as random ones, they would be thrown far by the first steps.
    """
    people = split_evenly(range(dataset.num_classes), team.size)[team.rank]
    sums = raise_on_all_ranks(team, lambda: _sums(embed, dataset, people, config))
    weight = head.get_weight()
    # Sub-centres that started out equal would stay so, so the others remain random.
    rows = weight[:, 0] if weight.ndim == 3 else weight
    for part, found in zip(split_evenly(range(len(rows)), team.size), team.allgather(sums)):
        some, known = rows[as_slice(part)], found.any(1)  # Not if all their images are damaged.
        some[known] = normalised(found[known])
    head.set_weight(weight)


def _sums(embed: Embed, dataset: Dataset, people: range, config: FaceConfig) -> np.ndarray:
    labels = dataset.labels
    shuffled = np.random.default_rng(config.seed).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    chosen = np.zeros(len(labels), bool)
    chosen[order[place < IMAGES_EACH]] = True
    some = subset(dataset, chosen & (people.start <= labels) & (labels < people.stop))
    sums = np.zeros((len(people), config.embedding_size), np.float32)
    size = config.trunk_spec().image_size
    # The loader will name the damaged images.
    for indices, images in decoded_batches(some, size, _BATCH, config.workers, lambda _: None):
        np.add.at(sums, some.labels[indices], normalised(embed_images(embed, images, flip=False)))
    return sums
