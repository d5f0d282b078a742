"""Embeds images a batch at a time, alone or together with their mirror images."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from mpsoftmax.face.data.dataset import Dataset
from mpsoftmax.face.data.decode import DamagedImage, decode_image
from mpsoftmax.face.data.sweep import sweep
from mpsoftmax.face.trunks.model import Embed


def embed_views(embed: Embed, images: np.ndarray, flip: bool) -> np.ndarray:
    """Float64 embeddings of (N, height, width, 3) pixels, as (views, N, D).

    The last view is the model's own output. If `flip`, its sum with the mirror image's comes first.
    """
    pixels = images.transpose(0, 3, 1, 2)
    plain = embed(pixels.copy()).astype(np.float64)
    views = np.stack([plain + embed(pixels[..., ::-1].copy()), plain]) if flip else plain[None]
    if not np.isfinite(views).all():
        raise ValueError("the model gives embeddings that are not finite")
    return views


def embed_images(embed: Embed, images: np.ndarray, flip: bool) -> np.ndarray:
    return embed_views(embed, images, flip)[0]


def normalised(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-30)


def skip_damaged(damage: str) -> None:
    print(f"skipping {damage}", file=sys.stderr)


def decoded_batches(
    dataset: Dataset,
    image_size: tuple[int, int],
    batch_size: int,
    workers: int | None,
    on_damage: Callable[[str], None] = skip_damaged,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The indices and pixels of the sound images, in order. `on_damage` hears of each other one."""

    def sound_images() -> Iterator[tuple[int, np.ndarray]]:
        decode = partial(decode_image, size=image_size)
        for index, image in sweep(dataset, np.arange(len(dataset)), decode, workers, "embedding"):
            if isinstance(image, DamagedImage):
                on_damage(f"{dataset.images.name(index)}: {image}")
            else:
                yield index, image

    images = sound_images()
    while batch := list(islice(images, batch_size)):
        yield np.array([index for index, _ in batch]), np.stack([image for _, image in batch])
