import re

import pytest

from evener.errors import InputError, NoRoomError
from evener.planning.memory import GIB, KV_PADDING
from evener.planning.plan import PlanOptions, PlanRequest, parse_reserves
from evener.presets import require_preset
from planner_svc.planner import next_best_splits, rank
from planner_svc.what_if import beside_present
from testbed.machines import BIG, GRANITE, X16_AND_X1, best, ranked, rig

BOTH = ("gpu0", "gpu1")
GPT_OSS = require_preset("gpt-oss-120b")
RTX_3090 = {"name": "RTX 3090", "pcie_width": 16}
RTX_3060 = {"name": "RTX 3060", "memory_gib": 12, "pcie_width": 4}
P40 = {"name": "Tesla P40", "pcie_width": 4}


@pytest.mark.parametrize("engine", ["evener", "llama.cpp", "strata"])
def test_the_longest_context_fits_and_the_next_does_not(engine):
    cards, options = rig({"free_gib": 6}, {"free_gib": 6}), {"engine": engine, "slots": 4}
    context = ranked(cards, max_context=True, top=1, **options).context
    assert 8192 < context < BIG.trained_context
    with pytest.raises(NoRoomError):
        ranked(cards, context=context + KV_PADDING, **options)


def test_the_longest_context_stops_at_the_trained_one_and_yields_to_a_stated_one():
    assert ranked(rig({}), GRANITE, slots=1, max_context=True).context == GRANITE.trained_context
    assert ranked(rig({}), GRANITE, max_context=True, context=1000).context == 1000


def test_a_longest_context_that_crowds_out_the_rest_comes_with_a_tip():
    cards = rig({"free_gib": 9})
    longest = ranked(cards, max_context=True, top=1)
    context, tps = re.search(r"--context (\d+),.* at ([\d,]+) tok/s", longest.advice[-1]).groups()
    followed = best(cards, context=int(context), prompt_tokens=longest.prompt_tokens)
    assert f"{followed.prompt_tps:,.0f}" == tps
    assert followed.prompt_tps > 1.5 * longest.plans[0].prompt_tps
    assert not ranked(rig({}), GRANITE, max_context=True).advice


def test_where_no_context_fits_the_shortfall_is_given():
    with pytest.raises(NoRoomError, match="smaller quantisation"):
        ranked(rig({"free_gib": 3}), max_context=True)


@pytest.mark.parametrize(
    ("flag", "used_gib"), [("2", [22, 22]), ("gpu1=3", [24, 21]), ("1, gpu0=0", [24, 23])]
)
def test_a_reserve_stays_free(flag, used_gib):
    plan = best(X16_AND_X1, devices=BOTH, split=(24,), reserve_gib=parse_reserves(flag))
    assert [s.memory.total_bytes / GIB for s in plan.stages] == pytest.approx(used_gib, abs=0.01)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("gpu7=1", "no card 'gpu7' among gpu0, gpu1"),
        ("1,5", "two sizes for one card"),
        ("2048", "from 0 to 1,024"),
        ("nan", "from 0 to 1,024"),
        ("lots", "as in gpu0=2"),
    ],
)
def test_a_wrong_reserve_gets_one_clear_message(flag, message):
    with pytest.raises(InputError, match=message):
        ranked(X16_AND_X1, reserve_gib=parse_reserves(flag))


def test_a_card_that_is_left_out_gets_the_speeds_that_using_it_would_give():
    cards = rig({"name": "RTX 5090"}, {"name": "GT 730", "memory_gib": 4})
    ranking = ranked(cards, GRANITE, top=1)
    (reason,) = ranking.left_out
    slower = re.match(r"gpu1: with 1 of the layers on it, .* decode (\d+)% slower", reason)[1]
    with_it = max(
        best(cards, GRANITE, devices=order, split=(cut,)).decode_tps
        for order, cut in ((BOTH, 23), (BOTH[::-1], 1))
    )
    assert int(slower) == round(100 - 100 * with_it / ranking.plans[0].decode_tps)


