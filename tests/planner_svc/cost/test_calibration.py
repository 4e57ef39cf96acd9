import dataclasses

import pytest

from evener.errors import InputError
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.plan import PlanOptions, PlanRequest
from evener.planning.profile import MeanStep, Profile, StageTiming
from evener.presets import preset_shape
from planner_svc.planner import rank

SHAPE = preset_shape("qwen3.8-flash-next:IQ3_S")
CARDS = tuple(Device(id, "RTX 3090", memory_gib=14, h2d_gbps=12.0) for id in "ab")
PAIRS = 48 * 512


def best(profile=None, **options):
    sizes = {"chunk": 2048, "prompt_tokens": 8192, "output_tokens": 0, "context": 8192}
    options = PlanOptions(devices=("a", "b"), objective="prompt", **sizes | options)
    inventory = Inventory((Host(ram_gib=256, devices=CARDS),))
    return rank(PlanRequest(inventory, SHAPE, options, profile or Profile())).plans[0]


def timing(compute_ms, link_ms, total_ms, link_gbps=12.0):
    prompt = MeanStep(9, 2048, 4096, total_ms, compute_ms, link_ms)
    decode = MeanStep(99, 1, 8192, total_ms=40, compute_ms=15)
    return Profile((StageTiming("a", 0, 24, 4, 8192, "f16", link_gbps, prompt, decode, hop_ms=0),))


@pytest.mark.parametrize("figures", [(3000, 900, 3100), (500, 2000, 2050), (800, 800, 1600)])
def test_a_calibrated_plan_reproduces_the_timings_that_it_was_given(figures):
    stage = best(timing(*figures), split=(24,)).stages[0]
    assert stage.prompt_ms == pytest.approx(figures[2], rel=0.02)
    assert stage.decode_ms == pytest.approx(40, rel=0.02)


def test_a_device_that_proves_slow_gets_fewer_layers():
    assert best(timing(9000, 900, 9100)).split[0] < best().split[0] - 6


def test_a_card_moved_to_a_faster_slot_is_not_charged_for_its_old_one():
    moved = best(timing(500, 12_000, 12_050, link_gbps=1.0), split=(24,))
    assert moved.stages[0].prompt_ms < 1500


def test_a_stage_that_streamed_little_is_still_charged_for_more_layers():
    (measured,) = timing(50, 10, 50).timings
    profile = Profile((dataclasses.replace(measured, end_layer=14),))  # nearly all of which fit
    before, after = (best(profile, split=(at,)).stages[0] for at in (14, 30))
    assert before.cached_experts < before.experts
    layer_ms = 512 * SHAPE.layers[0].expert_bytes / 12e6
    assert after.prompt_ms - before.prompt_ms > 0.7 * 16 * layer_ms


def test_timings_say_nothing_of_another_engine():
    assert best(timing(9000, 900, 9100), engine="strata") == best(engine="strata")


def test_routing_counts_replace_the_assumed_hit_rate_once_there_are_enough():
    def hit_rate(counts):
        return best(Profile(routing_counts=tuple(counts)), split=(24,)).stages[0].hit_rate

    stage = best(split=(24,)).stages[0]
    assert hit_rate([1000] * PAIRS) == pytest.approx(stage.cached_experts / stage.experts, abs=0.01)
    assert hit_rate([4000, 0, 0, 0] * (PAIRS // 4)) == 1
    assert hit_rate([4, 0, 0, 0] * (PAIRS // 4)) == stage.hit_rate


def test_a_profile_of_another_model_is_refused():
    with pytest.raises(InputError, match="3 routing counts"):
        best(Profile(routing_counts=(1, 2, 3)))
    (other,) = timing(1, 1, 1).timings
    with pytest.raises(InputError, match="layers that the model lacks"):
        best(Profile((dataclasses.replace(other, end_layer=49),)))


def test_a_measured_hop_replaces_the_assumed_one():
    def decode_ms(hop_ms):
        (measured,) = timing(800, 800, 1600).timings
        profile = Profile((dataclasses.replace(measured, hop_ms=hop_ms),))
        return best(profile, split=(24,)).stages[0].decode_ms

    assert decode_ms(3) - decode_ms(0) == pytest.approx(3)


def test_a_range_narrows_once_every_device_is_calibrated():
    def width(profile):
        plan = best(profile, split=(24,))
        assert plan.decode_range.low < plan.decode_tps < plan.decode_range.high
        return plan.decode_range.high / plan.decode_range.low

    (a,) = timing(800, 800, 1600).timings
    b = dataclasses.replace(a, device="b", first_layer=24, end_layer=48)
    assert width(Profile()) == pytest.approx(width(Profile((a,))))
    assert width(Profile((a, b))) < 0.6 * width(Profile())
