"""The 1:1 protocol of IJB-B and IJB-C, which compares templates: sets of one person's images."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification import metrics
from mpsoftmax.face.verification.batches import decoded_batches, embed_views, normalised
from mpsoftmax.face.verification.ijb_files import Ijb
from mpsoftmax.face.verification.rates import Rates, thresholds

FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)

_CHUNK = 256  # Pairs whose templates stay in the processor's cache.


def embed_templates(
    embed: Embed,
    ijb: Ijb,
    image_size: tuple[int, int],
    batch_size: int,
    workers: int | None,
    flip: bool,
) -> np.ndarray:
    """(views, templates, width) unit vectors. Images keep their embeddings' lengths until then."""
    sums = np.empty(0)
    for indices, images in decoded_batches(ijb.faces, image_size, batch_size, workers, _refuse):
        vectors = embed_views(embed, images, flip) * ijb.weights[indices, None]
        if not sums.size:
            sums = np.zeros((len(vectors), ijb.faces.num_classes, vectors.shape[2]))
        for template, vector in zip(ijb.faces.labels[indices], vectors.swapaxes(0, 1)):
            sums[:, template] += vector
    return normalised(sums).astype(np.float32)


def pair_cosines(templates: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    cosines = np.empty(len(pairs), np.float32)
    for start in range(0, len(pairs), _CHUNK):
        first, second = pairs[start : start + _CHUNK].T
        cosines[start : start + _CHUNK] = np.einsum("pd,pd->p", templates[first], templates[second])
    return cosines


def summary(ijb: Ijb, views: Sequence[np.ndarray], fars: Sequence[float] = FARS) -> dict[str, Any]:
    """The scores from each view's cosines, ready for JSON."""
    curve = metrics.roc(-views[0], ijb.same)
    corners = metrics.roc_corners(*curve, ijb.same)
    return {
        "tar_at_far": {str(far): metrics.tar_within(*curve, far) for far in fars},
        "tar_at_nearest_far": {str(far): metrics.tar_nearest(*corners, far) for far in fars},
        **thresholds([Rates.of_pairs(cosines, ijb.same) for cosines in views], fars),
        "pairs": len(ijb.same),
        "same_pairs": int(ijb.same.sum()),
        "templates": ijb.faces.num_classes,
        "images": len(ijb.faces),
    }


def _refuse(damage: str) -> NoReturn:
    raise ValueError(f"cannot read {damage}")
