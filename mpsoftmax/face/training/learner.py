"""The part of the recipe that differs between the frameworks."""

from typing import Protocol

from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.model import Embed, Model
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.job import Learner


class FaceLearner(Learner, Protocol):
    def model(self) -> Model:
        """The trunk now, with the mean running statistics of this process's devices."""

    def embedder(self, model: Model) -> Embed:
        """A function that embeds with exactly that model."""


def make_learner(
    model: Model, num_classes: int, config: FaceConfig, devices: Devices
) -> FaceLearner:
    if devices.framework == "gluon":
        from mpsoftmax.face.training.gluon import GluonFaceLearner

        return GluonFaceLearner(model, num_classes, config, devices)
    from mpsoftmax.face.training.torch import TorchFaceLearner

    return TorchFaceLearner(model, num_classes, config, devices)
