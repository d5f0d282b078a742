"""What a run is scored on: held-out people, labelled images and pairs, in that order."""

import os
import zlib
from pathlib import Path

import numpy as np

from mpsoftmax.face import orl
from mpsoftmax.face.data import Dataset, from_arrays, open_dataset
from mpsoftmax.face.data.fingerprint import contents_checksum
from mpsoftmax.face.data.formats import people_of
from mpsoftmax.face.data.listed_records import listed_names
from mpsoftmax.face.training.config import FaceConfig
from mpsoftmax.face.trunks.model import Embed
from mpsoftmax.face.verification.all_pairs import check_scorable, embed_labelled, score_all_pairs
from mpsoftmax.face.verification.batches import skip_damaged
from mpsoftmax.face.verification.cfp import split_files
from mpsoftmax.face.verification.metrics import is_unbalanced
from mpsoftmax.face.verification.overlap import shared_files, shared_people
from mpsoftmax.face.verification.pairs import Pairs, read_pairs
from mpsoftmax.face.verification.protocol import FARS, verify

_BATCH = 64


class Validation:
    def __init__(self, config: FaceConfig, held_out: Dataset | None) -> None:
        self._config, self._size = config, config.trunk_spec().image_size
        self._labelled: dict[str, Dataset] = {} if held_out is None else {"holdout": held_out}
        self._pairs: dict[str, Pairs] = {}
        self._damaged: set[str] = set()
        if config.validation is not None:
            dataset = open_dataset(config.validation, config.validation_images)
            check_scorable(dataset.labels, config.validation)
            self._labelled["validation"] = dataset
        for name in config.pairs:
            file = _find_pairs(name, config.data)
            folder = config.pair_images and Path(config.pair_images).expanduser()
            key = name if file.stem in (*self._labelled, *self._pairs) else file.stem
            self._pairs[key] = read_pairs(file, folder, "--pair-images")
        if config.data is None and not self:
            self._labelled["orl"] = from_arrays(*orl.load(orl.TEST_PEOPLE))

    def __bool__(self) -> bool:
        return bool(self._labelled or self._pairs)

    def scores(self, embed: Embed) -> dict[str, float]:
        """By `score/set`. The first picks the best model."""
        scores: dict[str, float] = {}
        config, flip = self._config, bool(self._config.flip)
        for name, dataset in self._labelled.items():
            units, labels = embed_labelled(
                embed, dataset, self._size, flip, _BATCH, config.workers, self._skip
            )
            summary = score_all_pairs(units[:1], labels).summary(FARS)
            found = {key: summary[key] for key in ("accuracy", "rank1", "map")}
            found |= {f"tar_at_{far}": tar for far, tar in summary["tar_at_far"].items()}
            scores |= {f"{key}/{name}": found[key] for key in (config.best_by, *found)}
        for name, pairs in self._pairs.items():
            scores[f"accuracy/{name}"] = verify(embed, pairs, self._size, flip=flip).accuracy
        return scores

    def checksum(self) -> int:
        """Of the set that picks the best model, of where its images are, and of how it counts."""
        config, content = self._config, b""
        if config.holdout or config.validation:
            first = next(iter(self._labelled.values()))
            content = first.labels.astype("<i4").tobytes() + ascii(people_of(first)).encode()
            content += b"%d" % contents_checksum(first)
        elif config.pairs:
            file = _find_pairs(config.pairs[0], config.data)
            content = b"".join(map(Path.read_bytes, split_files(file) if file.is_dir() else [file]))
            if is_unbalanced(next(iter(self._pairs.values())).same):
                content += b"both kinds of pair weigh the same"
        content += os.fsencode(config.pair_images or "")
        content += b"" if config.flip else b"no flip"
        content += b"" if config.best_by == "accuracy" else config.best_by.encode()
        return zlib.crc32(content)

    def notes(self, training: Dataset, people: list[str]) -> list[str]:
        """What the user should know about how the run is scored. `people` are `training`'s."""
        if not self:
            return [
                "Nothing to validate on, so the run gets no score and no best model: pass "
                "--holdout 0.1 to keep a tenth of the people for that, or --validation or --pairs."
            ]
        notes = []
        if held := self._labelled.get("holdout"):
            notes.append(f"Validating on {len(held):,} images of {held.num_classes:,} people.")
        if given := self._labelled.get("validation"):
            files = list(listed_names(given.images, np.arange(len(given))))
            notes += (f"{self._config.validation}: {note}" for note in given.notes)
            notes += shared_people(people, people_of(given), self._config.validation)
            notes += shared_files(training, files, self._config.validation)
        for name, pairs in self._pairs.items():
            notes += pairs.notes
            if isinstance(pairs.images[0], str):
                notes += shared_people(people, (Path(x).parent.name for x in pairs.names), name)
                notes += shared_files(training, pairs.names, name)
        return notes

    def _skip(self, damage: str) -> None:
        if damage not in self._damaged:
            self._damaged.add(damage)
            skip_damaged(damage)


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
