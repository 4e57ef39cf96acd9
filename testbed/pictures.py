"""Draw pictures, and wrap them as each API carries them."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"  # a real model that can name their shapes

Size = tuple[int, int]  # width and height


def picture(colour: str = "red", shape: str = "square", size: Size = (192, 128)) -> Image.Image:
    """Return one coloured shape on white."""
    image = Image.new("RGB", size, "white")
    x, y = size[0] // 2, size[1] // 2
    radius = min(size) * 3 // 8
    draw = ImageDraw.Draw(image)
    box = x - radius, y - radius, x + radius, y + radius
    if shape == "circle":
        draw.ellipse(box, fill=colour)
    else:
        draw.rectangle(box, fill=colour)
    return image


def noise(size: Size, seed: int = 0) -> Image.Image:
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def saved(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    """Return the image as the bytes of a file in this format. `options` go to Pillow's `save`."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def openai_part(data: bytes) -> dict[str, Any]:
    """Return an image file's bytes as a content part of an OpenAI chat message."""
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def anthropic_part(data: bytes) -> dict[str, Any]:
    """Return an image file's bytes as a content block of an Anthropic message."""
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}