@pytest.mark.parametrize(
    ("card", "shape", "cause"),
    [
        ({}, GRANITE, "One more hand-off costs more than it saves."),
        ({"name": "GTX 1070"}, GRANITE, "It computes too slowly."),
        ({"free_gib": 2.5, "h2d_gbps": 0.1}, BIG, "Its link is the limit."),
    ],
)
def test_the_cause_is_named(card, shape, cause):
    assert ranked(rig({}, card), shape).left_out[0].endswith(cause)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, r"gpu1: the first layer alone needs 1\.\d GiB .* has 0\.5 free\."),
        ({"devices": ("gpu0",)}, r"gpu1: not named by --devices\."),
    ],
)
def test_a_card_that_cannot_be_used_gets_the_cause(options, reason):
    (given,) = ranked(rig({}, {"free_gib": 0.5}), **options).left_out
    assert re.fullmatch(reason, given)


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("Apple M3 Max", "Evener cannot serve on gpu0"),
        ("Tesla K80", "Evener cannot serve on gpu0 (Tesla K80) with CUDA"),
        ("GeForce GT 730", "Evener cannot serve on gpu0"),
        ("Tesla P40", "To serve on gpu0 (Tesla P40), first install a CUDA 12 toolkit"),
    ],
)
def test_a_card_that_evener_cannot_serve_on_is_the_first_warning(name, start):
    card = {"name": name, "memory_gib": 24}
    assert ranked(rig(card), GRANITE, context=200_000, slots=1).warnings[0].startswith(start)
    assert not ranked(rig(card), GRANITE, engine="llama.cpp").warnings
    assert not ranked(rig(card | {"prompt_gflops": 900}), GRANITE).warnings


def test_a_what_if_and_the_present_rig_are_priced_on_one_prompt():
    small, large = rig({"free_gib": 9}), rig({"free_gib": 9}, {"free_gib": 24})
    request = PlanRequest(large, BIG, PlanOptions(devices=BOTH, max_context=True, top=1))
    after, (_, before) = beside_present(request, rank(request), small)
    assert before.context < after.context
    assert before.prompt_tokens == after.prompt_tokens == before.context // 2
    assert beside_present(request, after, rig({"free_gib": 2}))[1].ranking is None


def test_a_what_if_keeps_the_pool_of_the_present_rig():
    present = rig(RTX_3090)
    request = PlanRequest(rig(RTX_3090, RTX_3090), GPT_OSS, PlanOptions(context=131_072))
    alone = rank(request)
    after, (_, before) = beside_present(request, alone, present)
    assert after.kv_tokens == before.kv_tokens < alone.kv_tokens
    assert after.plans[0].decode_tps > alone.plans[0].decode_tps


def test_a_slow_card_is_not_bought_a_little_decode_with_much_prefill():
    sizes = {"context": 131_072, "kv_tokens": 262_144}
    before = best(rig(RTX_3090, RTX_3060), GPT_OSS, **sizes)
    after = best(rig(RTX_3090, RTX_3060, P40), GPT_OSS, **sizes)
    assert "gpu1" in after.devices
    assert after.prompt_tps >= before.prompt_tps


def test_a_card_that_costs_a_little_decode_and_speeds_prefill_is_used():
    cards = rig(RTX_3090, RTX_3060)
    plan = best(cards, context=131_072)
    assert "gpu1" in plan.devices
    assert plan.decode_tps < best(cards, context=131_072, objective="decode").decode_tps


def test_a_kv_cache_that_costs_decode_comes_with_a_tip_that_holds():
    cards = rig(RTX_3090, RTX_3060)
    tip = ranked(cards, GPT_OSS, context=131_072).advice[-1]
    followed = best(cards, GPT_OSS, context=131_072, kv="int8", kv_tokens=131_072)
    assert re.search(rf"--kv int8 --kv-tokens 131072, .* at {followed.decode_tps:.1f} tok/s", tip)
    assert not any("KV" in tip for tip in ranked(cards, GPT_OSS, context=4096).advice)


def test_the_next_best_splits_are_those_that_the_objective_ranks_after_its_pick():
    options = {"devices": BOTH, "objective": "prompt", "chunk": 2048, "context": 8192}
    speeds = {cut: best(X16_AND_X1, split=(cut,), **options).prompt_tps for cut in range(30, 48)}
    found = next_best_splits(PlanRequest(X16_AND_X1, BIG, PlanOptions(**options)), 2)
    assert [plan.split[0] for plan in found] == sorted(speeds, key=speeds.get, reverse=True)[1:3]
