"""Small images and data sets. RecordIO comes from MXNet's own writer."""

import io

import numpy as np
import pytest
from PIL import Image

from mpsoftmax.face.data import decode_image

PEOPLE = {"Ann": 2, "Bo Li": 1, "José": 3}
LABELS = [0, 0, 1, 2, 2, 2]
PATHS = ["Ann/0.png", "Ann/1.png", "Bo Li/2.png", "José/3.png", "José/4.png", "José/5.png"]


def face(number, height=8, width=8):
    return np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8)


def encode(pixels, kind="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, **options)
    return file.getvalue()


def contents(dataset):
    """(label, pixels) of every image, in a form that compares with ==."""
    return [
        (int(label), decode_image(dataset.images.read(index)).tobytes())
        for index, label in enumerate(dataset.labels)
    ]


def expected(labels=LABELS):
    return [(label, face(number).tobytes()) for number, label in enumerate(labels)]


def mxnet():
    pytest.importorskip("mxnet")
    from mpsoftmax.gluon.compat import mx

    return mx


def write_rec(folder, records, name="train"):
    """Write (key, label, image) records, in the order given, and their index."""
    recordio = mxnet().recordio
    folder.mkdir(exist_ok=True)
    path = folder / f"{name}.rec"
    writer = recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
    for key, label, image in records:
        writer.write_idx(key, recordio.pack(recordio.IRHeader(0, label, key, 0), image))
    writer.close()
    return path


def flat_records(labels=LABELS):
    return [(key, label, encode(face(key))) for key, label in enumerate(labels)]


def insightface_records():
    images = [(key + 1, label, image) for key, label, image in flat_records()]
    return [(0, [7, 10], b""), *images, (7, [1, 3], b""), (8, [3, 4], b""), (9, [4, 7], b"")]


def mirror_or_not(image, generator):
    return image[:, ::-1] if generator.random() < 0.5 else image


def to_float(image, generator):
    return image / 255
