"""A data set's embeddings on disk, which a later run with the same model and images takes again."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.fingerprint import images_checksum
from mpsoftmax.face.embed import write_matrix
from mpsoftmax.face.verification.batches import decoded_batches, embed_images, normalised
from mpsoftmax.face.verification.models import OpenedModel
from mpsoftmax.run.files import replacing, write_text

# A model is known by its embeddings of fixed noise, which another device moves by less than this.
_SAME_MODEL = 1e-3


def kept_embeddings(
    file: Path, dataset: Dataset, model: OpenedModel, batch_size: int, workers: int | None
) -> np.ndarray:
    """A unit row for each image, mapped from `file`. A damaged image's row is zero."""
    noise = np.random.default_rng(0).integers(0, 256, (2, *model.image_size, 3), np.uint8)
    probe = normalised(embed_images(model.embed, noise, model.flip))
    record, images = file.with_suffix(".json"), images_checksum(dataset)
    with suppress(OSError, ValueError, KeyError, EOFError):
        kept = json.loads(record.read_bytes())
        if kept["images"] == images and np.abs(kept["probe"] - probe).max() < _SAME_MODEL:
            matrix = _mapped(file)
            if matrix.shape == (len(dataset), probe.shape[1]):
                print(f"using the embeddings in {file}", file=sys.stderr)
                return matrix

    def rows() -> Iterator[np.ndarray]:
        done = 0
        for indices, pixels in decoded_batches(dataset, model.image_size, batch_size, workers):
            block = np.zeros((indices[-1] + 1 - done, probe.shape[1]))
            block[indices - done] = normalised(embed_images(model.embed, pixels, model.flip))
            done += len(block)
            yield block
        if done == 0:
            raise ValueError(f"all {len(dataset)} images are damaged")
        yield np.zeros((len(dataset) - done, probe.shape[1]))

    with replacing(file) as partial:
        write_matrix(partial, rows())
        # If the run is killed here, the matrix is still ours, but of no known images.
        write_text(record, json.dumps({"images": None, "probe": None}))
    write_text(record, json.dumps({"images": images, "probe": probe.tolist()}))
    return _mapped(file)


def files_in_the_way(file: Path) -> list[Path]:
    """Those that `kept_embeddings` would replace, and has not written."""
    record = file.with_suffix(".json")
    with suppress(OSError, ValueError, TypeError):
        if set(json.loads(record.read_bytes())) == {"images", "probe"}:
            return []
    return [path for path in (file, record) if path.exists()]


def _mapped(file: Path) -> np.ndarray:
    return np.asarray(np.load(file, mmap_mode="r"))  # Indexing a plain array is quicker.
