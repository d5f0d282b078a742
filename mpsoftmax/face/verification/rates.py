"""Accept rates at every threshold, from counts of cosines, so that pairs need not be kept."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_BINS = 1 << 20  # From -1 to 1, so thresholds lie 2e-6 apart.
# A threshold that rests on fewer false accepts than this gives a very different rate on new pairs.
ENOUGH_FALSE_ACCEPTS = 10


class Rates:
    """A pair is accepted if its cosine is at least the threshold."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS + 1), np.int64)  # Of two people's pairs, and of one's.

    @classmethod
    def of_pairs(cls, cosines: np.ndarray, same: np.ndarray) -> "Rates":
        rates = cls()
        rates.add(cosines[same], same=True)
        rates.add(cosines[~same], same=False)
        return rates

    def add(self, cosines: np.ndarray, same: bool) -> None:
        bins = ((cosines.ravel() + 1) * (_BINS / 2)).clip(0, _BINS - 1).astype(np.intp)
        self._counts[int(same)] += np.bincount(bins, minlength=_BINS + 1)

    @property
    def pairs(self) -> tuple[int, int]:
        """Of two people, and of one."""
        different, same = self._counts.sum(1).tolist()
        return different, same

    def curve(self) -> np.ndarray:
        """The false and the true accept rates at each threshold, from (1, 1) down to (0, 0)."""
        accepted = self._counts[:, ::-1].cumsum(1)[:, ::-1]
        return accepted / accepted[:, :1].clip(min=1)

    def balanced_accuracy(self) -> float:
        """The mean of the true accept and the true reject rates, at the best threshold."""
        fars, tars = self.curve()
        return float((tars + 1 - fars).max() / 2)

    def at_far(self, far: float) -> tuple[float | None, float]:
        """The lowest threshold whose FAR is at most `far`, and its TAR.

        There is no threshold if even one false accept would be too many: any would be a guess.
        """
        fars, tars = self.curve()
        lowest = int((fars <= far).argmax())
        if round(far * self.pairs[0], 6) < 1:
            return None, float(tars[lowest])
        # Midway to the next pair, so that another runtime's rounding changes no decision.
        gap = int(self._counts[:, lowest:].any(0).argmax())
        return (lowest + gap / 2) * 2 / _BINS - 1, float(tars[lowest])


def thresholds(views: Sequence[Rates], fars: Sequence[float]) -> dict[str, Any]:
    """The summary's cosines to deploy with. `views` are as `embed_views` orders them.

    An exported model embeds an image once, so its cosines are not those of mirrored sums.
    """
    (different, same), plain = views[-1].pairs, {far: views[-1].at_far(far) for far in fars}
    summary = {
        "cosine_at_far": {str(far): cosine for far, (cosine, _) in plain.items()},
        "tar_at_cosine": {
            str(far): tar if same and cosine is not None else None
            for far, (cosine, tar) in plain.items()
        },
        "too_few_pairs": [str(far) for far in fars if different < pairs_needed(far)],
    }
    if len(views) > 1:
        summary["flipped_cosine_at_far"] = {str(far): views[0].at_far(far)[0] for far in fars}
    return summary


def pairs_needed(far: float) -> float:
    """Of two people, for a threshold at this rate."""
    return math.ceil(round(ENOUGH_FALSE_ACCEPTS / far, 6)) if far > 1e-300 else math.inf
