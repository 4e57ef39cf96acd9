"""Where a draft layer is found."""

import shutil

import numpy as np
import pytest

from evener.checkpoint import open_checkpoint, read_shape
from evener.checkpoint.draft import DraftSearch
from evener.errors import InputError, NotFoundError
from testbed.models.tiny import with_draft_layer
from testbed.stages import family_model


def write(path, family="qwen3_5_moe", **others):
    path.parent.mkdir(exist_ok=True)
    model = family_model(path.parent, family, **others)
    return str(model.tensors["token_embd.weight"].path.rename(path))


def found_in(model, choice="auto"):
    opened = open_checkpoint(model, "none")
    draft = DraftSearch(model, opened.family, opened.config, "none").open(choice)
    return draft and {tensor.path.name for tensor in draft.tensors.values()}


def test_a_files_own_layer_is_counted_only_when_it_is_asked_for(tmp_path):
    model = write(tmp_path / "M.gguf", has_draft=True)
    shape = read_shape(model, "none", "auto")
    layer, attending = shape.draft_layer, shape.layers[1]
    assert layer.dense_bytes + layer.experts * layer.expert_bytes == shape.draft_bytes
    assert (layer.kv_width, layer.state_bytes) == (attending.kv_width, 0)
    assert read_shape(model, "none", "none").draft_layer is found_in(model, "none") is None


def test_of_the_side_files_nearby_the_models_own_is_taken(tmp_path):
    model = write(tmp_path / "Q8_0" / "Big-35B-Q8_0.gguf")
    assert found_in(model) is read_shape(model, "none", "auto").draft_layer is None
    write(tmp_path / "mtp-Big-35B-Q8_0.gguf", has_draft=True, hidden=64)
    write(tmp_path / "mtp-Another-Tune.gguf", has_draft=True)
    write(tmp_path / "MTP-big-35b-BF16.gguf", has_draft=True, fused_gate_up=True)
    (tmp_path / "mtp-Big-35B-Q8_0-cut.gguf").write_bytes(b"GGUF")
    assert found_in(model) == {"MTP-big-35b-BF16.gguf"}
    assert found_in(model, str(tmp_path / "mtp-Another-Tune.gguf")) == {"mtp-Another-Tune.gguf"}


@pytest.mark.parametrize(
    ("family", "side", "error", "reason"),
    [
        ("qwen3_5_moe", None, NotFoundError, "Write auto, none or a GGUF"),
        ("qwen3_5_moe", {}, InputError, "holds no draft layer for a qwen35moe of 3 layers"),
        ("qwen3_5_moe", {"has_draft": True, "hidden": 64}, InputError, "has the shape"),
        ("granitemoe", {"has_draft": True}, InputError, "no draft layer for a granitemoe"),
    ],
)
def test_a_named_file_that_will_not_do_is_refused(tmp_path, family, side, error, reason):
    model = write(tmp_path / "M.gguf", family)
    if side is not None:
        write(tmp_path / "side.gguf", **side)
    with pytest.raises(error, match=reason):
        read_shape(model, "none", str(tmp_path / "side.gguf"))


def test_safetensors_get_a_side_file_in_the_cache_with_the_projections_halves_joined(
    tiny, tmp_path
):
    folder = shutil.copytree(tiny("qwen4_exp").path, tmp_path / "model")
    assert read_shape(str(folder), "none", "auto").draft_layer is None
    stored = with_draft_layer(folder)
    opened = open_checkpoint(str(folder), "none")
    search = DraftSearch(str(folder), opened.family, opened.config, "none")
    tensors = search.open("auto").tensors
    joined = tensors[f"blk.{opened.config.layers}.nextn.eh_proj.weight"]
    halves = [stored[f"mtp.fc_{part}.weight"] for part in ("embedding", "hidden")]
    assert np.array_equal(
        np.memmap(joined.path, np.float32, "r", joined.offset, joined.shape), np.hstack(halves)
    )
    layer = search.shape("auto")
    planned_bytes = layer.dense_bytes + layer.experts * layer.expert_bytes
    assert planned_bytes == sum(tensor.nbytes for tensor in tensors.values())
