"""What the cost model knows of each engine, and of the cards that run it."""

import dataclasses

import pytest

from evener.errors import InputError
from evener.planning.work import touched_experts
from testbed.machines import BIG, GRANITE, best, cpus, model_of, ranked, rig

X16 = {"name": "RTX 3090", "pcie_gen": 4, "pcie_width": 16}
X4 = {"name": "RTX 3060", "pcie_gen": 4, "pcie_width": 4}


@pytest.mark.parametrize("cards", [(X16, X4), (X4, X16)])
@pytest.mark.parametrize("use_all_devices", [False, True])
def test_llama_cpp_streams_through_the_wide_link_by_default(cards, use_all_devices):
    plan = best(rig(*cards), engine="llama.cpp", use_all_devices=use_all_devices)
    assert plan.stages[0].name == "RTX 3090"


def test_llama_cpps_cache_displaces_whole_layers_and_pays_on_a_wide_link_only():
    def plans(gbps):
        card = rig({"h2d_gbps": gbps})
        return [best(card, engine="llama.cpp", moe_cache_mib=mib) for mib in (0, 12_000)]

    plain, cached = plans(48)
    assert len(cached.stages[0].host_expert_layers) > len(plain.stages[0].host_expert_layers)
    assert cached.stages[0].memory.total_bytes <= 24 * 2**30
    assert cached.stages[0].hit_rate > 2 * plain.stages[0].hit_rate
    assert cached.decode_tps > 1.3 * plain.decode_tps
    plain, cached = plans(3)
    assert cached.decode_tps < 0.5 * plain.decode_tps
    with pytest.raises(InputError, match="Add --engine llama"):
        best(rig({}), moe_cache_mib=1000)


def test_strata_is_planned_for_the_slots_that_it_runs():
    eight, sixteen = (ranked(rig({}), engine="strata", slots=slots) for slots in (8, 16))
    assert sixteen.plans[0].stages[0].memory == eight.plans[0].stages[0].memory
    assert not eight.warnings
    assert "runs 8 slots, not 16" in sixteen.warnings[0]
    assert not ranked(rig({}, {}), engine="strata", slots=16, use_all_devices=True).warnings


def test_strata_short_of_ram_keeps_no_copy_of_its_cached_experts():
    def planned(ram_gib):
        return ranked(rig({"name": "RTX 5090"}, ram_gib=ram_gib), model_of(48), engine="strata")

    assert not planned(42).warnings
    assert planned(42).plans[0].prompt_tps == planned(128).plans[0].prompt_tps
    assert "from disk" in planned(16).warnings[0]


def test_a_stated_split_for_strata_says_that_it_goes_without_the_low_ram_mode():
    ranking = ranked(rig({}, {}, ram_gib=32), model_of(48), engine="strata", split=(24,))
    assert "without Strata's --resident-experts" in ranking.warnings[0]


@pytest.mark.parametrize(("gbps", "pays"), [(48, True), (3, False)])
def test_llama_cpp_gets_its_expert_cache_where_that_pays(gbps, pays):
    card = rig({"h2d_gbps": gbps})
    chosen, plain = (ranked(card, engine="llama.cpp", moe_cache_mib=mib) for mib in (None, 0))
    assert bool(chosen.moe_cache_mib) == pays
    assert (chosen.plans[0].decode_tps > 1.3 * plain.plans[0].decode_tps) == pays


@pytest.mark.parametrize("engine", ["strata", "llama.cpp"])
def test_a_sliding_windows_kv_does_not_grow_with_the_context(engine):
    layers = [dataclasses.replace(x, window=128 * (i % 2)) for i, x in enumerate(GRANITE.layers)]
    whole, half = (
        best(rig({}), shape, engine=engine, context=131_072, chunk=512).stages[0].memory.kv_bytes
        for shape in (GRANITE, dataclasses.replace(GRANITE, layers=tuple(layers)))
    )
    assert half == pytest.approx(whole / 2, rel=0.01)


@pytest.mark.parametrize("name", ["Tesla P40", "Tesla V100", "RX 7900 XTX", "a card of no catalog"])
def test_sparse_attention_is_dense_in_prefill_on_cards_without_its_kernel(name):
    def kept(name):
        """The share of each speed that is left at eight times the depth."""
        near, far = (
            best(rig({"name": name, "free_gib": 100}), BIG, prompt_tokens=tokens, slots=1)
            for tokens in (32_000, 256_000)
        )
        return far.prompt_tps / near.prompt_tps, far.decode_tps / near.decode_tps

    assert kept(name)[0] < 0.7 < 0.9 < kept("RTX 2080 Ti")[0]
    assert kept(name)[1] > 0.85


def test_one_token_touches_its_top_k_and_a_batch_fewer_than_even_routing_would():
    assert touched_experts(256, 8, 1) == pytest.approx(8)
    assert 0.6 * 256 < touched_experts(256, 8, 512) < 0.8 * 256
    assert touched_experts(8, 8, 512) == 8


@pytest.mark.parametrize("objective", ["interactive", "decode", "prompt", "workload"])
@pytest.mark.parametrize("split", [(15,), (10, 20)])
def test_equal_workers_share_a_prompt_of_one_chunk_evenly(objective, split):
    workers = cpus(*[1] * (len(split) + 1))
    options = {"use_all_devices": True, "prompt_tokens": 100, "objective": objective}
    assert best(workers, model_of(30), **options).split == split
