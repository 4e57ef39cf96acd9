"""DeepSeek V4.1's layers read earlier layers' caches, so only some may start a stage."""

import pytest

from evener.errors import InputError
from evener.planning.memory import kv_bytes_per_token
from evener.presets import require_preset
from testbed.machines import best, ranked, rig

V41 = require_preset("deepseek-v4.1-flash:IQ2_XXS")
CUTS = [1, 2, 8, 14, 20]


def cards(count):
    return rig(*[{"free_gib": 24}] * count, ram_gib=256)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_every_plan_cuts_only_where_a_cache_begins(count):
    plans = ranked(cards(count), V41, use_all_devices=True, top=8).plans
    assert plans and {layer for plan in plans for layer in plan.split} <= set(CUTS)


def test_a_stated_split_within_a_shared_cache_is_refused_with_those_that_are_possible():
    with pytest.raises(InputError, match=r"cannot start at layer 24.* Split at 1, 2, 8, 14, 20,"):
        best(cards(2), V41, split=(24,))
    assert best(cards(2), V41, split=(24,), engine="llama.cpp").split == (24,)


def test_more_cards_than_it_has_cuts_for_are_left_out_or_refused():
    assert len(best(cards(7), V41).stages) <= len(CUTS) + 1
    with pytest.raises(InputError, match="at most 6 stages"):
        best(cards(7), V41, use_all_devices=True)


def test_only_the_kv_sources_grow_with_the_context():
    row_bytes = 2 * (512 + 128)
    assert kv_bytes_per_token(V41, range(20), "f16") == 3 * row_bytes // 2
    assert kv_bytes_per_token(V41, range(20, 40), "int8") == row_bytes


def test_its_compressed_cache_is_not_paged():
    with pytest.raises(InputError, match="--kv-resident cannot page"):
        best(cards(2), V41, kv_resident=4096)
