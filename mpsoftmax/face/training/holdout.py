"""`holdout`: keeps some people out of training, to validate on them."""

import hashlib
from dataclasses import replace
from itertools import compress

import numpy as np

from mpsoftmax.face.data import Dataset
from mpsoftmax.face.data.dataset import name_array
from mpsoftmax.face.data.subset import subset
from mpsoftmax.run.class_names import ClassNames


def hold_out(
    dataset: Dataset, names: ClassNames, holdout: float
) -> tuple[Dataset, ClassNames, Dataset]:
    """The training set, its people, and the rest. `holdout` is a number of people, or a share."""
    people, total = names.people, dataset.num_classes
    count = int(holdout) if holdout >= 1 else round(holdout * total)
    usable = np.flatnonzero(np.bincount(dataset.labels) > 1).tolist()
    most = min(len(usable), total - 2)
    if not 2 <= count <= most:
        raise ValueError(
            f"holdout {holdout:g} is {count:,} of the {total:,} people, but must be from 2 to "
            f"{max(most, 2):,}: {len(usable):,} have two images or more, and 2 must train"
        )
    # By name and not by the seed, so that runs compare, even after people are added or cleaned.
    usable.sort(key=lambda x: hashlib.sha256(people[x].encode(errors="replace")).digest())
    trains = np.ones(total, bool)
    trains[usable[:count]] = False
    packed = names.packed and list(compress(names.packed, trains))
    held = subset(replace(dataset, classes=name_array(people)), ~trains[dataset.labels])
    kept = ClassNames(list(compress(names.classes, trains)), packed)
    return subset(dataset, trains[dataset.labels]), kept, held
