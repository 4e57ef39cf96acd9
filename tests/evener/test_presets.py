import dataclasses
import math
import tomllib
from importlib import resources

import pytest

from evener.checkpoint.hf import Published
from evener.errors import InputError
from evener.models.roles import is_host_table
from evener.planning.memory import GIB, stage_memory
from evener.presets import (
    download_bytes,
    matching_preset,
    preset_models,
    preset_settings,
    preset_shape,
    require_preset,
    usual_quantisation,
)
from testbed.machines import GRANITE, best, rig

# The tensors' GiB as llama-bench and llama.cpp's loader print them, in users' published logs.
PUBLISHED_GIB = {
    "gpt-oss-120b:MXFP4": 59.02,
    "gpt-oss-120b:F16": 60.87,
    "deepseek-v3:Q4_K_M": 376.65,
    "gemma-4-26b-a4b:Q4_K_M": 15.63,
    "gemma-4-31b:Q8_0": 30.38,
    "flint:Q4_K_M": 22.51,  # from the file's size, 24.17 GB
    "mistral-small-3.2:Q4_K_M": 13.34,
    "qwen2.5-32b:Q4_K_M": 18.48,
    "qwen3-30b-a3b:Q2_K": 10.48,
    "qwen3-30b-a3b:Q4_K_M": 17.28,
    "qwen3-30b-a3b:BF16": 56.89,
    "qwen3-235b-a22b:Q4_K_M": 132.39,
    "qwen3-coder-480b-a35b:Q4_K_M": 270.13,
    "qwen3-next-80b-a3b:Q4_K_M": 45.17,
    "qwen3.6-35b-a3b:UD-Q4_K_XL": 20.81,
    "qwen3.6-35b-a3b:UD-Q5_K_XL": 24.76,
}


def whole(shape, **sizes):
    return stage_memory(shape, range(len(shape.layers)), slots=1, chunk=1, **sizes)


@pytest.mark.parametrize("name", PUBLISHED_GIB)
def test_a_preset_has_the_size_of_the_published_file(name):
    tolerance = 0.02 if ":UD-" in name else 0.001
    shape = preset_shape(name)
    memory = whole(shape, context=1, kv="f16")
    size = memory.dense_bytes + memory.expert_bytes + shape.embedding_bytes * (not shape.tied_head)
    assert download_bytes(shape) == size
    assert size / GIB == pytest.approx(PUBLISHED_GIB[name], rel=tolerance)


def test_flash_next_adds_up_to_its_published_sizes():
    shape = preset_shape("qwen3.8-flash-next:IQ3_S")
    memory = stage_memory(shape, range(48), slots=1, context=1000, chunk=1, kv="int8")
    assert memory.expert_bytes == 50_292_326_400
    assert memory.dense_bytes + shape.embedding_bytes == pytest.approx(4_514_173_440, abs=48)
    assert memory.kv_bytes == 1024 * 12 * (1088 + 128) + 36 * 3_268_608
    with pytest.raises(InputError, match="one of Q2_0, IQ2_XS"):
        preset_shape("qwen3.8-flash-next:Q9")


@pytest.mark.parametrize(
    ("name", "billions"),
    [("glm-5.3-flash", 320.76), ("deepseek-v4-flash", 284.33), ("deepseek-v4.1-flash", 551.88)],
)
def test_a_preset_has_as_many_parameters_as_llama_bench_prints(name, billions):
    """GLM's file had its draft layer, and V4.1's lacked its Engram table."""
    model = Published(preset_settings(name), name)
    specs = [spec for spec in model.specs if not is_host_table(spec.name)]
    if model.family.draft:
        specs += model.family.draft(model.config).tensors(model.config.layers)
    assert round(sum(math.prod(spec.shape) for spec in specs) / 1e9, 2) == billions


def test_a_hybrids_draft_layer_attends_though_its_last_layer_does_not():
    shape = preset_shape("glm-5.3-flash", with_draft=True)
    assert (shape.layers[-1].kv_width, shape.draft_layer.kv_width) == (0, 512)


def test_every_model_can_be_planned_for_under_each_of_its_names():
    for model, others in preset_models().items():
        quant = usual_quantisation(model).lower()
        for name in model, *others:
            shape = preset_shape(f"{name.upper()}:{quant}")
            assert shape.name == f"{name}:{quant.upper()}"
        assert best(rig({"free_gib": 24}), shape, slots=1, chunk=512).decode_tps > 1


def test_windows_and_latents_keep_their_small_caches():
    windowed, latent = map(preset_shape, ("gpt-oss-120b:MXFP4", "deepseek-v3:Q4_K_M"))
    assert whole(windowed, context=131_072, kv="f16").kv_bytes / GIB == pytest.approx(4.5, abs=0.02)
    assert whole(latent, context=1024, kv="f16").kv_bytes == 61 * 1024 * (512 + 64) * 2


def test_a_near_miss_gets_the_name_that_was_meant():
    assert preset_shape("some/file.gguf") is None
    with pytest.raises(InputError, match="Did you mean 'gpt-oss-120b'"):
        require_preset("gpt-oss-120:MXFP4")
    with pytest.raises(InputError, match="Write gpt-oss-20b: and one of MXFP4, F16"):
        preset_shape("gpt-oss-20b:Q4_K_M")


def test_a_bare_name_takes_the_usual_quantisation():
    assert preset_shape("GPT-OSS-120B").name == "gpt-oss-120b:MXFP4"
    assert preset_shape("qwen3-coder-next").name == "qwen3-coder-next:Q4_K_M"


def test_a_download_includes_the_lookup_table():
    shape = preset_shape("qwen3.8-flash-next:IQ3_S")
    assert download_bytes(shape) / GIB == pytest.approx(77.9, abs=0.05)  # as its users report


def test_each_published_repo_belongs_to_a_preset():
    repos = tomllib.loads((resources.files("evener.presets") / "repos.toml").read_text())
    assert [preset_shape(name).name for name in repos] == list(repos)


def test_a_file_is_known_for_a_preset_by_its_sizes():
    renamed = dataclasses.replace(preset_shape("qwen3.8-flash-next:IQ3_S"), name="mine")
    assert matching_preset(renamed) == "qwen3.8-flash-next:IQ3_S"
    assert matching_preset(GRANITE) is None
