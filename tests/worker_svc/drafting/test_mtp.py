"""A model's own draft layer, against libllama's."""

import numpy as np
import pytest

from evener.models import FAMILIES
from evener.pipeline.step import Row, Sampling
from tests.support.libllama import llama_draft_logits
from tests.support.stages import Stages, draft_layer_logits, family_model, prompt, step_of
from worker_svc.drafting.mtp import MtpDrafter
from worker_svc.hardware.devices import Cpu, TorchDevice

WINDOWS = [(0, 0), (2, 1), (0, 3), (3, 0), (0, 0), (1, 1)]


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.draft])
def test_each_pass_gives_libllamas_logits_whatever_was_drafted_before(
    tmp_path, family, monkeypatch
):
    model, tokens = family_model(tmp_path, family, has_draft=True), prompt(40)
    ggml, torch = (
        draft_layer_logits(
            Stages(each, model, (1,), spec=3, draft="auto"), tokens, WINDOWS, monkeypatch
        )
        for each in (Cpu(1), TorchDevice(1, "cpu"))
    )
    path = model.tensors["token_embd.weight"].path
    for position, ours in ggml[1::2]:
        guesses = ours.argmax(1).tolist()
        theirs = llama_draft_logits(path, tokens[: position + 1], guesses[:-1])[-3:]
        assert (np.linalg.norm(ours - theirs, axis=1) < 1e-3 * np.linalg.norm(theirs, axis=1)).all()
    for (_, ours), (_, expected) in zip(ggml, torch, strict=True):
        assert len(ours) == 3 and np.allclose(ours, expected, atol=1e-3)


def test_a_layer_whose_guesses_are_wrong_is_soon_asked_only_now_and_then(tmp_path, monkeypatch):
    model = family_model(tmp_path, "qwen3_5_moe", has_draft=True)
    costs = {"draft_cost": 0.2, "draft_layer_cost": 0.1}
    (stage,) = Stages(Cpu(1), model, spec=3, draft="auto", **costs).stages
    asked, decode, token = [], MtpDrafter.decode, 1

    def counted(drafter, step, states, draws, wanted, **limits):
        asked.append(bool(wanted))
        return decode(drafter, step, states, draws, wanted, **limits)

    monkeypatch.setattr(MtpDrafter, "decode", counted)
    for position in range(100):
        step = step_of(Row(0, position, [token], Sampling(temperature=5)))
        draws = stage.sample(step, stage.run_whole(step))
        stage.propose(step, draws)
        token = draws[0][0].token
    assert all(asked[:3]) and 2 <= sum(asked[20:]) <= 6
