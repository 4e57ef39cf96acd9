"""Finding a model's mmproj, and sizing it from its header."""

import gguf
import numpy as np
import pytest

from evener.errors import InputError
from evener.pipeline.mmproj import AUTO, NONE, VisionOptions, encoder_shape, find_mmproj


def write(path, architecture, metadata):
    path.parent.mkdir(exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.add_tensor("weight", np.zeros((8, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def model(path, architecture="qwen35moe", tokens=("<|vision_start|>", "<|image>")):
    metadata = {f"{architecture}.embedding_length": 64, "tokenizer.ggml.tokens": list(tokens)}
    return str(write(path, architecture, metadata))


def mmproj(path, kind="qwen3vl_merger", width=64):
    sizes = {"projection_dim": width, "embedding_length": 32}
    metadata = {f"clip.vision.{key}": value for key, value in sizes.items()}
    metadata |= {"clip.has_vision_encoder": True, "clip.projector_type": kind}
    return write(path, "clip", metadata)


def found(path, choice=AUTO):
    return find_mmproj(path, choice, weights=False)


def test_the_one_in_f16_is_found_above_a_folder_of_shards(tmp_path):
    for name in "BF16", "F16", "F32":
        mmproj(tmp_path / f"mmproj-{name}.gguf")
    path = model(tmp_path / "Q4_K_M" / "Model-Q4_K_M.gguf")
    assert found(path) == tmp_path / "mmproj-F16.gguf"
    assert found(path, NONE) is None


def test_among_several_models_encoders_each_gets_its_own(tmp_path):
    names = "Qwen3.5-35B-A3B", "Qwen3.6-35B-A3B"
    encoders = [mmproj(tmp_path / f"mmproj-{name}-f16.gguf") for name in names]
    mmproj(tmp_path / "mmproj-Qwen3.6-35B-A3B-UD-Q4_K_XL.gguf", width=128)
    assert [found(model(tmp_path / f"{name}-UD-Q4_K_XL.gguf")) for name in names] == encoders


def test_a_text_model_of_the_same_width_takes_no_neighbours_encoder(tmp_path):
    mmproj(tmp_path / "mmproj-qwen.gguf")
    mmproj(tmp_path / "mmproj-smol.gguf", "idefics3")
    assert found(model(tmp_path / "qwen3.gguf", "qwen3moe")) is None
    assert found(model(tmp_path / "smol.gguf", "llama")) is None


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: path, "not a file"),
        (lambda path: path.write_text("<html>"), "not a GGUF"),
        (model, "not an mmproj"),
        (lambda path: mmproj(path, "pixtral"), "holds a pixtral encoder"),
        (lambda path: mmproj(path, "gemma4v"), "another family"),
        (lambda path: mmproj(path, width=96), "have 96 values, and this model's have 64"),
    ],
)
def test_a_named_file_that_is_not_the_models_encoder_is_refused(tmp_path, make, reason):
    make(tmp_path / "named.gguf")
    with pytest.raises(InputError, match=reason):
        found(model(tmp_path / "model.gguf"), str(tmp_path / "named.gguf"))


@pytest.mark.parametrize(
    ("asked", "chunk", "tokens"),
    [(None, None, 1120), (280, None, 280), (None, 512, 512), (4096, 8192, 2048)],
)
def test_an_image_of_gemmas_is_kept_within_one_step(tmp_path, asked, chunk, tokens):
    mmproj(tmp_path / "mmproj.gguf", "gemma4v")
    shape = encoder_shape(model(tmp_path / "g.gguf", "gemma4"), VisionOptions(AUTO, asked), chunk)
    assert shape.max_tokens == shape.min_chunk == tokens
