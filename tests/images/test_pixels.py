"""Files as people save them give the pixels that they see."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from evener.errors import InputError
from testbed.pictures import noise, picture, saved
from worker_svc.vision.pixels import decode

UPRIGHT = picture("blue", "circle", (48, 32))


def _lying_on_its_side():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(UPRIGHT.rotate(90, expand=True), exif=exif)


def _black_under_transparency():
    pixels = np.array(UPRIGHT.convert("RGBA"))
    pixels[pixels[..., 0] == 255] = 0
    return saved(Image.fromarray(pixels))


@pytest.mark.parametrize(
    "data",
    [
        saved(UPRIGHT, "WEBP", lossless=True),
        saved(UPRIGHT, "GIF", save_all=True, append_images=[picture(size=(48, 32))]),
        saved(UPRIGHT.convert("P")),
        _lying_on_its_side(),
        _black_under_transparency(),
    ],
    ids=["WebP", "animated", "palette", "rotated", "transparent"],
)
def test_each_way_of_saving_gives_the_same_pixels(data):
    assert np.array_equal(decode(data), UPRIGHT)


def test_sixteen_bits_of_grey_are_scaled():
    grey = np.arange(256, dtype=np.uint16).reshape(16, 16)
    assert np.array_equal(decode(saved(Image.fromarray(grey * 257)))[..., 1], grey)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (saved(UPRIGHT)[:-40], "truncated"),
        (saved(UPRIGHT, "BMP"), "not a PNG"),
        (saved(Image.new("1", (8192, 4097))), "over 33,554,432"),
        (saved(Image.new("1", (402, 2))), "Crop it"),
    ],
    ids=["cut short", "BMP", "large", "narrow"],
)
def test_a_file_that_cannot_be_used_is_told_why(data, reason):
    with pytest.raises(InputError, match=reason):
        decode(data)


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 199), st.integers(0, 255))
def test_a_changed_byte_gives_pixels_or_a_refusal(format, index, value):
    data = bytearray(saved(noise((16, 16)), format))
    data[index] = value
    try:
        pixels = decode(bytes(data))
    except InputError:
        return
    assert pixels.dtype == np.uint8
    assert pixels.shape[2:] == (3,)
