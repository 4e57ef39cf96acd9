"""Images on a card: their rows against the torch reference, and the encoder against the CPU's."""

import contextlib
from functools import partial
from itertools import pairwise

import gguf
import numpy as np
import pytest

from evener.pipeline.images import ImagePart, chunk_end, image_tokens, is_image
from evener.pipeline.step import Row
from testbed.pictures import noise, saved
from testbed.stages import prompt, relative_error
from worker_svc.vision.process import EncoderProcess, EncoderSpec


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe", "gemma4"])
def test_two_images_in_chunks_and_the_decode_after_them_match(card, checked, models, family):
    model = models(family)
    is_gemma = family == "gemma4"
    assert is_gemma or model.config.mrope_sections
    parts = [ImagePart("a", 3, 7, is_gemma), ImagePart("b" * 210, 9, 4, is_gemma), ImagePart("c")]
    tokens = [*image_tokens(parts, b"", lambda text: prompt(len(text)))]
    stages = checked(card.gpu, model, (1,), context=512, chunk=512, cached=0.6, pcie_frac=0.5)
    random = np.random.default_rng(0)
    for start, end in pairwise([0, chunk_end(tokens, 0, 10), len(tokens)]):
        shape = is_image(tokens[start:end]).sum(), model.config.hidden
        embeddings = random.standard_normal(shape, np.float32) if shape[0] else None
        stages.logits(Row(0, start, tokens[start:end], embeddings=embeddings))
    for position, token in enumerate(prompt(5), len(tokens)):
        stages.logits((0, position, [token]))
    stages.assert_matches_reference()


def random_mmproj(path, hidden=288, feed_forward=512, heads=4):
    """Write one layer of Qwen3.5's tower, with its heads of 72."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_bool("clip.has_vision_encoder", True)
    writer.add_bool("clip.use_gelu", True)
    writer.add_string("clip.projector_type", "qwen3vl_merger")
    writer.add_float32("clip.vision.attention.layer_norm_epsilon", 1e-6)
    sizes = {"projection_dim": 64, "image_size": 128, "patch_size": 16, "block_count": 1}
    sizes |= {"embedding_length": hidden, "feed_forward_length": feed_forward}
    for name, value in (sizes | {"attention.head_count": heads}).items():
        writer.add_uint32(f"clip.vision.{name}", value)
    for name in "mean", "std":
        writer.add_array(f"clip.vision.image_{name}", [0.5] * 3)

    random = np.random.default_rng(0)

    def add(name, shape):
        values = random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))
        is_matrix = len(shape) > 1 and "position" not in name
        writer.add_tensor(name, values.astype(np.float16 if is_matrix else np.float32))

    patch = hidden, 3, 16, 16
    shapes = dict.fromkeys(["v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"], (hidden,)) | {
        "v.patch_embd": patch,
        "v.blk.0.attn_qkv": (3 * hidden, hidden),
        "v.blk.0.attn_out": (hidden, hidden),
        "v.blk.0.ffn_up": (feed_forward, hidden),
        "v.blk.0.ffn_down": (hidden, feed_forward),
        "mm.0": (4 * hidden, 4 * hidden),
        "mm.2": (64, 4 * hidden),
    }
    for name, shape in shapes.items():
        add(f"{name}.weight", shape)
        add(f"{name}.bias", shape[:1])
    add("v.patch_embd.weight.1", patch)
    add("v.position_embd.weight", (64, hidden))
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return path


@pytest.mark.device
async def test_the_encoder_gives_on_a_card_what_it_gives_on_the_cpu(real_card, tmp_path):
    spec = partial(EncoderSpec, random_mmproj(tmp_path / "mmproj.gguf"), 256, 2)
    results = []
    for name in real_card.name, "":
        with contextlib.closing(EncoderProcess(partial(spec, card=name))) as encoder:
            results.append(await encoder.encode(saved(noise((320, 224)))))
    # Cards sum an F16 matrix's products in f16, and so never give exactly the CPU's values.
    assert 0 < relative_error(*results) < 0.05
