"""Marks in a message's text keep the places of its images through joins and templates.

An API writes an image as its address between two marks. Once the image is read, a short mark that
names its content takes that place, and the image's tokens replace the mark in the prompt.
"""

import binascii
import hashlib
import itertools
import re
import secrets

from evener.errors import InputError, TooLargeError
from evener.pipeline.images import MAX_IMAGE_BYTES

MAX_IMAGES = 128  # in a request

_SECRET = secrets.token_hex(16)  # so that no client's text holds a mark
_ADDRESS_MARK = f"{_SECRET}@"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

IMAGE_MARK = re.compile(rf"{_SECRET}#[0-9a-f]{{64}}")


def as_text(address: str) -> str:
    """Return what stands for an image in a message, until the image is read."""
    return f"{_ADDRESS_MARK}{address}{_ADDRESS_MARK}"


def data_url(encoded: str) -> str:
    """Return the address of a file in base64. Its format is found from its content."""
    return f"data:;base64,{encoded}"


def join_parts(texts: list[str]) -> str:
    """Join a message's parts with newlines. As in llama-server, none goes beside an image."""
    text = "\n".join(texts)
    if len(texts) < 2 or _ADDRESS_MARK not in text:
        return text
    joined = [texts[0]]
    for before, after in itertools.pairwise(texts):
        is_by_image = before.endswith(_ADDRESS_MARK) or after.startswith(_ADDRESS_MARK)
        joined.append(after if is_by_image else f"\n{after}")
    return "".join(joined)


def count_images(text: str) -> int:
    """Return how many images a message's text holds. Each is a URL between two marks."""
    return text.count(_ADDRESS_MARK) // 2


def split_at_images(text: str) -> list[str]:
    """Split a text so that its images' addresses are at the odd indexes, with the rest between."""
    return text.split(_ADDRESS_MARK)


def mark_of(image_key: bytes) -> str:
    """Return what stands for an image in a message once the image has been read.

    `image_key` identifies the image by its content and its cache salt.
    """
    return f"{_SECRET}#{hashlib.sha256(image_key).hexdigest()}"


def file_at(address: str) -> bytes:
    """Return the file that a `data:` URL holds."""
    header, _, encoded = address.strip().partition(",")
    if not (header[:5].lower() == "data:" and header[-7:].lower() == ";base64"):
        raise InputError(
            "Evener reads only inline images: it fetches no URL, opens no path and stores no "
            "files. Send the image in base64, as in 'data:image/png;base64,...'."
        )
    try:
        data = binascii.a2b_base64(encoded.encode().translate(_URL_SAFE) + b"==")
    except ValueError:
        raise InputError("An image's data is not base64.") from None
    if len(data) > MAX_IMAGE_BYTES:
        raise TooLargeError(
            f"An image's file has {len(data):,} bytes, over the limit of "
            f"{MAX_IMAGE_BYTES // 2**20} MiB. Scale it down."
        )
    return data
