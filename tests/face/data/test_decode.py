import io
import struct
import zlib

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


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (GREY.astype(np.uint16), "PNG"),
        (GREY.astype(np.uint16) * 4, "PNG"),
        (GREY.astype(np.uint16) * 16, "TIFF"),
        (GREY.astype(np.int32), "TIFF"),
        (GREY.astype(np.float32), "TIFF"),
        (GREY.astype(np.float32) / 255, "TIFF"),
        (GREY.astype(np.float32) * 257, "TIFF"),
    ],
    ids=lambda value: "",
)
def test_a_wide_type_with_a_small_range_is_not_black(values, kind):
    np.testing.assert_array_equal(decode_image(encode(values, kind)), GREY_AS_RGB)


def deep_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = b"IHDR" + struct.pack(">IIBBBBB", 4, 6, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (encode(GREY.astype(np.float32) / 128 - 1, "TIFF"), "run from -0"),
        (encode(GREY.astype(np.float32) * np.nan, "TIFF"), "run from nan"),
        (encode(GREY.astype(np.int32) << 16, "TIFF"), "outside 0 to 65535"),
        (encode(GREY.astype(np.uint16) % 4), "only from 0 to 3"),
        (deep_png(RGB), "16-bit colour"),
        (b"P6 4 6 65535\n" + RGB.astype(">u2").tobytes(), "16-bit colour"),
    ],
    ids=lambda value: "",
)
def test_a_range_with_no_clear_scale_is_damage(source, reason):
    with pytest.raises(DamagedImage, match=reason):
        decode_image(source)


def test_deep_colour_that_uses_its_range_decodes():
    np.testing.assert_array_equal(decode_image(deep_png(RGB.astype(np.uint16) * 257)), RGB)


@pytest.mark.filterwarnings("ignore:Metadata Warning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "tag",
    [
        (282, 2, 3, b"72"),
        (282, 2, 2, b"7"),
        (296, 2, 2, b"2"),
        (256, 9, 1, struct.pack("<i", -1)),
        (305, 3, 1, b"\1"),
        (531, 4, 1, struct.pack("<I", 65537)),
        (34665, 2, 2, b"x"),
    ],
    ids=lambda tag: str(tag[0]),
)
def test_a_tag_of_an_odd_type_leaves_the_image_upright(kind, tag):
    tags = sorted([(274, 3, 1, b"\6"), tag])
    table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + table + bytes(4)
    upright = np.rot90(decode_image(encode(RGB, kind)), 3)
    np.testing.assert_array_equal(decode_image(encode(RGB, kind, exif=exif)), upright)


@pytest.mark.parametrize(
    ("size", "limit"), [("20000 20000", "178,956,970 pixels"), ("1 70000", "65,535 pixels a side")]
)
def test_an_image_past_the_limits_is_refused_by_its_header(size, limit):
    with pytest.raises(DamagedImage, match=f"over the limit of {limit}"):
        decode_image(f"P5 {size} 255 ".encode())
