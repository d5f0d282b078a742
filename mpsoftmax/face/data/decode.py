"""Turn an image, however it was saved, into RGB bytes."""

import io
import os
from contextlib import suppress

import numpy as np
from PIL import Image, ImageOps

Size = int | tuple[int, int]
ImageSource = bytes | str | os.PathLike | np.ndarray

# Pillow knows other formats, some of which start helper programs; faces come in these.
FORMATS = ("JPEG", "PNG", "BMP", "PPM", "WEBP", "TIFF", "GIF")
SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".bmp",
    ".pgm",
    ".ppm",
    ".webp",
    ".tif",
    ".tiff",
    ".gif",
)


class DamagedImage(ValueError):
    """An image that cannot be read or decoded."""


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    if height < 1 or width < 1:
        raise ValueError(f"the image size must be positive, got {size}")
    return height, width


def decode_image(source: ImageSource, size: Size | None = None) -> np.ndarray:
    """Return `source` upright as read-only (height, width, 3) uint8 RGB, stretched to `size`.

    `source` is an encoded image (bytes or a path) or an array of pixels, grey or channels last.
    `size` is one side or (height, width); `None` keeps the image's own.
    """
    image = load_image(source)
    if size is not None:
        height, width = height_and_width(size)
        if image.size != (width, height):
            image = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(image.height, image.width, 3)


def load_image(source: ImageSource) -> Image.Image:
    if isinstance(source, np.ndarray):
        return _to_rgb(Image.fromarray(source))
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        with Image.open(file, formats=FORMATS) as image:
            image.load()
            with suppress(SyntaxError):  # Broken EXIF leaves the pixels sound.
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Image.UnidentifiedImageError:
        raise DamagedImage("not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise many types on corrupt input.
        raise DamagedImage(str(error)) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Going straight to RGB warns about transparency.
    return image if image.mode == "RGB" else image.convert("RGB")
