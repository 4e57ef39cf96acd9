"""A host's stages share one budget of RAM, and a plan prices the experts that it leaves on disk."""

import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.planning.memory import GIB
from evener.planning.ram import budget_bytes, share_out
from testbed.machines import BIG, best, cpus, ranked, rig

SIZES = {"slots": 1, "context": 8192, "prompt_tokens": 4096}
EXPERT_BYTES = sum(layer.experts * layer.expert_bytes for layer in BIG.layers)
NEEDS = st.lists(st.integers(0, 1000), min_size=3, max_size=3).map(sorted)
RIGS = {
    "card": lambda **host: rig({}, **host),
    "cards": lambda **host: rig({}, {"name": "RTX 3060", "memory_gib": 12}, **host),
    "cpus": lambda **host: cpus(8, 8, **host),
}


def planned(name, **host):
    return best(RIGS[name](**host), BIG, use_all_devices=True, **SIZES)


@given(st.integers(0, 5000), st.lists(NEEDS, min_size=1, max_size=4))
def test_all_stages_reach_one_need_before_any_passes_it(nbytes, needs):
    shares = share_out(nbytes, needs)
    assert sum(shares) <= nbytes
    for level in zip(*needs, strict=True):
        pairs = list(zip(shares, level, strict=True))
        if sum(level) <= nbytes:
            assert all(share >= need for share, need in pairs)
        else:
            assert all(share <= need for share, need in pairs)


def test_the_default_budget_leaves_the_host_room_and_none_exceeds_what_is_free():
    assert budget_bytes(64 * GIB, None) == 60 * GIB
    assert budget_bytes(8 * GIB, None) == 7 * GIB
    assert budget_bytes(64 * GIB, 63) == 63 * GIB
    assert budget_bytes(8 * GIB, 63) == 8 * GIB


@pytest.mark.parametrize("name", RIGS)
def test_less_ram_puts_more_experts_on_disk_and_slows_the_plan(name):
    plans = {gib: planned(name, ram_gib=gib) for gib in (128, 32, 20)}
    for gib, plan in plans.items():
        assert sum(x.ram_bytes + x.conversation_bytes for x in plan.stages) < gib * GIB
    assert not any(stage.disk_experts for stage in plans[128].stages)
    for more, less in itertools.pairwise(plans.values()):
        assert sum(x.disk_experts for x in more.stages) < sum(x.disk_experts for x in less.stages)
        assert more.decode_tps > less.decode_tps
    assert planned(name, ram_gib=20, disk_gbps=7).decode_tps > plans[20].decode_tps


def test_cards_and_ram_together_hold_a_model_that_neither_could():
    plan = planned("cards", ram_gib=0.95 * EXPERT_BYTES / GIB)
    assert not any(stage.disk_experts for stage in plan.stages)
    assert plan.decode_tps == planned("cards", ram_gib=256).decode_tps


@pytest.mark.parametrize("name", ["card", "cpus"])
def test_the_ram_that_a_tip_names_takes_every_expert_off_the_disk(name):
    def ranking(ram_gib):
        return ranked(RIGS[name](ram_gib=ram_gib), BIG, park_gib=1, snapshot_gib=1, **SIZES)

    tip = re.search(r"With (\d+) GiB more RAM.*decode at ([\d.]+)\.", " ".join(ranking(24).advice))
    (plan, *_) = ranking(24 + int(tip[1])).plans
    assert not any(stage.disk_experts for stage in plan.stages)
    assert plan.decode_tps == pytest.approx(float(tip[2]), rel=0.02)


def test_short_ram_leaves_equal_cpu_stages_an_even_split():
    plan = planned("cpus", ram_gib=32, cores=16)
    assert abs(plan.split[0] - len(BIG.layers) / 2) <= 1
    assert all(x.cached_experts + x.disk_experts == x.experts for x in plan.stages)


def test_a_host_of_unknown_ram_gives_no_shares():
    assert planned("card").stages[0].ram_bytes is None
