"""The default context."""

import dataclasses

import pytest

from evener.errors import NoRoomError
from evener.presets import require_preset
from testbed.machines import BIG, GRANITE, X16_AND_X1, cpus, ranked, rig

RTX_3090 = rig({"name": "RTX 3090"}, ram_gib=96)
RTX_4060 = rig({"name": "RTX 4060"}, ram_gib=96)


def speed_share(inventory, shape, **options):
    """Return the smaller share that is left of the two speeds at a context of 8,192."""
    base = ranked(inventory, shape, context=8192).plans[0]
    chosen = ranked(inventory, shape, **options)
    sizes = {"context": chosen.context, "kv_tokens": chosen.kv_tokens}
    plan = ranked(inventory, shape, prompt_tokens=4096, **sizes).plans[0]
    return min(plan.prompt_tps / base.prompt_tps, plan.decode_tps / base.decode_tps)


@pytest.mark.parametrize(
    ("inventory", "shape"), [(X16_AND_X1, BIG), (cpus(1, ram_gib=22), GRANITE)]
)
def test_it_is_131072_where_that_is_cheap_and_the_slots_share_that_much(inventory, shape):
    ranking = ranked(inventory, shape)
    assert (ranking.context, ranking.kv_tokens, ranking.prompt_tokens) == (131_072, 131_072, 16_384)


def test_it_is_the_longest_that_costs_under_a_tenth():
    shape = require_preset("gpt-oss-120b:MXFP4")
    inventory = RTX_4060
    context = ranked(inventory, shape).context
    assert 32_768 < context < 131_072
    assert speed_share(inventory, shape) > 0.9
    longer = {"context": context + 8192, "kv_tokens": context + 8192}
    assert speed_share(inventory, shape, **longer) <= 0.9


def test_it_is_32768_at_a_higher_cost_and_shorter_only_where_that_does_not_fit():
    shape = require_preset("glm-4.5-air:Q4_K_M")
    tight = rig({"name": "RTX 3090", "free_gib": 12}, ram_gib=96)
    assert ranked(tight, shape).context == 32_768 and speed_share(tight, shape) < 0.9
    assert ranked(RTX_4060, shape).context < 32_768
    with pytest.raises(NoRoomError):
        ranked(RTX_4060, shape, context=32_768)


def test_the_pool_grows_past_one_context_only_if_that_is_cheap():
    shape = require_preset("qwen3-30b-a3b:Q4_K_M")
    assert speed_share(RTX_3090, shape) > 0.9
    short = dataclasses.replace(GRANITE, trained_context=32_768)
    ranking = ranked(RTX_3090, short)
    assert (ranking.context, ranking.kv_tokens) == (32_768, 4 * 32_768)


def test_it_pushes_no_weights_out_of_ram():
    ranking = ranked(cpus(8, ram_gib=5), GRANITE)
    assert 32_768 < ranking.context < 131_072 and not ranking.warnings


def test_it_stays_within_the_model_and_a_stated_pool():
    assert ranked(RTX_3090, dataclasses.replace(GRANITE, trained_context=20_000)).context == 20_000
    assert ranked(RTX_3090, GRANITE, kv_tokens=50_000).context == 50_000
