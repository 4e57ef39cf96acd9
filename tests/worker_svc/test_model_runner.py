"""What a stage does about values that are not finite, and how it reuses its graphs."""

from unittest import mock

import numpy as np
import pytest
import structlog

from tests.support.stages import Stages, family_model, prompt, step_of
from worker_svc.hardware import Cpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), "qwen3_5_moe")


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_nan_is_counted_and_logged_and_does_not_spoil_the_slots_next_conversation(model, kv):
    stages = Stages(Cpu(1), model, split=(1,), kv=kv)
    expected, last = stages.logits((0, 0, prompt(70))), stages.stages[1]
    with structlog.testing.capture_logs() as logs:
        for _ in range(3):
            spoilt = np.full((200, model.config.hidden), np.nan, np.float32)
            logits = last.run_whole(step_of((0, 0, prompt(200), None, "bad")), spoilt, True)
    assert np.isfinite(logits).all()
    assert [(x["steps_so_far"], x["request_ids"]) for x in logs] == [(1, ["bad"]), (2, ["bad"])]
    assert np.array_equal(stages.logits((0, 0, prompt(70))), expected)
    assert last.non_finite_steps == 3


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
