"""A large prefill takes other kernels than a small one, and must give what that gives."""

from unittest import mock

import numpy as np
import psutil
import pytest

from evener.ggml import lib
from testbed.models.random_gguf import FAMILY_CONFIGS
from testbed.stages import Stages, family_model, prompt
from worker_svc.backends.ggml import cpu_prefill, moe, torch_kernels
from worker_svc.backends.ggml.weights import load_weights
from worker_svc.hardware.devices import Cpu

# Every expert is routed to, so that rounding cannot change which ones are.
SIZES = {"layers": 2, "hidden": 256, "expert_width": 256, "experts": 2, "top_k": 2}


def errors(stages, model):
    row = 0, 0, prompt(130)
    actual, expected = stages.logits(row), Stages.reference(model, chunk=256).logits(row)
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1"])
def test_torchs_products_match_over_uneven_slabs_and_threads(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(lib, "cpu_has_avx512_bf16", lambda: 1)  # torch emulates it elsewhere
    monkeypatch.setattr(cpu_prefill, "_MIN_TORCH_VALUES", 0)
    monkeypatch.setattr(torch_kernels, "_SLAB_ROWS", 37)
    model = family_model(tmp_path, "mixtral", {"": kind}, **SIZES)
    with mock.patch.object(torch_kernels, "product", wraps=torch_kernels.product) as used:
        assert errors(Stages(Cpu(3), model, chunk=256), model).max() < 0.05
    assert used.called


@pytest.mark.parametrize(
    ("family", "settings", "tolerance"),
    [
        *((family, {}, 1e-4) for family in FAMILY_CONFIGS),
        ("llama", {"kv": "f16"}, 2e-3),
        ("llama", {"kv": "int8", "kv_tokens": 512}, 0.05),
        ("gpt_oss", {"kv": "int8"}, 0.05),
        ("deepseek_v3", {"kv": "int8"}, 0.05),
    ],
)
def test_torchs_attention_matches_over_uneven_blocks_and_threads(
    tmp_path, monkeypatch, family, settings, tolerance
):
    monkeypatch.setattr(lib, "cpu_has_avx2", lambda: 1)
    monkeypatch.setattr(cpu_prefill, "_MIN_TORCH_QUERY_WIDTH", 0)
    monkeypatch.setattr(torch_kernels, "_BLOCK_TOKENS", 46)
    monkeypatch.setattr(torch_kernels, "_BLOCK_KEYS", 37)
    model, tokens = family_model(tmp_path, family), prompt(110)
    steps = [(1, 0, tokens[:70])], [(0, 0, tokens[:5]), (1, 70, tokens[70:])]
    stages = Stages(Cpu(3), model, chunk=128, **settings)
    reference = Stages.reference(model, chunk=128)
    with mock.patch.object(torch_kernels, "attention", wraps=torch_kernels.attention) as used:
        for rows in steps:
            actual, expected = stages.logits(*rows), reference.logits(*rows)
            errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
            assert (np.median(errors) if settings else errors.max()) < tolerance
    assert used.called


def test_repacked_weights_are_read_from_their_file_only_while_a_large_prefill_runs(tmp_path):
    model = family_model(tmp_path, "mixtral", {"": "Q4_K"}, **SIZES)
    stages = Stages(Cpu(1), model, chunk=256)
    with mock.patch.object(cpu_prefill, "mapped", wraps=cpu_prefill.mapped) as mapped:
        stages.logits((1, 0, prompt(8)))
        assert not mapped.called
        assert errors(stages, model).max() < 0.05
    assert mapped.called == bool(lib.cpu_has_avx2())


@pytest.mark.parametrize(
    ("family", "formats", "sizes"),
    [
        ("mixtral", {"": "Q4_K"}, {}),
        ("mixtral", {"": "IQ3_S"}, {}),
        ("mixtral", {"": "Q6_K", "ffn_up_exps": "Q8_0"}, {}),
        ("deepseek_v3", {"": "Q6_K"}, {"experts": 8}),  # its products by head are strided
    ],
)
def test_quantising_an_input_once_changes_no_bit(tmp_path, monkeypatch, family, formats, sizes):
    stages = Stages(Cpu(2), family_model(tmp_path, family, formats, **SIZES | sizes), chunk=256)
    shared = stages.logits((0, 0, prompt(130)))
    for module in cpu_prefill, moe:
        monkeypatch.setattr(module, "shared_input", lambda x, matrices: x)
    np.testing.assert_array_equal(shared, stages.logits((1, 0, prompt(130))))


@pytest.mark.parametrize("fits_ram", [False, True])
def test_weights_are_paged_in_at_load_only_if_ram_holds_them(tmp_path, fits_ram):
    stored = family_model(tmp_path, "mixtral", **SIZES).tensors["blk.0.ffn_up_exps.weight"]
    loaded = load_weights(Cpu(1).device, [stored], fits_ram)
    (pages,) = (x for x in psutil.Process().memory_maps() if x.path == str(stored.path))
    assert loaded and (pages.rss >= stored.nbytes) == fits_ram
