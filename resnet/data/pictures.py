"""Decoding image files, with Pillow."""

from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pipestages.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_BILINEAR = getattr(Image, "Resampling", Image).BILINEAR  # The last Pillow for Python 3.6 has no Resampling.


def decode(file: Any, origin: object) -> Image.Image:
    """The image in a file, or at a path, as a viewer shows it: upright, 8-bit, and on white where it is transparent.

    Pillow refuses an image of more than about 179 million pixels.
    """
    try:
        with Image.open(file, formats=_FORMATS) as stored:
            picture = ImageOps.exif_transpose(stored)
            picture.load()
    except Image.UnidentifiedImageError:
        raise UserError(f"{origin} is not an image in one of the formats {', '.join(_FORMATS)}.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UserError(f"Cannot read {origin}: {getattr(error, 'strerror', None) or error}") from None
    if picture.mode == "F":
        raise UserError(f"{origin} has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 8 instead of scaling them.
        return Image.fromarray((np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8))
    if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        return Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture


def as_picture(image: Any, channels: int) -> Image.Image:
    """A Pillow image or a uint8 array [height, width, channels], as a grey or RGB Pillow image."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def resized(picture: Image.Image, size: int, box: Any = None) -> np.ndarray:
    """The part `box` (left, top, right, bottom) of a picture, as uint8 [size, size, channels]."""
    return np.asarray(picture.resize((size, size), _BILINEAR, box)).reshape(size, size, -1)
