"""What a stage does about values that are not finite, and how it reuses its graphs."""

from unittest import mock

import numpy as np
import pytest

from evener.pipeline.step import Copy
from testbed.stages import Stages, family_model, finish, prompt, step_of
from worker_svc.backends.ggml import torch_kernels
from worker_svc.hardware.devices import Cpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), "qwen3_5_moe")


def failures(stage, step, x):
    stage.run_whole(step, x, all_logits=True)
    return [bool(row.failure) for row in stage.as_carried_out(step).rows]


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_nan_fails_its_row_and_its_copies_and_no_other_conversation(model, kv):
    stages = Stages(Cpu(1), model, split=(1,), kv=kv)
    expected, last = stages.logits((0, 0, prompt(70))), stages.stages[1]
    x = np.ones((110, model.config.hidden), np.float32)
    x[90] = np.nan
    assert failures(last, step_of((0, 0, prompt(100)), (1, 0, prompt(10))), x) == [True, False]
    step = step_of((0, 100, [1]), (1, 10, [1]), (2, 100, [1]), commands=(Copy(0, 2, 100),))
    assert failures(last, step, x[:3]) == [True, False, True]
    assert np.array_equal(stages.logits((0, 0, prompt(70))), expected)
    assert failures(last, step_of((2, 0, [1])), x[:1]) == [False]


def test_a_last_stage_notices_nan_in_a_chunk_that_has_no_logits(model):
    last, step = Stages(Cpu(1), model, split=(1,)).stages[1], step_of((0, 0, prompt(20)))
    last.run_whole(step, np.full((20, model.config.hidden), np.nan, np.float32))
    assert "--kv f32" in last.as_carried_out(step).rows[0].failure


@pytest.mark.parametrize("head", ["Q6_K", "Q8_0"])
def test_a_quantised_head_does_not_hide_nan(tmp_path, head):
    model = family_model(tmp_path, "llama", {"output": head, "": "F32"}, hidden=256)
    last = Stages(Cpu(1), model, split=(1,)).stages[1]
    assert model.tensors["output.weight"].format.name == head
    assert failures(last, step_of((0, 0, [1])), np.full((1, 256), np.nan, np.float32)) == [True]


def test_an_exception_in_a_kernel_fails_its_step_and_not_one_that_overtakes_it(tmp_path):
    model = family_model(tmp_path, "llama", heads=16, head_dim=64, rotary_dim=64)
    (stage,) = Stages(Cpu(1), model, context=1024, chunk=512).stages
    long, short = step_of((0, 0, prompt(512))), step_of((1, 0, [1]))
    with mock.patch.object(torch_kernels, "_dequantised", side_effect=MemoryError) as kernel:
        layers = stage.run(long, None)
        while not kernel.called:
            next(layers)
    assert failures(stage, short, None) == [False]
    finish(layers)
    assert "raised MemoryError" in stage.as_carried_out(long).rows[0].failure


def test_decode_records_a_graph_only_when_the_padded_cache_grows(model):
    stages = Stages(Cpu(1), model, context=600, chunk=256)
    stages.logits((0, 0, prompt(250)))
    backend, recorded_at = stages.stages[0].backend, []
    with mock.patch.object(backend, "record", wraps=backend.record) as record:
        for position in range(250, 520):
            stages.logits((0, position, [1]))
            recorded_at += [position] * record.call_count
            record.reset_mock()
    # A graph that enlarges the scratch buffer is recorded once more.
    assert {250, 256, 512} <= set(recorded_at) <= {250, 251, 256, 257, 512, 513}
