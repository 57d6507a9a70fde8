import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from pipestages.errors import UserError
from resnet.data.pictures import as_picture, decode, scaled_middle
from tests.resnet.helpers import encoded, noise

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow's, about the metadata
PIXELS = noise(12, 8, 3)
JPEG, PNG = encoded(PIXELS, "JPEG"), encoded(PIXELS)
XMP = b"http://ns.adobe.com/xap/1.0/\0"


def shown(content, channels=3):
    return np.asarray(as_picture(decode(io.BytesIO(content), "it"), channels))


def exif(orientation, *tags):
    entries = [struct.pack("<HHI4s", *tag) for tag in [(0x112, 3, 1, bytes([orientation])), *tags]]
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


def jpeg_with(*segments):
    blocks = [struct.pack(">BBH", 0xFF, marker, len(block) + 2) + block for marker, block in segments]
    return JPEG[:20] + b"".join(blocks) + JPEG[20:]


def chunk(kind, content, damage=0):
    return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content) ^ damage)


@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_pillows(orientation):
    content = jpeg_with((0xE1, exif(orientation)))
    np.testing.assert_array_equal(shown(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def test_a_tiff_is_turned_once():
    np.testing.assert_array_equal(shown(encoded(PIXELS, "TIFF", tiffinfo={0x112: 3})), PIXELS[::-1, ::-1])


@pytest.mark.parametrize(
    "segments",
    [
        [(0xE1, exif(6, (0x11A, 2, 3, b"72")))],
        [(0xE1, XMP + b"<x>caf\xe9 \xa8</x>"), (0xE1, exif(6))],
        [(0xE2, b"ICC_PROFILE\0"), (0xE1, exif(6))],
    ],
    ids=["resolution as text", "Latin-1 in XMP", "an empty colour profile"],
)
def test_odd_metadata_leaves_the_orientation_in_force(segments):
    np.testing.assert_array_equal(shown(jpeg_with(*segments)), np.rot90(shown(JPEG), -1))


HEADS = [(0xE0, b"JFIF"), (0xE1, b"Exif\0\0"), (0xE1, b"Exif\0\0II*\0\x08\0\0\0"), (0xE1, XMP), (0xE2, b"MPF\0")]
HEADS += [(0xE2, b"ICC_PROFILE\0"), (0xED, b"Photoshop 3.0\x008BIM")]


@given(st.sampled_from(HEADS), st.binary(max_size=30))
def test_no_metadata_hides_a_jpegs_pixels(head, rest):
    np.testing.assert_array_equal(shown(jpeg_with((head[0], head[1] + rest))), shown(JPEG))


@pytest.mark.parametrize("place", [33, -12])
@pytest.mark.parametrize(
    "odd",
    [chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2 << 20))), chunk(b"tEXt", b"a\0b", 1), chunk(b"iCCP", b"a\0\1z")],
    ids=["long text", "wrong checksum", "unknown compression"],
)
def test_no_metadata_hides_a_pngs_pixels(odd, place):
    np.testing.assert_array_equal(shown(PNG[:place] + odd + PNG[place:]), PIXELS)


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "it is not an image"),
        (JPEG[:-40], "Cannot read it: .*truncated"),
        (PNG[:-40], "Cannot read it: .*truncated"),
        (encoded(np.zeros((2, 2), np.float32), "TIFF"), "Cannot read it: .*floating-point"),
        (encoded(np.full((2, 2), 1 << 20, np.int32), "TIFF"), "Cannot read it: .*32-bit"),
    ],
    ids=range(5),
)
def test_a_file_without_sound_pixels_is_named(content, message):
    with pytest.raises(UserError, match=message):
        shown(content)


def test_deep_and_transparent_images_look_as_in_a_viewer():
    assert shown(encoded(np.full((2, 2), 0x8000, np.uint16)), 1).max() == 0x80
    assert shown(encoded(np.zeros((2, 2, 4), np.uint8)), 1).min() == 255


def test_further_frames_are_left_out_with_a_notice(caplog):
    pages = encoded(PIXELS, "TIFF", save_all=True, append_images=[Image.fromarray(255 - PIXELS)])
    np.testing.assert_array_equal(shown(pages), PIXELS)
    assert "only the first frame" in caplog.text


def test_a_thin_strip_keeps_its_middle():
    strip = np.zeros((2, 100_000, 3), np.uint8)
    strip[:, 49_990:50_010] = 255
    assert (scaled_middle(Image.fromarray(strip), 256, 224, "bicubic") == np.full((224, 224, 3), 255)).all()
