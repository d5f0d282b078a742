"""Reads the runs that earlier releases stored. No other module knows how those differ."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.folder import LABEL_MAP, LAST
from mpsoftmax.run.job import Scores, first_score

# 0.1.0 had neither key, and behaved like this.
_FIXED_IN_0_1 = {"optimizer": "sgd", "sub_centers": 1}
_PROGRESS_IN_0_1: dict[str, Any] = {"validation_checksum": None, "earlier_scores": []}
# Its `best/` never held the model of step 0.
_PROGRESS_IN_0_2 = {"starts_trained": False}


def upgraded_values(values: dict[str, Any], fixed_now: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's `run.json`, with every key that this release writes for such a job."""
    implied = {key: value for key, value in _FIXED_IN_0_1.items() if key in fixed_now}
    progress = _PROGRESS_IN_0_1 | _PROGRESS_IN_0_2 | values["progress"]
    return {"fixed": implied | values["fixed"], "progress": progress}


def upgraded_gluon_values(values: dict[str, Any]) -> dict[str, Any]:
    """What a Gluon learner stores beside its arrays. 0.1.0 had no loss scale."""
    return {"loss_scale": {}} | values


def scores_differently(scores: Scores, step: int, evaluate: Callable[[], dict[str, float]]) -> bool:
    """0.1.0 stored no checksum of the validation data, but the same weights must score the same."""
    if not (before := scores.get(step)):
        return False
    now = evaluate()
    return not (now and math.isclose(first_score(now), first_score(before), rel_tol=1e-3))


def class_names_of(checkpoint: Path) -> ClassNames | None:
    """Up to 0.2.0 a run had them only in `last/`, and only from its first evaluation on."""
    file = checkpoint.parent.parent / LAST / LABEL_MAP
    return ClassNames.read(file) if file.is_file() else None
