"""The part of the recipe that differs between the frameworks."""

from collections.abc import Sequence
from typing import Any, Protocol

from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.run.devices import Devices


class Learner(Protocol):
    """A data-parallel trunk, the sharded head and their optimizer."""

    head: Any
    precision: str

    def step(self, batches: Sequence[Batch], lr: float) -> None:
        """One update from the batches' mean loss. It does not wait for the devices."""

    def take_loss(self) -> float:
        """The mean loss of the steps since the last call."""

    def snapshot(self) -> tuple[Model, Embed]:
        """The trunk as it would be saved now, and a function that embeds with exactly that."""


def make_learner(model: Model, num_classes: int, config: FaceConfig, devices: Devices) -> Learner:
    if devices.framework == "gluon":
        from mpsoftmax.face.training.gluon import GluonLearner

        return GluonLearner(model, num_classes, config, devices)
    from mpsoftmax.face.training.torch import TorchLearner

    return TorchLearner(model, num_classes, config, devices)
