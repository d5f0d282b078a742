"""Shuffle a data set, share it between ranks and decode it in batches."""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mpsoftmax.face.data.dataset import Dataset, Images
from mpsoftmax.face.data.decode import DamagedImage, Size, decode_image, height_and_width
from mpsoftmax.face.data.workers import run_tasks

Augment = Callable[[np.ndarray, np.random.Generator], np.ndarray]

MAX_DAMAGED = 0.05
# The damaged share is judged over at least this many images, so an unlucky start does not count.
DAMAGE_WINDOW = 10_000

logger = logging.getLogger(__name__)


class Batch(NamedTuple):
    images: np.ndarray  # (rows, height, width, 3) uint8 RGB
    labels: np.ndarray  # (rows,) int64


@dataclass(frozen=True, eq=False)
class DecodeTask:
    images: Images
    indices: np.ndarray  # Their places in the data set.
    augment: Augment | None
    seed: int
    epoch: int

    def fill(self, out: np.ndarray) -> dict[int, str]:
        """Write the sound images to the first rows; return the cause for each damaged one."""
        damage: dict[int, str] = {}
        for row, index in enumerate(self.indices.tolist()):
            try:
                image = decode_image(self.images.read(row), (out.shape[1], out.shape[2]))
            except DamagedImage as error:
                damage[index] = str(error)
                continue
            if self.augment is not None:
                image = self.augment(image, np.random.default_rng((self.seed, self.epoch, index)))
            np.copyto(out[row - len(damage)], image, casting="no")
        return damage


class Loader:
    """Batches of one rank. What a step holds depends on the seed, never on the workers.

    A step takes the next `batch_size * world_size` images of the epoch's order and gives each rank
    a consecutive part; `batch_size` may also list each rank's. A batch is short, or even empty,
    where an epoch ends (unless `drop_last`) and where damaged images were left out.

    `augment(image, generator)` returns a uint8 image of the same shape. Workers import it, so it
    cannot be a lambda or live in the main script.
    """

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int | Sequence[int],
        size: Size,
        *,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        augment: Augment | None = None,
        workers: int = 0,
        prefetch: int = 2,
        max_damaged: float = MAX_DAMAGED,
    ) -> None:
        _require_at_least(1, world_size=world_size, prefetch=prefetch)
        self._sizes = [batch_size] * world_size if isinstance(batch_size, int) else batch_size
        _require_at_least(1, batch_size=min(self._sizes))
        _require_at_least(0, seed=seed, rank=rank, workers=workers)
        if rank >= world_size:
            raise ValueError(f"rank {rank} is not among {world_size} ranks")
        if not 0 <= max_damaged <= 1:
            raise ValueError(f"max_damaged is a share from 0 to 1, got {max_damaged}")
        self._global_batch = sum(self._sizes)
        whole, rest = divmod(len(dataset), self._global_batch)
        self.steps_per_epoch = whole + (rest > 0 and not drop_last)
        if self.steps_per_epoch == 0:
            raise ValueError(f"{len(dataset)} images do not fill a batch of {self._global_batch}")
        self.dataset = dataset
        self.damaged: dict[str, str] = {}  # The name and cause of each image skipped so far.
        self._shape = (self._sizes[rank], *height_and_width(size), 3)
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._augment, self._max_damaged = augment, max_damaged
        self._workers, self._prefetch = workers, prefetch

    def batches(self, start: int, stop: int) -> Generator[Batch, None, None]:
        """Yield steps `start` to `stop - 1`, counted across epochs. Closing it ends the workers."""
        _require_at_least(0, start=start)
        tasks = self._tasks(start, stop)
        results = run_tasks(DecodeTask.fill, tasks, self._workers, self._prefetch, self._shape)
        epoch, read, skipped = -1, 0, 0
        with closing(results):
            for task, buffer, damage in results:
                if task.epoch != epoch:
                    epoch, read, skipped = task.epoch, 0, 0
                indices = task.indices
                read, skipped = read + len(indices), skipped + len(damage)
                if damage:
                    self._report(damage, skipped, read)
                    indices = indices[~np.isin(indices, list(damage))]
                labels = self.dataset.labels[indices].astype(np.int64)
                yield Batch(buffer[: len(indices)].copy(), labels)

    def _tasks(self, start: int, stop: int) -> Iterator[DecodeTask]:
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if step == start or position == 0:
                order = self._order(epoch)
            everyone = order[position * self._global_batch :][: self._global_batch]
            whole = len(everyone) == self._global_batch
            cuts = np.cumsum(self._sizes) if whole else self._world_size
            indices = np.array_split(everyone, cuts)[self._rank].copy()
            images = self.dataset.images.select(indices)
            yield DecodeTask(images, indices, self._augment, self._seed, epoch)

    def _order(self, epoch: int) -> np.ndarray:
        order = np.arange(len(self.dataset), dtype=np.uint32)
        # Only RandomState promises the same shuffle in every NumPy, which resuming relies on.
        seed = np.random.SeedSequence(self._seed, spawn_key=(epoch,))
        np.random.RandomState(np.random.PCG64(seed)).shuffle(order)
        return order

    def _report(self, damage: dict[int, str], skipped: int, read: int) -> None:
        for index, cause in damage.items():
            name = self.dataset.images.name(index)
            if name not in self.damaged:
                self.damaged[name] = cause
                logger.warning("skipping %s: %s", name, cause)
        judged = max(read, min(DAMAGE_WINDOW, len(self.dataset) / self._world_size))
        if too_damaged(skipped, judged, self._max_damaged):
            raise ValueError(
                f"{skipped} of the {read} images read in this epoch are damaged, more than the "
                f"{100 * self._max_damaged:g}% allowed; the last is {name}: {cause}"
            )


def too_damaged(damaged: int, images: float, share: float = MAX_DAMAGED) -> bool:
    return damaged > math.ceil(share * images)  # Rounded up, so one image never stops a small set.


def _require_at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise ValueError(f"{name} must be at least {least}, got {value}")
