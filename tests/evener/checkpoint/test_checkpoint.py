import contextlib
import copy
import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from evener.checkpoint import check_runnable, convert, open_checkpoint, read_shape
from evener.checkpoint.gguf_file import read_header
from evener.errors import InputError
from tests.support.models.tiny import write_gguf
from worker_svc.backends.storage import read_bytes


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


def test_changed_weights_are_not_served_from_the_cache(folder):
    before = cached_path(folder).read_bytes()
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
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
    assert check_runnable(str(path)) == ["draft layer"]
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
