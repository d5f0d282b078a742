"""The face job, as the training loop sees it."""

import zlib
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mpsoftmax.face.data import Batch
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.first_head import load_known_people
from mpsoftmax.face.training.first_trunk import first_model, trunk_origin
from mpsoftmax.face.training.first_weights import files_read
from mpsoftmax.face.training.inputs import (
    Feed,
    class_names,
    notes_on,
    open_scorers,
    open_training_set,
    pairs_checksum,
)
from mpsoftmax.face.training.learner import make_learner
from mpsoftmax.face.trunks.architectures import Kind
from mpsoftmax.face.trunks.model import Model, is_statistic
from mpsoftmax.face.trunks.store import save_model
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.job import Plan, Scores, first_score

_SCORE = "accuracy"


class FaceJob:
    def __init__(self, config: FaceConfig, devices: Devices) -> None:
        model = first_model(config)
        spec = model.spec
        config = replace(
            config, trunk=spec.name, embedding_size=spec.embedding_size, image_size=spec.image_size
        )
        self.config, self._devices, self._leads = config, devices, devices.rank == 0
        self._dataset = dataset = open_training_set(config)
        self._class_names = class_names(dataset)
        self._feed = Feed(dataset, config, devices)
        self._scorers = open_scorers(config) if self._leads else {}
        self.learner = make_learner(model, dataset.num_classes, config, devices)
        origin = (*trunk_origin(config, model), *self._start_head())
        height, width = spec.image_size
        batches = self._feed.loader.steps_per_epoch
        self.plan = Plan(
            description=f"{config.trunk} with {config.loss} on {len(dataset):,} images of "
            f"{dataset.num_classes:,} people, at {height} × {width} pixels",
            steps=config.total_steps(batches),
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
            validation_checksum=devices.on_first(lambda: pairs_checksum(config, self._scorers)),
            notes=(*dataset.notes, *notes_on(self._scorers), *self._notes_on_compiling()),
            origin=origin,
            class_names=self._class_names,
            first_weights=files_read(config),
            starts_trained=config.init is not None,
            head_starts_trained=config.init_head is not None,
        )

    def _notes_on_compiling(self) -> tuple[str, ...]:
        if not self.config.compile:
            return ()
        if self._devices.framework == "gluon":
            return ("compile is for PyTorch, and has no effect here.",)
        if self.config.trunk_spec().kind is Kind.USER_CODE:
            return ("Your trunk is compiled whole, without CUDA graphs, which skip Python code.",)
        return ("The first step compiles the trunk, which can take a minute.",)

    def _start_head(self) -> tuple[str, ...]:
        """Loads `init_head`, and returns what the log should say of the class weights."""
        if self.config.init_head is not None:
            head, people = self.learner.head, self._class_names
            return (load_known_people(head, self.config, people, self._devices.team),)
        if self.config.init is not None:
            return ("The head is new, with random class weights; --init-head keeps trained ones.",)
        return ()

    def batches(self, start: int) -> Generator[list[Batch], None, None]:
        return self._feed.steps(start, self.plan.steps)

    def learning_rate(self, step: int, history: object) -> float:
        return self.config.learning_rate(step, self.plan.steps)

    def evaluate(self) -> dict[str, float]:
        model = self._model()
        if not self._scorers:
            return {}
        embed = self.learner.embedder(model)
        return {f"{_SCORE}/{name}": scorer(embed) for name, scorer in self._scorers.items()}

    def save_trunk(self, directory: Path) -> None:
        model = self._model()
        self._devices.on_first(lambda: save_model(model, directory))

    def _model(self) -> Model:
        """With running statistics averaged over all of the run's devices."""
        model = self.learner.model()
        mine = {name: array for name, array in model.weights.items() if is_statistic(name)}
        everyone = self._devices.team.allgather(mine)
        means = {name: np.mean([one[name] for one in everyone], axis=0) for name in mine}
        return replace(model, weights=model.weights | means)

    def finish(self, output: Path, scores: Scores, best_step: int | None) -> dict[str, Any]:
        accuracies: dict[int | None, float] = {s: first_score(named) for s, named in scores.items()}
        last = scores.get(self.plan.steps, {})
        damaged = self._devices.team.allgather(list(self._feed.loader.damaged))
        return {
            "accuracy_before": accuracies.get(0),
            "accuracy": accuracies.get(self.plan.steps),
            "accuracy_best": accuracies.get(best_step),
            "accuracies": {name.partition("/")[2]: value for name, value in last.items()},
            "images": len(self._dataset),
            "classes": self._dataset.num_classes,
            "damaged_images": len(set().union(*damaged)),
        }
