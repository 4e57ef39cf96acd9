"""Telling checkpoints apart without reading them whole."""

import copy
import json
import shutil

import pytest
import torch

from evener.checkpoint import fingerprint as module
from evener.checkpoint.fingerprint import fingerprint
from testbed.models.settings import settings_of
from testbed.models.tiny import write_gguf


def of(path):
    return fingerprint(str(path), fetch=False)


def test_sharding_and_naming_change_nothing(tiny, tmp_path):
    tiny().model.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert of(tmp_path / "shards") == of(tiny().path)
    (whole,) = write_gguf(tiny(), tmp_path / "whole.gguf")
    assert of(write_gguf(tiny(), tmp_path / "parts.gguf", shards=2)[1]) == of(whole)


def test_a_fine_tune_of_any_one_tensor_shows_in_a_small_sample(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_SAMPLED_BYTES", 4096)
    original = tiny(num_hidden_layers=1)
    for name, _ in original.model.named_parameters():
        tuned = copy.deepcopy(original.model)
        with torch.no_grad():
            tuned.get_parameter(name).mul_(1.001)
        tuned.save_pretrained(tmp_path)
        assert "other weights" in of(tmp_path).difference(of(original.path)), name


def test_other_settings_show_even_without_the_weights(tiny, tmp_path):
    config = json.loads((tiny().path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not of(tmp_path).weights and not of(tmp_path).difference(of(tiny().path))
    (tmp_path / "config.json").write_text(json.dumps(config | {"logits_scaling": 3.0}))
    assert "other settings" in of(tmp_path).difference(of(tiny().path))


def test_another_llama3_rope_factor_shows(tiny, tmp_path):
    def with_factor(factor):
        config = json.loads((tiny("llama").path / "config.json").read_text())
        config["rope_parameters"] |= {
            "rope_type": "llama3",
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        }
        (tmp_path / "model" / "config.json").write_text(json.dumps(config))
        return of(tmp_path / "model"), module.content_digest(str(tmp_path / "model"))

    shutil.copytree(tiny("llama").path, tmp_path / "model")
    (first, first_digest), (second, second_digest) = with_factor(8.0), with_factor(32.0)
    assert "other settings" in first.difference(second)
    assert second_digest != first_digest == with_factor(8.0)[1]


def test_a_ggufs_head_matches_it_and_no_other_quantisation(tiny, tmp_path):
    (file,), (other,) = (write_gguf(tiny(), tmp_path / f"{q}.gguf", q) for q in ("none", "q8_0"))
    head = of(shutil.copy(file, tmp_path / "none.gguf.head"))
    assert not head.weights and not head.difference(of(file))
    assert "other settings or tensors" in head.difference(of(other))


@pytest.mark.parametrize(
    ("variant", "structure"),
    [
        ("deepseek_v3", "fff0d7981b320b4b"),
        ("gemma4", "11a035dadfbf11a6"),
        ("llama", "2009a5dafa2dc1ce"),
        ("qwen3_5_moe", "bee21c87996d7ef2"),
    ],
)
def test_a_folder_keeps_the_structure_that_release_c64ec46_gave_it(tmp_path, variant, structure):
    """That release's stored conversations are known by it, whatever settings are added since."""
    (tmp_path / "config.json").write_text(json.dumps(settings_of(variant)))
    assert of(tmp_path).structure == structure
