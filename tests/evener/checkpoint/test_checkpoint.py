import contextlib
import copy
import json
import os
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from evener.checkpoint import check_runnable, convert, open_checkpoint, published_shape, read_shape
from evener.checkpoint.gguf_file import read_header
from evener.errors import InputError
from evener.models.config import Config
from evener.models.layers.rope import rope, with_yarn
from evener.pipeline.mmproj import find_mmproj
from testbed.models.random_gguf import FAMILY_CONFIGS
from testbed.models.settings import settings_of
from testbed.models.tiny import write_gguf
from testbed.stages import Stages, family_model, prompt, relative_error, rewritten
from worker_svc.backends.storage import dequantise, read_bytes
from worker_svc.hardware.devices import Cpu


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny().path, tmp_path / "copy")


@pytest.fixture(scope="module")
def file(tiny, tmp_path_factory):
    return write_gguf(tiny(), tmp_path_factory.mktemp("gguf") / "tiny.gguf", "q8_0")[0]


def cached_path(folder):
    return open_checkpoint(str(folder), "q8_0").tensors["token_embd.weight"].path


def test_the_header_agrees_with_the_gguf_package(file):
    ours = read_header(file).tensors
    for theirs in gguf.GGUFReader(file).tensors:
        assert ours[theirs.name].shape == tuple(reversed(theirs.shape))
        assert read_bytes(ours[theirs.name]).tobytes() == theirs.data.tobytes()


@pytest.mark.parametrize("quantize", ["q4_k", "q8_0", "none"])
def test_the_shape_from_the_config_is_that_of_the_converted_file(tiny, quantize):
    path = str(tiny(hidden_size=256, num_hidden_layers=1).path)
    assert read_shape(path, quantize) == open_checkpoint(path, quantize).shape


def test_published_settings_give_the_shape_of_the_file(tiny):
    shape = open_checkpoint(str(tiny("gpt_oss").path), "q8_0").shape
    assert published_shape(shape.name, settings_of("gpt_oss"), lambda x: x.format) == shape
    assert [layer.window for layer in shape.layers] == [13, 0, 13, 0]


def test_any_shard_opens_the_set_and_a_missing_one_is_named(tiny, tmp_path, file):
    shards = write_gguf(tiny(), tmp_path / "tiny.gguf", "q8_0", shards=2)
    assert len(shards) == 3
    for path in [*shards, tmp_path]:
        assert (
            open_checkpoint(str(path), "none").shape.layers == read_shape(str(file), "none").layers
        )
    shards[1].unlink()
    with pytest.raises(InputError, match=shards[1].name):
        read_shape(str(shards[0]), "none")


