"""What a run trains on."""

from collections.abc import Generator
from contextlib import closing

import numpy as np

from mpsoftmax.face import orl
from mpsoftmax.face.data import Batch, Dataset, Loader, decode_image, from_arrays, open_dataset
from mpsoftmax.face.training.augment import augmenter
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.training.read_ahead import read_ahead
from mpsoftmax.run.devices import Devices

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
            augment=augmenter(config.augment, bool(config.flip)),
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
