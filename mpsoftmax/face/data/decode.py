"""Turn an image, however it was saved, into RGB bytes."""

import io
import os
import re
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

MAX_SIDE = 65_535  # As in JPEG. Pillow itself limits the number of pixels.

_GREY_DEPTHS = (8, 10, 12, 16)
_FAINTEST = 16  # Of 255. Deep images that stay below it have lost their scale.
_has_16_bits = re.compile(r";16[BLN]|', 65535").search


class DamagedImage(ValueError):
    """An image that cannot be read or decoded."""


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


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
            if max(image.size) > MAX_SIDE:
                raise DamagedImage(f"it is over the limit of {MAX_SIDE:,} pixels a side")
            is_deep_colour = image.mode.startswith("RGB") and _has_16_bits(str(image.tile))
            image.load()
            # Odd EXIF leaves the pixels sound. Pillow turns them before it rewrites the tags.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            rgb = _to_rgb(image)
            if (
                is_deep_colour and np.asarray(rgb).max() < _FAINTEST
            ):  # Pillow kept only the high bytes.
                raise DamagedImage("16-bit colour with values below 4096: save it with 8 bits")
            return rgb
    except Image.DecompressionBombError:
        limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise DamagedImage(f"it is over the limit of {limit:,} pixels") from None
    except Image.UnidentifiedImageError:
        raise DamagedImage("not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise many types on corrupt input.
        raise DamagedImage(str(error)) from None


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips instead of scaling.
        image = Image.fromarray(_grey_to_bytes(np.asarray(image)))
    elif image.mode == "P":
        image = image.convert("RGBA")  # Going straight to RGB warns about transparency.
    return image if image.mode == "RGB" else image.convert("RGB")


def _grey_to_bytes(values: np.ndarray) -> np.ndarray:
    """Files seldom say how much of a wide type they use, so the brightest pixel has to."""
    low, high = values.min(), values.max()
    if not 0 <= low <= high < 2 ** _GREY_DEPTHS[-1]:
        raise DamagedImage(f"its values run from {low:g} to {high:g}, outside 0 to 65535")
    if values.dtype.kind == "f" and high < 2:  # From 0 to 1, which resampling may overshoot.
        pixels = np.rint(values.clip(max=1) * 255)
    else:
        depth = next(depth for depth in _GREY_DEPTHS if high < 2**depth)
        pixels = values // 2 ** (depth - 8)
    if high > 0 and pixels.max() < _FAINTEST:
        raise DamagedImage(f"its values run only from {low:g} to {high:g}, so it would be black")
    return pixels.astype(np.uint8)
