"""The field's verification protocol, for any function that embeds a batch of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpsoftmax.face.data.decode import DamagedImage, ImageSource, decode_image
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification import metrics
from mpsoftmax.face.verification.batches import embed_images, normalised
from mpsoftmax.face.verification.pairs import Pairs
from mpsoftmax.run.bars import progress_bar

FARS = (0.1, 0.01, 0.001)


@dataclass(frozen=True, eq=False)
class Report:
    """Each pair's squared distance, and the scores that follow from them."""

    distances: np.ndarray
    same: np.ndarray

    @property
    def accuracy(self) -> float:
        return self.summary(fars=())["accuracy"]

    def summary(self, fars: Sequence[float] = FARS) -> dict[str, Any]:
        """The scores, ready for JSON. Without both kinds of pair, a TAR is `None`."""
        order = metrics.fold_order(self.same)
        accuracies, thresholds = metrics.fold_accuracies(self.distances[order], self.same[order])
        has_roc = self.same.any() and not self.same.all()
        return {
            "accuracy": float(accuracies.mean()),
            "accuracy_std": float(accuracies.std()),
            "threshold": round(float(thresholds.mean()), 3),
            "tar_at_far": {
                str(far): metrics.tar_at_far(self.distances, self.same, far) if has_roc else None
                for far in fars
            },
            "pairs": len(self.same),
            "same_pairs": int(self.same.sum()),
        }


def verify(
    embed: Embed,
    pairs: Pairs,
    image_size: tuple[int, int],
    batch_size: int = 64,
    progress: bool = False,
) -> Report:
    """Embeds each of the pairs' images once, with its mirror image, and measures every pair."""
    units = _unit_embeddings(embed, pairs, image_size, batch_size, progress)
    chunks = np.array_split(pairs.indices, len(pairs.indices) // 4096 + 1)  # To bound memory.
    distances = [np.square(units[chunk[:, 0]] - units[chunk[:, 1]]).sum(1) for chunk in chunks]
    return Report(np.concatenate(distances), pairs.same)


def all_pairs_accuracy(
    embed: Embed, images: Sequence[ImageSource], labels: np.ndarray, image_size: tuple[int, int]
) -> float:
    """Balanced accuracy at the best threshold, over every pair of a small labelled set."""
    labels = np.asarray(labels)
    if len(labels) != len(images):
        raise ValueError(f"there are {len(images)} images but {len(labels)} labels")
    first, second = np.triu_indices(len(labels), k=1)
    names = [f"image {index}" for index in range(len(images))]
    pairs = Pairs(images, names, np.stack([first, second], 1), labels[first] == labels[second])
    return metrics.balanced_accuracy(verify(embed, pairs, image_size).distances, pairs.same)


def _unit_embeddings(
    embed: Embed, pairs: Pairs, image_size: tuple[int, int], batch_size: int, progress: bool
) -> np.ndarray:
    count = len(pairs.images)
    units = []
    with progress_bar("embedding", count, "image", disable=not progress) as bar:
        for start in range(0, count, batch_size):
            indices = range(start, min(start + batch_size, count))
            batch = np.stack([_decode(pairs, index, image_size) for index in indices])
            units.append(normalised(embed_images(embed, batch)))
            bar.update(len(indices))
    return np.concatenate(units)


def _decode(pairs: Pairs, index: int, image_size: tuple[int, int]) -> np.ndarray:
    try:
        return decode_image(pairs.images[index], image_size)
    except DamagedImage as error:
        raise ValueError(f"cannot read {pairs.names[index]}: {error}") from error
