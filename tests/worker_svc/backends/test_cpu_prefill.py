"""A large prefill takes other kernels than a small one, and must give what that gives."""

from unittest import mock

import numpy as np
import pytest

from evener.ggml import lib
from tests.support.stages import Stages, family_model, prompt
from worker_svc.backends.ggml import cpu_prefill
from worker_svc.hardware import Cpu

# Every expert is routed to, so that rounding cannot change which ones are.
SIZES = {"layers": 2, "hidden": 256, "expert_width": 256, "experts": 2, "top_k": 2}


def errors(stages, model):
    row = 0, 0, prompt(130)
    actual, expected = stages.logits(row), Stages.reference(model, chunk=256).logits(row)
    return np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1"])
def test_torchs_products_match_over_uneven_slabs_and_threads(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(lib, "cpu_has_avx512_bf16", lambda: 1)  # torch emulates it elsewhere
    monkeypatch.setattr(cpu_prefill, "_LEAST_TORCH_VALUES", 0)
    monkeypatch.setattr(cpu_prefill, "_SLAB_ROWS", 37)
    model = family_model(tmp_path, "mixtral", {"": kind}, **SIZES)
    with mock.patch.object(cpu_prefill, "_values", wraps=cpu_prefill._values) as used:
        assert errors(Stages(Cpu(3), model, chunk=256), model).max() < 0.05
    assert used.called


def test_repacked_weights_are_read_from_their_file_only_while_a_large_prefill_runs(tmp_path):
    model = family_model(tmp_path, "mixtral", {"": "Q4_K"}, **SIZES)
    stages = Stages(Cpu(1), model, chunk=256)
    with mock.patch.object(cpu_prefill, "mapped", wraps=cpu_prefill.mapped) as mapped:
        stages.logits((1, 0, prompt(8)))
        assert not mapped.called
        assert errors(stages, model).max() < 0.05
    assert mapped.called == bool(lib.cpu_has_avx2())
