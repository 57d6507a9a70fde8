"""Decoding image files, with Pillow."""

import io
from typing import IO, Any

import numpy as np
from PIL import Image

from pipestages.base.notices import report_once
from pipestages.errors import UserError
from resnet.data import metadata

_KNOWN = {
    "JPEG": ".jpg .jpeg .jpe .jfif .mpo",
    "PNG": ".png",
    "BMP": ".bmp",
    "GIF": ".gif",
    "WEBP": ".webp",
    "TIFF": ".tif .tiff",
    "PPM": ".ppm .pgm .pbm .pnm",
    "AVIF": ".avif",
    "JPEG2000": ".jp2",
}
_FORMATS = tuple(name for name in _KNOWN if name in Image.registered_extensions().values())
SUFFIXES = tuple(suffix for name in _FORMATS for suffix in _KNOWN[name].split())
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # In the order of Pillow's numbers.
_MAX_BYTES_TO_MEND = 1 << 28
_MAX_ASPECT = 64
_TURNS = getattr(Image, "Transpose", Image)  # The last Pillow for Python 3.6 has no such enum.
_UPRIGHT = {
    2: _TURNS.FLIP_LEFT_RIGHT,
    3: _TURNS.ROTATE_180,
    4: _TURNS.FLIP_TOP_BOTTOM,
    5: _TURNS.TRANSPOSE,
    6: _TURNS.ROTATE_270,
    7: _TURNS.TRANSVERSE,
    8: _TURNS.ROTATE_90,
}


def decode(file: IO[bytes], origin: object) -> Image.Image:
    """The image in a file as a viewer shows it: upright, 8-bit grey or RGB, and on white where it is transparent.

    Pillow refuses an image of more than about 179 million pixels.
    """
    try:
        return _as_shown(_load_despite_metadata(file))
    except Image.UnidentifiedImageError:
        raise UserError(f"{origin} is not an image in one of the formats {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's parsers raise every kind of error on a damaged file.
        raise UserError(f"Cannot read {origin}: {getattr(error, 'strerror', None) or error}") from None


def _load_despite_metadata(file: IO[bytes]) -> Image.Image:
    try:
        return _load(file)
    except Exception:
        file.seek(0)
        bare = metadata.without_metadata(file.read(_MAX_BYTES_TO_MEND))
        if bare is None:
            raise
        return _load(io.BytesIO(bare))


def _load(file: IO[bytes]) -> Image.Image:
    stored = Image.open(file, formats=_FORMATS)
    if stored.format != "MPO" and getattr(stored, "is_animated", False):  # An MPO's other frames are previews.
        report_once("Of an animation, or an image of several pages, only the first frame is used.")
    stored.load()
    turn = _UPRIGHT.get(metadata.orientation(stored) or 1)
    return stored if turn is None else stored.transpose(turn)


def _as_shown(picture: Image.Image) -> Image.Image:
    if picture.mode == "F":
        raise ValueError("it has floating-point pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 8 instead of scaling them.
        pixels = np.asarray(picture)
        if pixels.min() < 0 or pixels.max() > 0xFFFF:
            raise ValueError("it has signed or 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        return Image.fromarray((pixels >> 8).astype(np.uint8))
    if picture.mode in ("RGBA", "LA", "PA") or "transparency" in picture.info:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")


def as_picture(image: Any, channels: int) -> Image.Image:
    """A Pillow image or a uint8 array [height, width, channels], as a grey or RGB Pillow image."""
    if isinstance(image, np.ndarray):
        image = Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)


def resized(picture: Image.Image, size: int, box: Any = None, resample: str = "bilinear") -> np.ndarray:
    """The part `box` (left, top, right, bottom) of a picture, as uint8 [size, size, channels]."""
    return np.asarray(picture.resize((size, size), FILTERS.index(resample), box)).reshape(size, size, -1)


def scaled_middle(picture: Image.Image, short: int, size: int, resample: str) -> np.ndarray:
    """The middle of a picture whose short side is first scaled to `short`, pixel for pixel as transformers takes it."""
    least = min(picture.size)
    # The ends of a thin strip would take gigabytes when scaled, and are far from its middle.
    left, top = (max(0, side - _MAX_ASPECT * least) // 2 for side in picture.size)
    if left or top:
        picture = picture.crop((left, top, picture.width - left, picture.height - top))
    across, down = (int(short * side / least) for side in picture.size)
    left, top = (across - size) // 2, (down - size) // 2
    return np.asarray(picture.resize((across, down), FILTERS.index(resample)))[top : top + size, left : left + size]
