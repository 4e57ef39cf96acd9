import dataclasses

import pytest

from evener.errors import InputError
from evener.planning.plan import AUTO_DRAFTS, PlanRequest
from evener.presets import require_preset
from evener.rpc.convert import from_message, to_message
from evener.v1 import planner_pb2
from planner_svc.drafts import DraftCosts
from testbed.machines import BIG, ranked, rig
from worker_svc.drafting.policy import DraftPolicy

LAYER = BIG.layers[-1]
DRAFTING = dataclasses.replace(BIG, draft_layer=LAYER)
ROOMY = rig({"free_gib": 90})


def test_the_last_stage_is_charged_the_whole_layer_and_its_kv_only_with_drafts():
    def memory(shape, spec):
        return ranked(ROOMY, shape, spec=spec).plans[0].stages[-1].memory

    with_layer, without = memory(DRAFTING, 3), memory(BIG, 3)
    whole = LAYER.dense_bytes + LAYER.experts * LAYER.expert_bytes
    assert 0 <= with_layer.dense_bytes - without.dense_bytes - whole <= 4 * BIG.head_bytes / 32
    assert with_layer.kv_bytes - without.kv_bytes > 4 * 8192 * 2 * LAYER.kv_width - 1
    assert memory(DRAFTING, 0) == memory(BIG, 0)


def test_the_speed_up_is_that_of_the_best_depth_and_never_a_loss():
    assert DraftCosts(0.2, 0.1).speed_up(1) == pytest.approx(1.68 / 1.3)
    assert DraftCosts(0.2, 0.1).speed_up(16) == pytest.approx((1.68 + 0.68**2) / 1.6)
    assert DraftCosts(0.6, 0.2).speed_up(4) == 1


def test_a_worker_derives_from_a_deep_plan_the_costs_that_a_shallow_plan_has():
    shape = require_preset("glm-4.5-air:Q4_K_M", with_draft=True)
    deep, shallow = (
        ranked(ROOMY, shape, spec=4, context=65536, slots=1, prompt_tokens=tokens).plans[0]
        for tokens in (60000, 500)
    )
    policy = DraftPolicy(4, deep.draft_cost, deep.draft_layer_cost, 60000, deep.attention_share)
    assert deep.draft_cost > 1.3 * shallow.draft_cost
    assert policy.at_depth(500).token_cost == pytest.approx(shallow.draft_cost, rel=0.02)
    assert policy.at_depth(500).layer_cost == pytest.approx(shallow.draft_layer_cost, rel=0.02)


def test_auto_takes_a_draft_layer_that_pays_and_leaves_one_that_crowds_out_the_experts():
    roomy = ranked(ROOMY, DRAFTING, auto_spec=True)
    assert (
        roomy.spec == AUTO_DRAFTS and roomy.plans[0].drafted_tps > 1.2 * roomy.plans[0].decode_tps
    )
    huge = dataclasses.replace(LAYER, expert_bytes=25 * LAYER.expert_bytes)
    tight = ranked(
        rig({"free_gib": 32}), dataclasses.replace(BIG, draft_layer=huge), auto_spec=True
    )
    assert not tight.plans[0].draft_layer_cost and not tight.plans[0].drafted_tps


def test_auto_never_shortens_the_context():
    tight = rig({"free_gib": 12})
    for options in {"context": None}, {"context": None, "max_context": True}:
        plain = ranked(tight, DRAFTING, **options)
        assert ranked(tight, DRAFTING, auto_spec=True, **options).context == plain.context


def test_auto_is_refused_for_another_engine():
    with pytest.raises(InputError, match="--spec is Evener's"):
        ranked(ROOMY, BIG, auto_spec=True, engine="llama.cpp")


@pytest.mark.parametrize("shape", [BIG, DRAFTING], ids=["without", "with"])
def test_a_shape_crosses_the_wire_with_its_draft_layer_or_none(shape):
    message = to_message(PlanRequest(ROOMY, shape), planner_pb2.PlanRequest)
    assert from_message(message, PlanRequest).shape == shape


@pytest.mark.parametrize(
    ("name", "has_one"),
    [
        ("qwen3.8-flash-next:IQ3_S", True),
        ("glm-4.6:Q4_K_M", True),
        ("qwen3.6-35b-a3b:Q4_K_M", True),
        ("qwen3-coder-next:Q4_K_M", False),
        ("gpt-oss-20b:MXFP4", False),
    ],
)
def test_a_preset_has_the_draft_layer_that_its_model_has(name, has_one):
    layer = require_preset(name, with_draft=True).draft_layer
    assert bool(layer and layer.kv_width and layer.experts) == has_one
    assert require_preset(name).draft_layer is None
