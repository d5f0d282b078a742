"""The model outside any framework: its shape, its first weights and its stored form."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mpsoftmax.core import checkpoint
from mpsoftmax.core.team import Team, raise_on_all_ranks
from mpsoftmax.lm.text import Split
from mpsoftmax.run.folder import HEAD

EMBEDDING = "embedding"
# Each layer's arrays. Both frameworks stack the gates as input, forget, cell, output.
LAYER_ARRAYS = ("input_weight", "hidden_weight", "input_bias", "hidden_bias")
_KIND = "lstm"
_WORD_RANGE = 0.1

Weights = dict[str, np.ndarray]


@dataclass(frozen=True)
class Spec:
    layers: int
    width: int
    tied: bool
    words: list[str]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the trunk's arrays."""
        shapes: dict[str, tuple[int, ...]] = {
            f"{layer}.{name}": (4 * self.width, self.width)[: 2 if "weight" in name else 1]
            for layer in range(self.layers)
            for name in LAYER_ARRAYS
        }
        return shapes if self.tied else {**shapes, EMBEDDING: (len(self.words), self.width)}

    def state_names(self) -> list[str]:
        return [f"{layer}.{part}" for layer in range(self.layers) for part in ("hidden", "cell")]


class Model(Protocol):
    """What the job needs of a learner, beyond training."""

    spec: Spec
    head: Any
    precision: str

    def get_trunk(self) -> Weights: ...

    def set_trunk(self, weights: Weights) -> None: ...

    def summed_loss(self, split: Split) -> float:
        """Over this process's streams, without dropout. The training's LSTM state is kept."""


def randomize(model: Model, seed: int) -> None:
    """The same weights in both frameworks and on any number of devices."""
    spec, generator = model.spec, np.random.default_rng(seed)

    def uniform(shape: tuple[int, ...], bound: float) -> np.ndarray:
        return (2 * generator.random(shape, np.float32) - 1) * np.float32(bound)

    model.head.set_weight(uniform((len(spec.words), spec.width), _WORD_RANGE))
    model.set_trunk(
        {
            name: uniform(shape, _WORD_RANGE if name == EMBEDDING else spec.width**-0.5)
            for name, shape in spec.shapes().items()
        }
    )


def save_trunk(model: Model, directory: Path, team: Team) -> None:
    weights = model.get_trunk() if team.rank == 0 else {}
    tables = {name: checkpoint.Table.whole(array) for name, array in weights.items()}
    checkpoint.save(directory, _KIND, tables, asdict(model.spec), team)


def read_spec(directory: Path) -> Spec:
    stored = checkpoint.Checkpoint(directory, _KIND)
    try:
        spec = Spec(**stored.values)
        whole = spec.layers <= len(stored.shapes) and spec.shapes() == stored.shapes
    except TypeError:
        whole = False
    if not whole:
        raise ValueError(f"{stored.path} is damaged: its values do not describe its arrays")
    return spec


def load(model: Model, directory: Path, team: Team) -> None:
    def read() -> Weights:
        stored = checkpoint.Checkpoint(directory, _KIND)
        return {name: stored.whole(name) for name in model.spec.shapes()}

    model.set_trunk(raise_on_all_ranks(team, read))
    model.head.load(directory / HEAD)
