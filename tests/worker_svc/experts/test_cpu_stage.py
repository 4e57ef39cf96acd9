"""A CPU stage with too little RAM for its experts gives the logits of one with enough."""

from unittest import mock

import numpy as np
import pytest

from evener.pipeline.step import Lane, Row, Step
from testbed.stages import (
    Stages,
    assert_matches,
    expert_bytes,
    family_model,
    finish,
    prompt,
    relative_error,
)
from worker_svc.backends.disk import Disk
from worker_svc.backends.ggml.experts.cpu_stage import TieredExperts
from worker_svc.hardware.devices import Cpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), "granitemoe", experts=16, layers=6)


def short_of_ram(model, share, **changes):
    dense_bytes = model.shape.head_bytes + sum(x.dense_bytes for x in model.shape.layers)
    ram_bytes = dense_bytes + int(share * expert_bytes(model))
    stages = Stages(Cpu(1), model, ram_bytes=ram_bytes, **changes)
    assert isinstance(stages.experts, TieredExperts)
    return stages


def talk(stages):
    """Run a large prefill that a short one, a large one and decode overtake, and then more."""
    prefill = stages.start(Step(0, Lane.LONG, (Row(2, 0, prompt(64, 4)),)))
    parts = []
    for tokens in prompt(5), prompt(40), [3], [4]:
        next(prefill, None)
        parts.append(stages.logits((0, 0, tokens)))
    return np.concatenate([*parts, finish(prefill), stages.converse(12)])


@pytest.mark.parametrize("share", [0, 0.3, 0.7, 0.9])
def test_logits_do_not_depend_on_the_ram(model, share):
    assert_matches(talk(short_of_ram(model, share)), talk(Stages(Cpu(1), model)))


@pytest.mark.parametrize("family", ["gpt_oss", "qwen4_exp", "gemma4"])
def test_families_whose_experts_have_other_parts_match(tmp_path, family):
    model = family_model(tmp_path, family)
    assert_matches(short_of_ram(model, 0.5).converse(), Stages(Cpu(1), model).converse())


def test_a_large_prefill_reads_each_layer_before_the_last_one_runs(model):
    stages = short_of_ram(model, 0.7)
    with mock.patch.object(Disk, "start", autospec=True, side_effect=Disk.start) as reads:
        prefill = stages.start(Step(0, Lane.LONG, (Row(0, 0, prompt(64)),)))
        next(prefill)
        assert reads.call_count == 2
        finish(prefill)


def test_the_experts_that_a_prompt_makes_hot_stay_in_ram(model):
    stages = short_of_ram(model, 0.7)
    stages.logits((0, 0, [7] * 64))
    counts = stages.experts.take_routing_counts().reshape(6, -1)
    assert (stages.experts.ram.slot_of[np.arange(5), counts.argmax(1)[:5]] >= 0).all()


def test_quantised_weights_give_the_same_prefill_with_and_without_enough_ram(tmp_path):
    sizes = {"hidden": 256, "head_dim": 64, "heads": 4, "expert_width": 256, "feed_forward": 256}
    model = family_model(tmp_path, "qwen3_moe", {"": "Q4_K"}, layers=6, **sizes)
    row = 0, 0, prompt(64)
    ample = Stages(Cpu(1), model).logits(row)
    # Repacked kernels, which some CPUs use with enough RAM, round their inputs otherwise.
    assert relative_error(short_of_ram(model, 0.7).logits(row), ample) < 0.05
