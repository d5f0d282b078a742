"""The face job, as the training loop sees it."""

import zlib
from collections.abc import Generator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.data import Batch, Dataset
from mpsoftmax.face.data.formats import people_of
from mpsoftmax.face.data.write_list import write_list
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_head import load_known_people
from mpsoftmax.face.training.first_trunk import trunk_origin
from mpsoftmax.face.training.first_weights import files_read
from mpsoftmax.face.training.footprint import Footprint
from mpsoftmax.face.training.inputs import Feed
from mpsoftmax.face.training.learner import make_learner
from mpsoftmax.face.training.mean_head import IMAGES_EACH, start_from_means
from mpsoftmax.face.training.starting_point import read_start
from mpsoftmax.face.training.validation import Validation
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.model import Model, is_statistic
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.folder import HOLDOUT
from mpsoftmax.run.job import Plan, Scores, first_score
from mpsoftmax.run.space import check_disk

_SCORE = "accuracy"


class FaceJob:
    def __init__(self, config: FaceConfig, devices: Devices) -> None:
        config, model, dataset, self._class_names, held = read_start(config, devices)
        self.config, self._devices = config, devices
        self._dataset, self._feed = dataset, Feed(dataset, config, devices)
        batches = self._feed.loader.steps_per_epoch
        footprint = Footprint(config, model, dataset.num_classes, config.total_steps(batches))
        devices.on_first(lambda: check_disk(config.output, *footprint.disk()))
        self._validation = validation = Validation(config, held) if devices.rank == 0 else None
        notes = [] if validation is None else validation.notes(dataset, self._class_names.people)
        self.learner = make_learner(model, dataset.num_classes, config, devices)
        origin = (*trunk_origin(config, model), *self._start_head(model))
        height, width = config.image_size
        self.plan = Plan(
            description=f"{config.trunk} with {config.loss} on {len(dataset):,} images of "
            f"{dataset.num_classes:,} people, at {height} × {width} pixels",
            steps=footprint.steps,
            steps_per_epoch=batches / config.accumulate,
            evaluate_every=config.verify_every,
            unit="images",
            units_per_step=config.batch_size * config.accumulate,
            score=_SCORE,
            higher_is_better=True,
            fixed={
                "trunk": config.trunk,
                "embedding_size": config.embedding_size,
                "image_size": [height, width],
                "sub_centers": config.sub_centers,
                "number of classes": dataset.num_classes,
                "number of images": len(dataset),
                "checksum of the labels": zlib.crc32(dataset.labels.astype("<i4").tobytes()),
            },
            validation_checksum=devices.from_first(
                None if validation is None else validation.checksum()
            ),
            notes=(*dataset.notes, *notes, *self._notes_on_compiling()),
            origin=origin,
            class_names=self._class_names,
            first_weights=files_read(config),
            tables={HOLDOUT: partial(_write_list, held)} if held and config.data else {},
            starts_trained=config.init is not None,
            head_starts_trained=bool(
                config.init_head or (config.init and config.new_head == "means")
            ),
        )

    def _notes_on_compiling(self) -> tuple[str, ...]:
        if not self.config.compile:
            return ()
        if self._devices.framework == "gluon":
            return ("compile is for PyTorch, and has no effect here.",)
        if self.config.trunk_spec().kind in (Kind.USER_CODE, Kind.ONNX):
            return ("Your trunk is compiled whole, without CUDA graphs, which skip Python code.",)
        return ("The first step compiles the trunk, which can take a minute.",)

    def _start_head(self, model: Model) -> tuple[str, ...]:
        """Sets the class weights, and returns what the log should say of them."""
        if self.config.init_head is not None:
            head, people = self.learner.head, self._class_names
            return (load_known_people(head, self.config, people, self._devices.team),)
        if self.config.init is None:
            return ()
        start = "random class weights"
        if self.config.new_head == "means":
            start = f"the mean embedding of up to {IMAGES_EACH} images of each person"
            embed, team = self.learner.embedder(model), self._devices.team
            start_from_means(self.learner.head, embed, self._dataset, self.config, team)
        return (f"The head is new, with {start}; --init-head keeps trained weights.",)

    def batches(self, start: int) -> Generator[list[Batch], None, None]:
        return self._feed.steps(start, self.plan.steps)

    def learning_rate(self, step: int, history: object) -> float:
        return self.config.learning_rate(step, self.plan.steps)

    def evaluate(self) -> dict[str, float]:
        model = self._model()
        return self._validation.scores(self.learner.embedder(model)) if self._validation else {}

    def save_trunk(self, directory: Path) -> None:
        model = self._model()
        self._devices.on_first(lambda: save_model(model, directory))

    def _model(self) -> Model:
        """With running statistics averaged over all of the run's devices."""
        model = self.learner.model()
        mine = {name: array for name, array in model.weights.items() if is_statistic(name)}
        everyone = self._devices.team.allgather(mine)
        means = {name: np.mean([one[name] for one in everyone], axis=0) for name in mine}
        return replace(model, weights=model.weights | means, flip=bool(self.config.flip))

    def finish(self, output: Path, scores: Scores, best_step: int | None) -> dict[str, Any]:
        of_sets = {step: _accuracies(named) for step, named in scores.items()}
        accuracies: dict[int | None, float] = {s: first_score(x) for s, x in of_sets.items()}
        damaged = self._devices.team.allgather(list(self._feed.loader.damaged))
        return {
            "accuracy_before": accuracies.get(0),
            "accuracy": accuracies.get(self.plan.steps),
            "accuracy_best": accuracies.get(best_step),
            "accuracies": of_sets.get(self.plan.steps, {}),
            "scores_best": {} if best_step is None else scores[best_step],
            "images": len(self._dataset),
            "classes": self._dataset.num_classes,
            "damaged_images": len(set().union(*damaged)),
        }


def _write_list(dataset: Dataset, file: Path) -> None:
    write_list(file, dataset.images, dataset.labels, people_of(dataset))


def _accuracies(scores: dict[str, float]) -> dict[str, float]:
    """By validation set."""
    start = f"{_SCORE}/"
    return {name.removeprefix(start): x for name, x in scores.items() if name.startswith(start)}
