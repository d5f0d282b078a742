"""The trunk and the data that a run starts from."""

from dataclasses import replace
from typing import Any, NamedTuple

from mpsoftmax.face.data import Dataset
from mpsoftmax.face.data.formats import class_names
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_trunk import first_model, for_framework
from mpsoftmax.face.training.holdout import hold_out
from mpsoftmax.face.training.inputs import open_training_set
from mpsoftmax.face.trunks.model import Model
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.devices import Devices


class Start(NamedTuple):
    config: FaceConfig  # With what the model decides.
    model: Model
    dataset: Dataset
    names: ClassNames
    held_out: Dataset | None


def read_start(config: FaceConfig, devices: Devices) -> Start:
    model = for_framework(first_model(config), devices.framework)
    spec, flip = model.spec, model.flip if config.flip is None else config.flip
    sizes: dict[str, Any] = {"embedding_size": spec.embedding_size, "image_size": spec.image_size}
    config = replace(config, trunk=spec.name, flip=flip, **sizes)
    dataset = open_training_set(config)
    if config.holdout is None:
        return Start(config, model, dataset, class_names(dataset), None)
    return Start(config, model, *hold_out(dataset, class_names(dataset), config.holdout))
