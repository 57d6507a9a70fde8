"""What an image file holds beside its pixels. Cameras and editors write it carelessly, so no fault in it is fatal."""

import contextlib
import struct
from typing import Iterator, Optional

from PIL import Image

_ORIENTATION = 0x0112
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
_PNG_CHUNKS_KEPT = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf")
_EXIF_SEGMENT, _ADOBE_SEGMENT, _START_OF_SCAN = 0xE1, 0xEE, 0xDA
_ADOBE_SIZE = 16  # A whole one says which colour space the pixels have.


def orientation(stored: Image.Image) -> Optional[int]:
    """The EXIF orientation that a loaded image still needs, from 1 to 8, if it has one that can be read."""
    if stored.format == "TIFF":  # Pillow turns these as it loads them.
        return None
    # The EXIF block is first read alone, because getexif() fails on a fault in the XMP beside it.
    with contextlib.suppress(Exception):
        exif = Image.Exif()
        exif.load(stored.info.get("exif", b""))
        return int(exif.get(_ORIENTATION) or stored.getexif().get(_ORIENTATION))  # type: ignore[arg-type]
    return None


def without_metadata(content: bytes) -> Optional[bytes]:
    """A JPEG or PNG file with only its pixels and their orientation. None for other formats."""
    if content.startswith(_JPEG):
        return _JPEG + b"".join(_jpeg_segments(content))
    return _PNG + b"".join(_png_chunks(content)) if content.startswith(_PNG) else None


def _jpeg_segments(content: bytes) -> Iterator[bytes]:
    start = len(_JPEG)
    while start + 4 <= len(content):
        prefix, marker, length = struct.unpack_from(">BBH", content, start)
        if prefix != 0xFF or marker in (0xFF, _START_OF_SCAN):
            break
        segment = content[start : start + 2 + length]
        if marker < 0xE0 or marker == _EXIF_SEGMENT or (marker == _ADOBE_SEGMENT and len(segment) >= _ADOBE_SIZE):
            yield segment
        start += len(segment)
    yield content[start:]


def _png_chunks(content: bytes) -> Iterator[bytes]:
    start = len(_PNG)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        if kind in _PNG_CHUNKS_KEPT:
            yield content[start : start + 12 + length]
        start += 12 + length