def test_sharded_16_bit_safetensors_hold_the_same_weights(tiny, tmp_path):
    model = copy.deepcopy(tiny().model).to(torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    stored = open_checkpoint(str(tmp_path), "none").tensors["blk.3.attn_v.weight"]
    expected = model.model.layers[3].self_attn.v_proj.weight.detach().float().numpy()
    assert np.array_equal(read_bytes(stored).view(np.float32), expected.ravel())


def repacked(model, folder, method, pack):
    """A copy whose tensors are those that `pack` gives for each of the model's."""
    weights = load_file(model.path / "model.safetensors")
    packed = {k: v.contiguous() for item in weights.items() for k, v in pack(*item).items()}
    save_file(packed, folder / "model.safetensors")
    config = json.loads((model.path / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": method}))
    return packed


def values_of(tensor):
    return dequantise(read_bytes(tensor), tensor.format).reshape(tensor.shape)


def test_fp8_safetensors_are_read_with_their_blocks_scales(tiny, tmp_path):
    def pack(name, weight):
        if not name.endswith(("w1.weight", "w2.weight")):
            return {name: weight}
        scales = torch.rand([-(-size // 128) for size in weight.shape])
        return {name: (20 * weight).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    model = tiny("minimax_m2", intermediate_size=200, num_hidden_layers=1)
    method = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    packed, tensors = (
        repacked(model, tmp_path, method, pack),
        open_checkpoint(str(tmp_path), "none").tensors,
    )
    for role, matrix in ("gate", "w1"), ("down", "w2"):
        name = f"model.layers.0.block_sparse_moe.experts.5.{matrix}.weight"
        rows, columns = packed[name].shape
        scales = packed[f"{name}_scale_inv"].kron(torch.ones(128, 128))[:rows, :columns]
        got = values_of(tensors[f"blk.0.ffn_{role}_exps.weight"])[5]
        assert np.array_equal(got, packed[name].float() * scales)


def test_mxfp4_safetensors_keep_their_exact_values(tiny, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def pack(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: weight}
        experts, inputs, outputs = weight.shape
        shape, kind = (experts, outputs, inputs // 32), {"dtype": torch.uint8}
        return {
            f"{name}_blocks": torch.randint(256, (*shape, 16), **kind),
            f"{name}_scales": torch.randint(118, 126, shape, **kind),
        }

    packed = repacked(tiny("gpt_oss"), tmp_path, {"quant_method": "mxfp4"}, pack)
    parts = (packed[f"model.layers.1.mlp.experts.gate_up_proj_{x}"] for x in ("blocks", "scales"))
    expected = convert_moe_packed_tensors(*parts, dtype=torch.float32)[..., 1::2].mT
    stored = open_checkpoint(str(tmp_path), "q4_k").tensors["blk.1.ffn_up_exps.weight"]
    assert stored.format.name == "MXFP4" and np.array_equal(values_of(stored), expected)


def test_a_model_is_quantised_once_and_again_if_the_result_is_damaged(folder):
    path = cached_path(folder)
    whole, written = path.read_bytes(), path.stat().st_mtime_ns
    assert cached_path(folder).stat().st_mtime_ns == written
    assert read_header(path).metadata["evener.format_version"] == 1
    middle = len(whole) // 2
    one_bit_off = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for damaged in (whole[:-100], whole[:-1], b"", one_bit_off, b"GGUF" + whole[8:] + bytes(4)):
        path.write_bytes(damaged)
        assert cached_path(folder).read_bytes() == whole


def test_a_newer_eveners_quantised_file_is_left_as_it_is(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(convert, "FORMAT_VERSION", 2)
        newer = cached_path(folder)
    whole = newer.read_bytes()
    assert read_header(cached_path(folder)).metadata["evener.format_version"] == 1
    assert newer.read_bytes() == whole


def test_an_interrupted_quantisation_leaves_nothing_behind(folder, tmp_path, monkeypatch):
    def interrupt(done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))
    with pytest.raises(KeyboardInterrupt):
        open_checkpoint(str(folder), "q8_0", interrupt)
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} <= {".lock"}


@pytest.mark.parametrize("keeps_time", [False, True])
def test_changed_weights_are_not_served_from_the_cache(folder, keeps_time):
    before = cached_path(folder).read_bytes()
    weights = folder / "model.safetensors"
    status = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    if keeps_time:
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert cached_path(folder).read_bytes() != before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "'gpt2'.*granitemoe"),
        ({"hidden_size": -1}, "hidden_size"),
        ({"num_key_value_heads": 3}, "4 heads"),
        ({"num_hidden_layers": 5}, r"lacks the tensor model\.layers\.4"),
        ({"intermediate_size": 64}, "does not fit config.json"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "low_freq_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised by 'awq'"),
        (settings_of("qwen4_exp") | {"ple_layer_ids": [1, 2]}, "names 2 n-gram layers"),
        (settings_of("gemma4") | {"num_kv_shared_layers": 2}, "num_kv_shared_layers"),
        (settings_of("gpt_oss") | {"attention_bias": True, "swiglu_limit": 5.0}, "swiglu_limit"),
    ],
)
def test_a_config_that_cannot_be_run_names_the_cause(folder, change, message):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(folder), "none")


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_truncated_safetensors_are_named(folder, kept):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"model\.safetensors is truncated"):
        open_checkpoint(str(folder), "none")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m, t: m.update({"general.architecture": "mamba"}), "'mamba'"),
        (lambda m, t: m.pop("granitemoe.block_count"), "block_count"),
        (lambda m, t: t.pop("blk.2.attn_k.weight"), r"lacks blk\.2\.attn_k"),
        (lambda m, t: t.update({"blk.0.attn_q.bias": t["output_norm.weight"]}), r"attn_q\.bias"),
        (lambda m, t: t.update({"blk.1.attn_k.weight": t["blk.1.attn_q.weight"]}), r"\[32, 64\]"),
    ],
)
def test_a_gguf_that_is_not_its_family_names_the_cause(tiny, tmp_path, edit, message):
    (path,) = write_gguf(tiny(), tmp_path / "odd.gguf", edit=edit)
    with pytest.raises(InputError, match=message):
        open_checkpoint(str(path), "none")


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("qwen3_moe", "attention.sliding_window", 64),
        ("qwen3_moe", "expert_gating_func", 5),
        ("llama", "attention.max_alibi_bias", 8.0),
        ("llama", "attention.causal", False),
        ("llama", "attention.head_count_kv", [2, 1, 2]),
        ("llama", "rope.scaling.attn_factor", 1.2),
        ("deepseek_v3", "attention.temperature_scale", 0.1),
        ("gemma4", "attention.shared_kv_layers", 2),
        ("gemma4", "embedding_length_per_layer_input", 256),
    ],
)
def test_a_setting_that_would_change_the_mathematics_is_refused_by_name(
    tmp_path, family, key, value
):
    with pytest.raises(InputError, match=key):
        rewritten(family_model(tmp_path, family), {key: value})


