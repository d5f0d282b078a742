"""Scores from the squared distances of pairs and from whether each pair is one person."""

import numpy as np

FOLDS = 10
THRESHOLDS = np.arange(0, 4, 0.01)


def fold_accuracies(distances: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each consecutive fold's accuracy, and the threshold that the other folds chose for it."""
    folds = np.array_split(np.arange(len(same)), FOLDS)
    # By kind of pair, fold and threshold; and by kind and fold.
    correct = np.stack([_count_correct(distances[fold], same[fold]) for fold in folds], axis=1)
    sizes = np.array([[np.count_nonzero(kind[fold]) for fold in folds] for kind in (same, ~same)])
    if is_unbalanced(same):
        return _weighing_kinds_alike(correct, sizes)
    correct = correct.sum(axis=0)
    chosen = (correct.sum(axis=0) - correct).argmax(axis=1)  # The lowest, on a tie.
    return correct[np.arange(FOLDS), chosen] / sizes.sum(axis=0), THRESHOLDS[chosen]


def is_unbalanced(same: np.ndarray) -> bool:
    """Whether there are both kinds of pair, and more of one."""
    return 2 * np.count_nonzero(same) not in (0, len(same), 2 * len(same))


def _weighing_kinds_alike(correct: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Accuracy is the mean of the two kinds' rates, or calling every pair the usual kind wins."""
    other_correct = correct.sum(axis=1, keepdims=True) - correct
    other_sizes = sizes.sum(axis=1, keepdims=True) - sizes
    # The sum of the rates times both denominators, so that ties are exact.
    chosen = (other_correct * other_sizes[::-1, :, None]).sum(axis=0).argmax(axis=1)
    hits = correct[:, np.arange(FOLDS), chosen]
    # A kind with too few pairs for every fold has its overall rate in those that lack it.
    overall = hits.sum(axis=1, keepdims=True) / sizes.sum(axis=1, keepdims=True)
    rates = np.where(sizes > 0, hits / sizes.clip(min=1), overall)
    return rates.mean(axis=0), THRESHOLDS[chosen]


def needs_dealing(same: np.ndarray) -> bool:
    """Whether a consecutive fold holds one kind of pair, though there are enough for all folds."""
    is_enough = FOLDS <= np.count_nonzero(same) <= len(same) - FOLDS
    return is_enough and any(fold.all() or not fold.any() for fold in np.array_split(same, FOLDS))


def fold_order(same: np.ndarray) -> np.ndarray:
    """The order in which to cut pairs into folds: their own, or each kind dealt out in turn."""
    if not needs_dealing(same):
        return np.arange(len(same))
    by_kind = np.argsort(~same, kind="stable")
    return np.concatenate([by_kind[fold::FOLDS] for fold in range(FOLDS)])


def roc(distances: np.ndarray, same: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The false and the true accept rates at every distinct threshold, from (0, 0) to (1, 1)."""
    if same.all() or not same.any():
        raise ValueError("an ROC needs both pairs of one person and pairs of two people")
    thresholds = np.append(np.unique(distances), np.inf)
    false_accepts = _count_below(distances[~same], thresholds)
    true_accepts = _count_below(distances[same], thresholds)
    return false_accepts / false_accepts[-1], true_accepts / true_accepts[-1]


def tar_at_far(distances: np.ndarray, same: np.ndarray, far: float) -> float:
    """The highest true accept rate whose false accept rate is at most `far`."""
    return tar_within(*roc(distances, same), far)


def tar_within(fars: np.ndarray, tars: np.ndarray, far: float) -> float:
    return float(tars[fars <= far].max())


def tar_nearest(fars: np.ndarray, tars: np.ndarray, far: float) -> float:
    """The true accept rate where the false one is nearest to `far`; the highest, on a tie."""
    gaps = np.abs(fars - far)
    return float(tars[gaps == gaps.min()].max())


def roc_corners(
    fars: np.ndarray, tars: np.ndarray, same: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ROC without the points that lie midway between their neighbours.

    Those are the points that scikit-learn drops, so InsightFace never reports them.
    """
    keep = np.ones(len(fars), bool)
    keep[2:-1] = False
    for rates, pairs in ((fars, np.count_nonzero(~same)), (tars, np.count_nonzero(same))):
        keep[2:-1] |= np.abs(np.diff(rates[1:], 2)) > 0.5 / pairs
    return fars[keep], tars[keep]


def _count_correct(distances: np.ndarray, same: np.ndarray) -> np.ndarray:
    rejected = np.count_nonzero(~same) - _count_below(distances[~same], THRESHOLDS)
    return np.stack([_count_below(distances[same], THRESHOLDS), rejected])


def _count_below(distances: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.sort(distances), thresholds, side="left")
