"""Decode in one graph: the card fetches misses by itself, and a thread plays the CPU's side."""

import threading
from unittest import mock

import pytest

from evener.errors import DeviceError
from testbed.models.random_gguf import FAMILY_CONFIGS
from testbed.stages import Stages, decode, prompt
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts import in_graph
from worker_svc.backends.ggml.experts.policy import Pool


@pytest.fixture
def gpu(one_graph_gpu):
    return one_graph_gpu


@pytest.fixture(scope="module")
def model(models):
    return models("granitemoe", experts=16)


@pytest.mark.parametrize(("cached", "pcie_frac"), [(0.2, 0), (0.2, 0.5), (0.5, 1), (0.9, None)])
def test_logits_match_while_the_cache_adapts(gpu, checked, model, cached, pcie_frac):
    stages = checked(gpu, model, cached=cached, pcie_frac=pcie_frac)
    before = stages.experts.cache.slot_of.copy()
    stages.converse(18)
    stages.assert_matches_reference()
    assert (stages.experts.cache.slot_of != before).any()


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_every_family_matches(gpu, checked, models, family):
    stages = checked(gpu, models(family), cached=0.6, pcie_frac=0.5)
    stages.logits((0, 0, prompt(20)))
    decode(stages, range(3), 20)
    stages.assert_matches_reference()


@pytest.mark.parametrize(("family", "expert_format"), [("gpt_oss", "MXFP4"), ("qwen4_exp", "Q8_0")])
def test_logits_match_for_windows_of_several_slots(gpu, checked, models, family, expert_format):
    model = models(family, expert_format=expert_format)
    stages = checked(gpu, model, (1,), cached=0.7, pcie_frac=0.5, kv="f16")
    for position in range(6):
        stages.logits(*((slot, position, [position + slot // 2]) for slot in range(3)))
    assert stages.figures()["link_bytes"]
    stages.assert_matches_reference()


def test_a_token_is_one_graph_and_one_wait_for_the_card(gpu, model):
    stages = Stages(gpu, model, cached=0.5, pcie_frac=0.5)
    decode(stages, range(3))
    stages.figures()
    with mock.patch.object(gpu.device, "launch", wraps=gpu.device.launch) as launch:
        decode(stages, range(3, 7), 3)
    figures = stages.figures()
    assert launch.call_count == 4
    assert figures["link_bytes"] and figures["cpu_experts_ms"]


def test_a_fetched_expert_is_a_hit_the_next_time(gpu, model):
    stages = Stages(gpu, model, cached=0.5, pcie_frac=1)
    decode(stages, [5])
    first = stages.figures()
    decode(stages, [5])
    second = stages.figures()
    assert first["expert_hits"] < second["expert_hits"] == second["expert_lookups"]


def test_the_suite_notices_a_fetch_that_the_host_does_not_learn_of(gpu, checked, model):
    stages = checked(gpu, model, cached=0.3, pcie_frac=1)
    with mock.patch.object(Pool, "land"):
        decode(stages, range(7))
    with pytest.raises(AssertionError, match=r"logits differ|Rounding does not explain"):
        stages.assert_matches_reference()


def test_a_stalled_cpu_fails_the_step_and_gives_no_token(gpu, model, monkeypatch):
    monkeypatch.setattr(in_graph, "_MAX_POLLS", 20)
    stages = Stages(gpu, model, cached=0.2, pcie_frac=0)
    card_has_ended = threading.Event()

    def launch_on_card(*arguments, original=gpu.device.launch):
        original(*arguments)
        gpu.device.synchronize()
        card_has_ended.set()

    def launch(executor, program, original=Executor.launch):
        if executor.device is gpu.device.host:
            assert card_has_ended.wait(60)
        return original(executor, program)

    monkeypatch.setattr(gpu.device, "launch", launch_on_card)
    monkeypatch.setattr(Executor, "launch", launch)
    with pytest.raises(DeviceError, match="gave up waiting"):
        decode(stages, [5])


def test_a_launch_that_fails_frees_the_cpu_and_leaves_the_table_right(gpu, checked, model):
    stages = checked(gpu, model, cached=0.3, pcie_frac=0.5)
    with (
        mock.patch.object(gpu.device, "launch", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        decode(stages, [5])
    stages._log.take()
    decode(stages, range(4))
    stages.assert_matches_reference()