def test_a_gating_function_is_honoured_by_a_family_that_has_another(tmp_path):
    model = family_model(tmp_path, "qwen3_moe")
    softmax, sigmoid = (
        Stages(Cpu(1), each).logits((0, 0, prompt(8)))
        for each in (model, rewritten(model, {"expert_gating_func": 2}))
    )
    assert relative_error(sigmoid, softmax) > 0.01


def test_key_heads_may_be_listed_by_layer_with_none_for_a_recurrent_one(tmp_path):
    model = family_model(tmp_path, "qwen3_next")
    listed = {"attention.head_count_kv": [0, 2, 0], "full_attention_interval": None}
    assert rewritten(model, listed).shape.layers == model.shape.layers


def test_yarn_is_refused_on_a_model_that_is_scaled_linearly(tiny):
    with pytest.raises(InputError, match="already scales its rope linearly, by 4"):
        check_runnable(str(tiny("llama-linear-rope").path), yarn_factor=2)


@pytest.mark.parametrize("place", [".", "Q8_0"])
def test_a_download_folder_gives_its_one_language_model(file, tmp_path, place):
    (tmp_path / place).mkdir(exist_ok=True)
    model = shutil.copy(file, tmp_path / place / "Model-Q8_0.gguf")
    for name in "mmproj-F16.gguf", "mtp-Model-Q8_0.gguf", "imatrix.gguf", "config.json":
        (tmp_path / name).write_text("{}")
    assert cached_path(tmp_path) == model
    shutil.copy(file, model.with_name("Model-Q4_0.gguf"))
    with pytest.raises(InputError, match=r"several models \(Model-Q4_0, Model-Q8_0\)"):
        cached_path(tmp_path)


def test_a_header_that_claims_absurd_counts_is_refused(tmp_path):
    path = tmp_path / "absurd.gguf"
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 2**60))
    with pytest.raises(InputError, match=r"absurd\.gguf is truncated or damaged"):
        read_header(path)


