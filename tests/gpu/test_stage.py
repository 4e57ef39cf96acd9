"""Whole stages on the CUDA back end, with decode steps replayed, against the reference."""

from unittest import mock

import pytest
import structlog
import torch

from evener.pipeline.step import Copy
from tests.worker_svc.stages import Stages, assert_matches, prompt, relative_error, small_model

pytestmark = pytest.mark.usefixtures("fewer_programs")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"), layers=2, heads=2, kv_heads=1)


@pytest.mark.parametrize(
    ("cached", "pcie_frac"), [(0, 0), (0, 0.5), (0, 1), (0.5, 0), (0.5, 0.5), (0.5, 1), (1, None)]
)
def test_logits_match_while_the_cache_adapts(hardware, model, cached, pcie_frac):
    stages = Stages.on(hardware, model, cached=cached, pcie_frac=pcie_frac)
    holders = stages.stages[0].experts._policy.holders
    before = holders.copy()
    assert_matches(stages.converse(), Stages.reference(model).converse())
    assert (holders != before).any() == (0 < cached < 1)


def test_two_stages_on_one_card_resume_from_a_parked_prefix(hardware, model):
    stages, reference = Stages.on(hardware, model, (1,), cached=0.5), Stages.reference(model)
    for row, commands in [
        ((0, 0, prompt(20)), ()),
        ((0, 0, [1]), (Copy(0, 7, 20),)),
        ((2, 12, [2]), (Copy(7, 2, 12),)),
    ]:
        assert_matches(*(each.logits(row, commands=commands) for each in (stages, reference)))


@pytest.mark.parametrize("cached", [0.5, 1])
def test_replayed_windows_match_even_where_they_touch_as_many_experts_as_a_chunk(
    hardware, tmp_path, cached
):
    model = small_model(tmp_path, layers=1, heads=2, kv_heads=1, experts=2)
    stages = Stages.on(hardware, model, cached=cached, pcie_frac=0.5, spec=4)
    assert_matches(stages.speculate(), Stages.reference(model).speculate(drafts=False))


def test_a_dense_model_matches(hardware, tmp_path):
    model = small_model(tmp_path, architecture="llama", layers=1, kv_heads=1, experts=0, top_k=0)
    assert_matches(Stages.on(hardware, model).converse(4), Stages.reference(model).converse(4))


@pytest.mark.parametrize(("cached", "waits"), [(1, 0), (0.5, 2)])
def test_decode_waits_for_the_card_once_a_layer_or_if_all_is_cached_never(
    hardware, model, cached, waits
):
    stages = Stages.on(hardware, model, cached=cached, pcie_frac=0.5)
    stages.logits((0, 0, [1]))
    with mock.patch.object(hardware.card, "download", wraps=hardware.card.download) as download:
        stages.logits((0, 1, [2]))
    assert download.call_count == waits
    assert stages.stages[0].experts.take_routed().sum() == 2 * 2 * 2


def quantised_error(hardware, tmp_path, formats, kv):
    # Every expert is routed to, so that rounding cannot change which ones are.
    sizes = {
        "layers": 1,
        "hidden": 256,
        "feed_forward": 256,
        "experts": 2,
        "top_k": 2,
        "kv_heads": 1,
    }
    model = small_model(tmp_path, formats, **sizes)
    both = Stages.on(hardware, model, cached=0.5, pcie_frac=0.5, kv=kv), Stages.reference(model)
    rows = (0, 0, prompt(12)), (0, 12, [1]), (0, 13, [2])
    return relative_error(*(torch.cat([each.logits(row) for row in rows]) for each in both))


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_a_model_of_mixed_formats_is_within_two_percent(hardware, tmp_path, kv):
    experts = {"ffn_gate_exps": "IQ3_S", "ffn_up_exps": "IQ2_S", "ffn_down_exps": "Q2_0"}
    assert quantised_error(hardware, tmp_path, {"": "Q4_K", "output": "Q6_K"} | experts, kv) < 0.02


def test_formats_without_a_kernel_run_on_the_host_with_a_notice(hardware, tmp_path):
    formats = {"": "Q8_0", "token_embd": "Q4_1", "attn_v": "Q2_K", "ffn_down_exps": "Q3_K"}
    with structlog.testing.capture_logs() as logs:
        assert quantised_error(hardware, tmp_path, formats, "f16") < 0.02
    assert sorted(entry["format"] for entry in logs) == ["Q2_K", "Q3_K", "Q4_1"]
