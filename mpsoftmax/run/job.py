"""What a training job gives the loop, which does the rest: progress, metrics, checkpoints."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from mpsoftmax.run.class_names import ClassNames

# Each evaluation so far, by step and then by name. The first name picks the best model.
Scores = dict[int, dict[str, float]]


class Outcome(NamedTuple):
    """A step's mean loss over all devices and, if it was skipped, what was not finite."""

    loss: float
    skipped: str | None
    figures: Mapping[str, float] = {}  # For the log, in the steps that `RunConfig.logs`.


class Learner(Protocol):
    """A data-parallel trunk, the sharded head and their optimizer."""

    precision: str

    @property
    def head(self) -> Any: ...

    def step(self, batches: Sequence[Any], lr: float) -> Callable[[], Outcome]:
        """Queues one update from the batches' mean loss. Calling the result waits for it."""

    def save(self, directory: Path) -> None:
        """Writes everything that later steps depend on."""

    def load(self, directory: Path) -> None:
        """Takes any device count. Damage is a ValueError in every process."""


@dataclass(frozen=True)
class Plan:
    description: str  # "iresnet50 with arcface on 5,000 images of 300 people"
    steps: int
    steps_per_epoch: float
    evaluate_every: int
    unit: str  # What a step's samples are: "images".
    units_per_step: int
    score: str  # How the evaluations' names start: "accuracy".
    higher_is_better: bool
    # JSON values that a resumed run must share with its checkpoint: sizes of the data and model.
    fixed: dict[str, Any]
    evaluates_untrained: bool = True
    # Of the data behind the score that picks the best model. Other data's scores do not compare.
    validation_checksum: int | None = None
    # Lines for the log, after its first. Those of `origin` tell where the first weights came from.
    notes: tuple[str, ...] = ()
    origin: tuple[str, ...] = ()
    # Whose the head's rows are, if the job's `fixed` values do not settle that.
    class_names: ClassNames | None = None
    # The files that the run starts from, and whether the trunk and the head are trained.
    first_weights: tuple[Path, ...] = ()
    starts_trained: bool = False
    head_starts_trained: bool = False
    # Files for the run's folder, by name, each with a function that writes it to a given path.
    tables: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)


def first_score(evaluation: dict[str, float]) -> float:
    return next(iter(evaluation.values()))


def describe_scores(evaluation: dict[str, float]) -> str:
    """Such as `accuracy 0.9100, rank1 0.8000 on holdout; accuracy 0.9500 on lfw`."""
    by_set: dict[str, list[str]] = {}
    for name, value in evaluation.items():
        score, _, data = name.partition("/")
        by_set.setdefault(data, []).append(f"{score} {value:.4f}")
    return "; ".join(f"{', '.join(scores)} on {data}" for data, scores in by_set.items())


class Job(Protocol):
    """Every process calls each method. Whatever can refuse the input does so in the constructor.

    A job keeps no state outside its learner: its data and its rate follow from the arguments.
    """

    config: Any  # A RunConfig, with whatever the job has resolved.
    plan: Plan
    learner: Any  # A Learner.

    def batches(self, start: int) -> Generator[Sequence[Any], None, None]:
        """This process's batches for each step from `start`, counted from 0, to the last."""

    def learning_rate(self, step: int, history: list[Scores]) -> float | None:
        """The rate of a step, counted from 0, or None to end the run before it.

        `history` has the scores on each validation set that the run has had, the present one last.
        """

    def evaluate(self) -> dict[str, float]:
        """Scores such as `accuracy/lfw`, or none. The first process's are kept."""

    def save_trunk(self, directory: Path) -> None:
        """Writes the trunk for the run's `last` or `best` folder. The loop adds the head."""

    def finish(self, output: Path, scores: Scores, best_step: int | None) -> dict[str, Any]:
        """The job's own entries of the summary. The first process's are kept."""
