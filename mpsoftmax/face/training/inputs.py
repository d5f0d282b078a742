"""What a run trains on and what it is scored on."""

import os
import zlib
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mpsoftmax.face import orl
from mpsoftmax.face.data import Batch, Dataset, Loader, decode_image, from_arrays, open_dataset
from mpsoftmax.face.data.recordio import RecordImages
from mpsoftmax.face.training.augment import AUGMENTS
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.read_ahead import read_ahead
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification.metrics import is_unbalanced
from mpsoftmax.face.verification.pairs import Pairs, read_pairs
from mpsoftmax.face.verification.protocol import all_pairs_accuracy, verify
from mpsoftmax.run.class_names import ClassNames
from mpsoftmax.run.devices import Devices
from mpsoftmax.run.folder import LABEL_MAP

Scorer = Callable[[Embed], float]

MAX_DEFAULT_WORKERS = 8


def open_training_set(config: FaceConfig) -> Dataset:
    if config.data is not None:
        return open_dataset(
            config.data,
            config.images,
            path_column=config.path_column,
            label_column=config.label_column,
        )
    images, labels = orl.load(orl.TRAIN_PEOPLE)
    size = config.trunk_spec().image_size
    return from_arrays([decode_image(image, size) for image in images], labels)


def class_names(dataset: Dataset) -> ClassNames:
    """Every packed set has people 0, 1, 2 and so on, so only `pack`'s map tells two sets apart."""
    classes = dataset.classes.tolist()
    if isinstance(dataset.images, RecordImages) and classes[-1] == len(classes) - 1:
        with suppress(OSError, ValueError):  # Another program packed it.
            file = Path(dataset.images.path).with_name(LABEL_MAP)
            return ClassNames(classes, ClassNames.read(file, len(classes)).classes)
    return ClassNames(classes)


def open_scorers(config: FaceConfig) -> dict[str, Scorer]:
    """A function for each verification set, by name. The first one picks the best model."""
    size = config.trunk_spec().image_size
    scorers: dict[str, Scorer] = {}
    if config.data is None and not config.pairs:
        images, labels = orl.load(orl.TEST_PEOPLE)
        scorers["orl"] = partial(
            all_pairs_accuracy, images=list(images), labels=labels, image_size=size
        )
    for name in config.pairs:
        file = _find_pairs(name, config.data)
        folder = config.pair_images and Path(config.pair_images).expanduser()
        pairs = read_pairs(file, folder, "--pair-images")
        scorers[name if file.stem in scorers else file.stem] = _PairScorer(pairs, size)
    return scorers


def pairs_checksum(config: FaceConfig, scorers: dict[str, Scorer]) -> int:
    """Of the pairs that pick the best model, of where their images are, and of how they count."""
    content = _find_pairs(config.pairs[0], config.data).read_bytes() if config.pairs else b""
    first = next(iter(scorers.values()), None)
    if isinstance(first, _PairScorer) and is_unbalanced(first.pairs.same):
        content += b"both kinds of pair weigh the same"
    return zlib.crc32(content + os.fsencode(config.pair_images or ""))


def notes_on(scorers: dict[str, Scorer]) -> list[str]:
    """What the user should know about how the verification sets are scored."""
    of_pairs = [scorer.pairs for scorer in scorers.values() if isinstance(scorer, _PairScorer)]
    return [note for pairs in of_pairs for note in pairs.notes]


@dataclass(frozen=True)
class _PairScorer:
    pairs: Pairs
    image_size: tuple[int, int]

    def __call__(self, embed: Embed) -> float:
        return verify(embed, self.pairs, self.image_size).accuracy


def _find_pairs(name: str, data: str | None) -> Path:
    """InsightFace's data sets keep their verification files beside train.rec."""
    file = Path(name).expanduser()
    if file.exists() or file.is_absolute() or data is None:
        return file
    source = Path(data).expanduser()
    folder = source if source.is_dir() else source.parent
    if not (folder / file).exists():
        raise ValueError(
            f"the pairs file {name} is neither here nor in {folder}; "
            "name others with --pairs, or pass --pairs alone to train without verifying"
        )
    return folder / file


class Feed:
    """This process's batches, which all have the same number of rows.

    One shape spares the devices new tuning and compiling, and gives BatchNorm rows on each of
    them. So an epoch's odd images wait for the next shuffle, and a batch that is still short
    (damaged images, a tiny data set) is filled with repeats.
    """

    def __init__(self, dataset: Dataset, config: FaceConfig, devices: Devices) -> None:
        if config.batch_size < 2 * devices.total:
            raise ValueError(
                f"batch_size is {config.batch_size}, but BatchNorm needs 2 images on each of the "
                f"{devices.total} devices"
            )
        rows = devices.process_rows(config.batch_size)
        self._rows = rows[devices.rank]
        self._accumulate = config.accumulate
        spare_cores = min(devices.cores - 1, MAX_DEFAULT_WORKERS) if devices.on_gpu else 0
        self._workers = spare_cores if config.workers is None else config.workers
        self.loader = Loader(
            dataset,
            rows,
            config.trunk_spec().image_size,
            seed=config.seed,
            rank=devices.rank,
            world_size=devices.world_size,
            drop_last=len(dataset) >= config.batch_size,
            augment=AUGMENTS[config.augment],
            workers=self._workers,
            max_damaged=config.max_damaged,
        )

    def steps(self, start: int, stop: int) -> Generator[list[Batch], None, None]:
        """The batches of each step from `start` to `stop - 1`."""
        steps = self._steps(start, stop)
        # Copying a batch out of the workers' memory takes milliseconds that a fast GPU lacks.
        return read_ahead(steps) if self._workers else steps

    def _steps(self, start: int, stop: int) -> Generator[list[Batch], None, None]:
        step: list[Batch] = []
        sound = None
        first = start * self._accumulate
        batches = self.loader.batches(first, stop * self._accumulate)
        with closing(batches):
            for batch in batches:
                sound = batch if len(batch.labels) else sound or self._sound_before(first)
                step.append(self._filled(sound))
                if len(step) == self._accumulate:
                    yield step
                    step = []

    def _sound_before(self, first: int) -> Batch:
        """What a run that had not been interrupted would repeat for a wholly damaged batch."""
        for number in reversed(range(first)):
            (batch,) = self.loader.batches(number, number + 1)
            if len(batch.labels):
                return batch
        raise ValueError("every image of the first batch is damaged")

    def _filled(self, batch: Batch) -> Batch:
        if len(batch.labels) == self._rows:
            return batch
        rows = np.arange(self._rows) % len(batch.labels)
        return Batch(batch.images[rows], batch.labels[rows])
