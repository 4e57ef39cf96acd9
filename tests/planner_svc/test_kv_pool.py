import pytest

from evener.errors import NoRoomError
from evener.planning.memory import KV_PADDING, kv_bytes_per_token, stage_memory
from evener.presets import require_preset
from testbed.machines import BIG, GRANITE, cpus, ranked, rig, unequal_cards

CODER = require_preset("qwen3-coder-30b-a3b:Q4_K_M")
TWO_CARDS = rig({"name": "RTX 3090"}, {"name": "RTX 3060", "memory_gib": 12})


def test_a_long_context_gets_a_plan_with_the_default_slots_sharing_a_pool():
    ranking = ranked(TWO_CARDS, CODER, context=131_072)
    assert (ranking.slots, ranking.context) == (4, 131_072)
    assert 131_072 < ranking.kv_tokens < 2 * 131_072
    assert ranking.kv_tokens % KV_PADDING == 0
    stages = ranking.plans[0].stages
    assert sum(stage.memory.kv_bytes for stage in stages) == ranking.kv_tokens * 48 * 2048
    with pytest.raises(NoRoomError, match=r"lower --kv-tokens \(524288\)"):
        ranked(TWO_CARDS, CODER, context=131_072, kv_tokens=4 * 131_072)


@pytest.mark.parametrize("machine", [TWO_CARDS, cpus(1, 1), cpus(1, 1, ram_gib=64)])
def test_where_memory_is_plenty_each_slot_has_its_context(machine):
    assert ranked(machine, CODER, context=8192, top=1).kv_tokens == 4 * 8192


def test_the_default_pool_takes_at_most_a_quarter_of_the_expert_cache():
    card = rig({"free_gib": 12})
    default, least = (ranked(card, CODER, context=2**15, kv_tokens=n) for n in (None, 2**15))
    cached = [ranking.plans[0].stages[0].cache_bytes for ranking in (default, least)]
    assert cached[0] / cached[1] == pytest.approx(0.75, abs=0.01)


def test_a_stated_split_gets_the_searched_splits_pool_unless_that_does_not_fit_it():
    searched, near, far = (
        ranked(TWO_CARDS, CODER, context=2**17, devices=("gpu0", "gpu1"), split=split).kv_tokens
        for split in (None, (28,), (16,))
    )
    assert searched == near > far


@pytest.mark.parametrize(("asked", "pool"), [(1000, 1024), (1500, 1536), (10**6, 4096)])
def test_a_stated_pool_is_padded_and_capped(asked, pool):
    assert ranked(rig({}), GRANITE, context=1000, kv_tokens=asked).kv_tokens == pool


def test_the_longest_context_stops_at_a_stated_pool():
    assert ranked(rig({}), GRANITE, max_context=True, kv_tokens=50_000).context == 50_000


@pytest.mark.parametrize("shape", [BIG, require_preset("gpt-oss-20b:MXFP4")], ids=lambda x: x.name)
def test_windows_and_recurrent_states_stay_with_their_slots(shape):
    layers = range(len(shape.layers))
    alone, shared, full = (
        stage_memory(shape, layers, slots=slots, context=8192, chunk=8, kv="f16", kv_tokens=pool)
        for slots, pool in ((1, 0), (4, 8192), (4, 0))
    )
    assert alone.kv_bytes < shared.kv_bytes
    assert full.kv_bytes == 4 * alone.kv_bytes
    assert full.kv_bytes - shared.kv_bytes == 3 * 8192 * kv_bytes_per_token(shape, layers, "f16")


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("placement", [{}, {"split": (30,)}])
def test_whatever_fits_with_one_context_gets_a_plan_by_default(seed, placement):
    cards = unequal_cards(2, seed)
    longest = ranked(cards, CODER, max_context=True, top=1, **placement).context
    for context in (longest, longest // 2):
        ranking = ranked(cards, CODER, context=context, top=1, **placement)
        assert context <= ranking.kv_tokens <= 4 * (context + KV_PADDING)
        assert all(x.memory.total_bytes <= x.free_bytes for x in ranking.plans[0].stages)
