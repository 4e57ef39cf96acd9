"""Decode an image file into the pixels that a person would see."""

import io
import warnings

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from evener.errors import InputError
from evener.pipeline.images import IMAGE_FORMATS, MAX_IMAGE_PIXELS

Pixels = NDArray[np.uint8]  # [height, width, RGB]

MAX_ASPECT_RATIO = 200  # encoders stretch the shorter side to a whole patch


def decode(data: bytes) -> Pixels:
    """Return the file's first frame, upright, and over white where it is transparent."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
            _check_size(*image.size)
            return _as_rgb(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError("An image is not a PNG, JPEG, WebP or GIF file.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"An image is damaged, and cannot be decoded: {error}.") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise InputError(f"An image has {width} x {height} pixels, over {MAX_IMAGE_PIXELS:,}.")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(
            f"An image has {width} x {height} pixels, and one side may be at most "
            f"{MAX_ASPECT_RATIO} times the other. Crop it."
        )


def _as_rgb(image: Image.Image) -> Pixels:
    if image.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))
