import io

import numpy as np
import pytest
from PIL import Image

from mpsoftmax.face.data import DamagedImage, decode_image
from tests.face.data.samples import encode, face

RGB = face(0, 6, 4)
GREY = RGB[..., 0]
GREY_AS_RGB = np.stack([GREY] * 3, axis=-1)


@pytest.mark.parametrize(
    ("source", "pixels"),
    [
        (encode(RGB), RGB),
        (encode(RGB, "BMP"), RGB),
        (encode(RGB, "TIFF"), RGB),
        (encode(RGB, "WEBP", lossless=True), RGB),
        (encode(np.dstack([RGB, GREY])), RGB),
        (encode(GREY), GREY_AS_RGB),
        (encode(GREY, "GIF", transparency=3), GREY_AS_RGB),
        (encode(np.dstack([GREY, RGB[..., 1]])), GREY_AS_RGB),
        (encode(GREY.astype(np.uint16) * 257), GREY_AS_RGB),
        (b"P5 4 6 65535\n" + (GREY.astype(np.uint16) * 257).tobytes(), GREY_AS_RGB),
        (GREY, GREY_AS_RGB),
    ],
    ids=lambda value: "",
)
def test_every_kind_of_image_becomes_rgb(source, pixels):
    image = decode_image(source)
    assert (image.dtype, image.tolist()) == (np.uint8, pixels.tolist())


def test_cmyk_jpeg_keeps_its_colour():
    file = io.BytesIO()
    Image.new("RGB", (8, 8), (200, 100, 20)).convert("CMYK").save(file, "JPEG", quality=100)
    np.testing.assert_allclose(decode_image(file.getvalue())[0, 0], (200, 100, 20), atol=1)


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (8, 1), (3, 2), (6, 3)])
def test_exif_rotation_is_applied(tmp_path, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    (tmp_path / "a.jpg").write_bytes(encode(RGB, "JPEG", exif=exif))
    stored = decode_image(encode(RGB, "JPEG"))
    np.testing.assert_array_equal(decode_image(tmp_path / "a.jpg"), np.rot90(stored, turns))


def test_size_is_height_then_width():
    halves = np.repeat([[0], [200]], 10, axis=0).repeat(30, axis=1).astype(np.uint8)
    image = decode_image(encode(halves), (4, 2))
    assert image.shape == (4, 2, 3)
    assert (image[0] == 0).all() and (image[-1] == 200).all()


@pytest.mark.parametrize(
    "source",
    [
        b"",
        b"<html>",
        encode(face(0, 64, 64), "JPEG")[:-300],
        encode(RGB)[:50],
        b"P5 99999 99999 9 ",
    ],
    ids=["empty", "text", "cut jpeg", "cut png", "huge"],
)
def test_damage_is_one_kind_of_error(source):
    with pytest.raises(DamagedImage):
        decode_image(source, 8)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\xff\xff"])
def test_broken_metadata_does_not_cost_the_image(kind, exif):
    plain = decode_image(encode(RGB, kind))
    np.testing.assert_array_equal(decode_image(encode(RGB, kind, exif=exif)), plain)
