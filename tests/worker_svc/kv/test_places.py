"""Recurrent state follows the ledger, which runs ahead of the stage."""

import numpy as np
import pytest

from evener.errors import InputError
from evener.pipeline.step import Save
from testbed.stages import Stages, assert_matches, family_model, finish, prompt, step_of
from worker_svc.hardware.devices import Cpu

TEXT = prompt(12)
PREFILL = step_of((0, 0, TEXT[:8]))
WINDOW = step_of((0, 8, [*TEXT[8:11], 9]), drafts=True)  # whose last draft is wrong


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return family_model(tmp_path_factory.mktemp("model"), "qwen3_5_moe")


def admit(stage, step):
    stage.check(step)
    return stage.run(step, None, all_logits=True)


@pytest.mark.parametrize("commands", [(), (Save(0, "a", 10),)], ids=["alone", "after a save"])
def test_steps_that_all_arrive_before_the_first_runs_accept_the_right_drafts(model, commands):
    (stage,) = Stages(Cpu(1), model, spec=3).stages
    last = step_of((0, 11, TEXT[11:]), commands=commands)
    queued = [admit(stage, step) for step in (PREFILL, WINDOW, last)]
    *_, logits = map(finish, queued)
    assert_matches(logits, Stages(Cpu(1), model).logits((0, 0, TEXT))[-1:])


def test_drafts_that_a_save_has_accepted_cannot_be_taken_back(model):
    (stage,) = Stages(Cpu(1), model, spec=3).stages
    for step in PREFILL, WINDOW, step_of(commands=(Save(0, "a", 11),)):
        finish(admit(stage, step))
    with pytest.raises(InputError, match="no recurrent state at token 10"):
        stage.check(step_of((0, 10, [1])))
    assert np.isfinite(finish(admit(stage, step_of((0, 11, [1]))))).all()
