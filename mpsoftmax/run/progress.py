"""The loop's own state, which every checkpoint holds."""

from dataclasses import asdict, dataclass, field
from typing import Any

from mpsoftmax.run.job import Outcome, Scores, first_score


@dataclass
class Progress:
    """Steps count from 1, skipped ones included. All but the times are the same in each process."""

    step: int = 0
    evaluated: int = 0
    saved: int = 0
    scores: Scores = field(default_factory=dict)
    loss_first: float | None = None
    loss_last: float | None = None
    # Of the steps taken since the last line of metrics.
    loss_sum: float = 0.0
    loss_count: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    seconds: float = 0.0
    # Without evaluating and saving.
    step_seconds: float = 0.0
    # Of the data that `scores` were measured on. Each earlier validation set has scores of its own.
    validation_checksum: int | None = None
    earlier_scores: list[Scores] = field(default_factory=list)
    starts_trained: bool = False

    def best_step(self, higher_is_better: bool) -> int | None:
        """The last of the best evaluations. Step 0 counts unless its weights were random."""
        sign = 1 if higher_is_better else -1
        steps = [step for step in reversed(self.scores) if step > 0 or self.starts_trained]
        return max(steps, key=lambda step: sign * first_score(self.scores[step]), default=None)

    def count(self, outcome: Outcome) -> None:
        if outcome.skipped is not None:
            self.skipped += 1
            self.skipped_in_a_row += 1
            return
        self.skipped_in_a_row = 0
        self.loss_sum += outcome.loss
        self.loss_count += 1
        if self.loss_first is None:
            self.loss_first = outcome.loss

    def take_loss(self) -> float | None:
        """The mean since the last call, or None if every step was skipped."""
        if not self.loss_count:
            return None
        self.loss_last = self.loss_sum / self.loss_count
        self.loss_sum, self.loss_count = 0.0, 0
        return self.loss_last

    def passed(self, every: int | None, since: int) -> bool:
        return every is not None and self.step // every > since // every

    def to_json(self) -> dict[str, Any]:
        scores, *earlier = map(_to_lists, [self.scores, *self.earlier_scores])
        return {**asdict(self), "scores": scores, "earlier_scores": earlier}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Progress":
        scores, *earlier = map(_from_lists, [values["scores"], *values["earlier_scores"]])
        return cls(**{**values, "scores": scores, "earlier_scores": earlier})


def _to_lists(scores: Scores) -> list[Any]:
    """The order of the names matters, and a JSON object promises none."""
    return [[step, list(named.items())] for step, named in scores.items()]


def _from_lists(lists: list[Any]) -> Scores:
    return {step: dict(named) for step, named in lists}
