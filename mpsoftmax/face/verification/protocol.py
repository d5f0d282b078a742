"""The field's verification protocol, for any function that embeds a batch of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpsoftmax.face.data.decode import DamagedImage, decode_image
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification import metrics
from mpsoftmax.face.verification.batches import embed_views, normalised
from mpsoftmax.face.verification.pairs import Pairs
from mpsoftmax.face.verification.rates import Rates, thresholds
from mpsoftmax.run.bars import progress_bar

FARS = (0.1, 0.01, 0.001)


@dataclass(frozen=True, eq=False)
class Report:
    """Each pair's squared distance, and the scores that follow from them."""

    distances: np.ndarray
    same: np.ndarray
    unflipped: np.ndarray | None = None  # If `distances` count the mirror images: those without.

    @property
    def accuracy(self) -> float:
        return self.summary(fars=())["accuracy"]

    def summary(self, fars: Sequence[float] = FARS) -> dict[str, Any]:
        """The scores, ready for JSON. Without both kinds of pair, a TAR is `None`."""
        order = metrics.fold_order(self.same)
        accuracies, chosen = metrics.fold_accuracies(self.distances[order], self.same[order])
        views = (x for x in (self.distances, self.unflipped) if x is not None)
        has_roc = self.same.any() and not self.same.all()
        return {
            "accuracy": float(accuracies.mean()),
            "accuracy_std": float(accuracies.std()),
            "threshold": round(float(chosen.mean()), 3),
            "tar_at_far": {
                str(far): metrics.tar_at_far(self.distances, self.same, far) if has_roc else None
                for far in fars
            },
            **thresholds([Rates.of_pairs(1 - x / 2, self.same) for x in views], fars),
            "pairs": len(self.same),
            "same_pairs": int(self.same.sum()),
        }


def verify(
    embed: Embed,
    pairs: Pairs,
    image_size: tuple[int, int],
    batch_size: int = 64,
    progress: bool = False,
    flip: bool = True,
) -> Report:
    """Embeds each of the pairs' images once, with its mirror image if `flip`."""
    units = _unit_embeddings(embed, pairs, image_size, batch_size, progress, flip)
    chunks = np.array_split(pairs.indices, len(pairs.indices) // 4096 + 1)  # To bound memory.
    parts = [np.square(units[:, x[:, 0]] - units[:, x[:, 1]]).sum(2) for x in chunks]
    distances, *unflipped = np.concatenate(parts, axis=1)
    return Report(distances, pairs.same, *unflipped)


def _unit_embeddings(
    embed: Embed,
    pairs: Pairs,
    image_size: tuple[int, int],
    batch_size: int,
    progress: bool,
    flip: bool,
) -> np.ndarray:
    count = len(pairs.images)
    units = []
    with progress_bar("embedding", count, "image", disable=not progress) as bar:
        for start in range(0, count, batch_size):
            indices = range(start, min(start + batch_size, count))
            batch = np.stack([_decode(pairs, index, image_size) for index in indices])
            units.append(normalised(embed_views(embed, batch, flip)))
            bar.update(len(indices))
    return np.concatenate(units, axis=1)


def _decode(pairs: Pairs, index: int, image_size: tuple[int, int]) -> np.ndarray:
    try:
        return decode_image(pairs.images[index], image_size)
    except DamagedImage as error:
        raise ValueError(f"cannot read {pairs.names[index]}: {error}") from error