@settings(max_examples=300)
@given(at=st.integers(0, 7000), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_gguf_opens_or_gives_a_message(file, at, byte, cut):
    data, path = bytearray(file.read_bytes()), file.with_name("damaged.gguf")
    data[at] = byte
    path.write_bytes(data[:at] if cut else data)
    with pytest.raises(InputError) if cut else contextlib.suppress(InputError):
        open_checkpoint(str(path), "none")


def test_a_vision_models_text_part_runs_and_its_other_parts_are_named(tiny, tmp_path):
    """Published hybrids nest their config and names, and stack their experts."""
    model = tiny("qwen3_5_moe")
    text = json.loads((model.path / "config.json").read_text()) | {"mtp_num_hidden_layers": 1}
    config = {"model_type": "qwen3_5_moe", "text_config": text, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = {
        k.replace("model.", "model.language_model."): v for k, v in model.model.state_dict().items()
    }
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights
    extra = {"model.visual.blocks.0.norm1.weight": torch.ones(3), "mtp.norm.weight": torch.ones(3)}
    save_file(weights | extra, tmp_path / "model.safetensors")

    assert check_runnable(str(tmp_path)) == ["vision tower", "draft layer"]
    nested, plain = (open_checkpoint(str(path), "none").tensors for path in (tmp_path, model.path))
    assert all(np.array_equal(read_bytes(nested[name]), read_bytes(plain[name])) for name in plain)


def test_a_ggufs_draft_layer_is_skipped_and_named(tiny, tmp_path):
    def last_layer_drafts(metadata, tensors):
        metadata["granitemoe.nextn_predict_layers"] = 1
        tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]

    (path,) = write_gguf(tiny(), tmp_path / "draft.gguf", edit=last_layer_drafts)
    assert check_runnable(str(path)) == ["granitemoe draft layer"]
    assert open_checkpoint(str(path), "none").config.layers == 3


def test_an_unknown_format_is_named(file, tmp_path):
    data, name = bytearray(file.read_bytes()), b"output_norm.weight"
    struct.pack_into("<I", data, data.index(name) + len(name) + 12, 99)
    (tmp_path / "new.gguf").write_bytes(data)
    with pytest.raises(InputError, match=r"new\.gguf: output_norm\.weight is in format 99"):
        read_header(tmp_path / "new.gguf")


def test_pickled_weights_and_remote_code_are_never_loaded(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors and GGUF weights only"):
        open_checkpoint(str(folder), "none")
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoModel": "own.Model"}}'
    )
    with pytest.raises(InputError, match="family 'own'"):
        open_checkpoint(str(folder), "none")


def test_a_cached_copy_that_lacks_a_setting_takes_it_from_its_folder(tiny, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny("qwen4_exp").path, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"image_token_id": 7}))

    def without_it(config, original=Config.to_gguf):
        return {key: value for key, value in original(config).items() if "image" not in key}

    with monkeypatch.context() as patch:
        patch.setattr(Config, "to_gguf", without_it)
        copy_path = open_checkpoint(str(folder), "none").tensors["token_embd.weight"].path
    assert open_checkpoint(str(folder), "none").config.image_token == 7

    # By its own path it has no vocabulary to tell the token by, and so takes no images.
    assert "qwen4exp.ple.image_token_id" not in read_header(copy_path).metadata
    encoder = {"clip.has_vision_encoder": True, "clip.projector_type": "qwen3vl_merger"}
    convert.write_gguf(mmproj := tmp_path / "mmproj.gguf", FAMILY_CONFIGS["llama"], [], encoder)
    with pytest.raises(InputError, match="has no vocabulary"):
        find_mmproj(str(copy_path), str(mmproj), weights=False)


@pytest.mark.parametrize(("stated", "expected"), [(None, 9), (7, 7)])
def test_a_gguf_that_lacks_its_image_token_finds_it_by_name(tiny, tmp_path, stated, expected):
    model = open_checkpoint(str(tiny("qwen4_exp").path), "none")
    tensors = [(info, [read_bytes(info)]) for info in model.tensors.values()]
    tokens = (*"abcdefghi", "<|image_pad|>")
    keys = {"tokenizer.ggml.tokens": tokens, "qwen4exp.ple.image_token_id": stated}
    convert.write_gguf(path := tmp_path / "older.gguf", model.config, tensors, keys)
    assert open_checkpoint(str(path), "none").config.image_token == expected


def test_yarn_stretches_a_llama_3_from_its_trained_context(tiny):
    """Its config also states the context from before Llama 3's own scaling, and GGUFs do not."""
    config = open_checkpoint(str(tiny("llama-llama3-rope").path), "none").config
    as_published = config.model_copy(update={"yarn_context": 0})
    assert config.yarn_context < config.trained_context
    assert rope(with_yarn(config, 2, ""), "gptj") == rope(with_yarn(as_published, 2, ""), "gptj")
