"""libmtmd in its process, on an mmproj made from safetensors, against transformers' own towers."""

import asyncio
import contextlib
from functools import partial

import psutil
import pytest

from evener.errors import InputError, NoRoomError
from evener.pipeline.mmproj import AUTO
from testbed.pictures import noise, saved
from testbed.stages import relative_error
from testbed.vision import GEMMA_TOKENS
from worker_svc.vision.convert import open_mmproj
from worker_svc.vision.process import EncoderProcess, EncoderSpec

pytestmark = pytest.mark.usefixtures("converter")


def encoder_of(model, max_tokens=GEMMA_TOKENS):
    spec = partial(EncoderSpec, open_mmproj(str(model.path), AUTO), max_tokens, threads=1)
    return contextlib.closing(EncoderProcess(spec))


@pytest.mark.converter
@pytest.mark.parametrize(
    ("family", "size"),  # which neither side resizes
    [("qwen4_exp", (224, 96)), ("qwen3_5", (128, 288)), ("gemma4", (480, 336))],
)
async def test_an_images_layout_and_embeddings_are_those_of_transformers(tiny_vision, family, size):
    model = tiny_vision(family)
    image = noise(size)
    with encoder_of(model) as encoder:
        layout = await encoder.lay_out(saved(image))
        embeddings = await encoder.encode(saved(image))
    assert layout.parts == model.parts(image)
    # The mmproj's matrices, and with them their inputs, are f16, which has 11 bits.
    assert relative_error(embeddings, model.embeddings(image)) < 5e-3


async def test_an_image_is_known_by_its_pixels_and_by_the_limit_on_tokens(tiny_vision):
    model = tiny_vision("qwen3_5_moe")
    image = noise((640, 320))
    other = image.copy()
    other.putpixel((0, 0), (1, 2, 3))
    files = saved(image), saved(image, "WEBP", lossless=True), saved(other)
    with encoder_of(model) as encoder, encoder_of(model, max_tokens=18) as stricter:
        first, resaved, changed = [await encoder.lay_out(data) for data in files]
        smaller = await stricter.lay_out(files[0])
        with pytest.raises(InputError, match="so narrow"):
            await stricter.lay_out(saved(noise((3200, 32))))
    assert first == resaved
    assert len({first.digest, changed.digest, smaller.digest}) == 3
    assert (smaller.parts[0].lines, smaller.parts[0].columns) == (3, 6)


async def test_an_encoder_that_ends_in_a_call_fails_that_call_and_starts_again(tiny_vision):
    data = saved(noise((96, 96)))
    with encoder_of(tiny_vision("qwen3_5_moe")) as encoder:
        before = await encoder.encode(data)
        process = psutil.Process(encoder._process.pid)
        process.suspend()
        call = asyncio.create_task(encoder.encode(data))
        await asyncio.sleep(0.2)
        process.kill()
        with pytest.raises(NoRoomError, match="ended on an image"):
            await call
        assert (await encoder.encode(data) == before).all()
