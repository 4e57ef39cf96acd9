import dataclasses
import itertools
import re

import pytest

from evener.errors import InputError, NoRoomError
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.memory import stage_memory
from testbed.machines import BIG, GRANITE, X16_AND_X1, best, cpus, ranked, rig

LONG = {"context": 32_768, "kv": "int8", "prompt_tokens": 29_000}
BOTH = ("gpu0", "gpu1")


@pytest.mark.parametrize("engine", ["evener", "strata"])
@pytest.mark.parametrize("slots", [1, 4])
@pytest.mark.parametrize("objective", ["interactive", "prompt"])
def test_a_card_on_one_lane_gets_few_layers(engine, slots, objective):
    options = {"engine": engine, "slots": slots, **LONG}
    plan = best(X16_AND_X1, objective=objective, **options)
    assert sum(s.end_layer - s.first_layer for s in plan.stages if s.device == "gpu1") <= 14
    at_22 = best(X16_AND_X1, devices=BOTH, split=(22,), chunk=8192, **options)
    assert plan.prompt_tps >= 2.5 * at_22.prompt_tps


@pytest.mark.parametrize("engine", ["evener", "strata"])
@pytest.mark.parametrize("slots", [1, 4])
def test_the_reference_rule_moves_the_split_as_it_did_in_strata(engine, slots):
    plan = best(X16_AND_X1, cost_model="reference", engine=engine, slots=slots, **LONG)
    assert plan.devices == BOTH
    assert 34 <= plan.split[0] <= 38


def test_under_the_reference_rule_wide_links_change_nothing():
    def outcome(*links):
        cards = [{"name": "Tesla P100", **links[0]}, {"name": "RTX 3090", **links[1]}]
        plans = ranked(rig(*cards), cost_model="reference").plans
        return [(plan.devices, plan.split, plan.prompt_tps, plan.decode_tps) for plan in plans]

    assert outcome({"h2d_gbps": 20}, {"h2d_gbps": 55}) == outcome({}, {})
    assert outcome({"h2d_gbps": 19}, {"h2d_gbps": 55}) != outcome({}, {})


def test_the_reference_rule_prices_a_stage_by_its_formula():
    card = {"sm_count": 100, "clock_ghz": 2, "h2d_gbps": 5}
    (stage,) = best(rig(card), cost_model="reference").stages
    mass = [(rank + 1) ** -1.2 for rank in range(stage.experts)]
    missed = sum(mass[stage.cached_experts :]) / sum(mass)
    assert stage.decode_ms == pytest.approx(48 * 72.54 / 200 + 190 * 4 * missed)


def test_on_wide_links_interactive_picks_what_decode_picks():
    cards = rig({"name": "RTX 3090", "h2d_gbps": 24}, {"name": "RTX 5080", "h2d_gbps": 50})
    options = {"devices": BOTH, **LONG}  # between orders, it also gives up 5% of decode for prefill
    assert best(cards, **options) == best(cards, objective="decode", **options)


def test_workload_follows_prompts_or_answers_as_they_dominate():
    def pick(**options):
        return best(X16_AND_X1, slots=1, context=32_768, **options).split

    long_prompt, long_answer = (
        {"prompt_tokens": 29_000},
        {"prompt_tokens": 1, "output_tokens": 30_000},
    )
    assert pick(objective="workload", output_tokens=0, **long_prompt) == pick(
        objective="prompt", **long_prompt
    )
    assert pick(objective="workload", **long_answer) == pick(objective="decode", **long_answer)


def test_an_explicit_split_is_predicted_and_never_changed():
    assert [plan.split for plan in ranked(X16_AND_X1, devices=BOTH, split=(3,)).plans] == [(3,)]
    assert {plan.split for plan in ranked(X16_AND_X1, split=(3,)).plans} == {(3,)}


def test_named_devices_are_all_used_in_their_order():
    plans = ranked(X16_AND_X1, devices=("gpu1", "gpu0")).plans
    assert {plan.devices for plan in plans} == {("gpu1", "gpu0")}


def test_a_card_that_only_slows_the_others_is_left_out():
    cards = rig({"name": "GT 730", "memory_gib": 4}, {"name": "RTX 5090"})
    assert best(cards, GRANITE, objective="prompt").devices == ("gpu1",)


def test_a_small_card_gets_a_chunk_that_fits_it():
    cards = rig({"free_gib": 24}, {"free_gib": 2.2})
    assert best(cards, devices=BOTH, split=(47,), **LONG).chunk < best(rig({}), **LONG).chunk


def test_equal_cards_keep_the_inventorys_order():
    assert best(rig({}, {}, {}), use_all_devices=True).devices == ("gpu0", "gpu1", "gpu2")


def test_speeds_are_continuous_in_the_link_speed():
    """The chunk has one size of tile, since speed takes a step where the link allows another."""
    settings = {"devices": BOTH, "split": (24,), "chunk": 2048, **LONG}
    plans = [
        best(rig({"h2d_gbps": 24}, {"h2d_gbps": gbps}), **settings) for gbps in (19.9, 20.0, 20.1)
    ]
    for slower, faster in itertools.pairwise(plans):
        assert slower.prompt_tps <= faster.prompt_tps < 1.006 * slower.prompt_tps
        assert slower.decode_tps <= faster.decode_tps < 1.006 * slower.decode_tps


def test_pcie_frac_moves_decode_misses_and_leaves_prompts_alone():
    slow_link = rig({"h2d_gbps": 1.6})
    on_cpu, on_link = (
        best(slow_link, chunk=4096, context=8192, pcie_frac=share) for share in (0, 1)
    )
    assert on_cpu.decode_tps > 5 * on_link.decode_tps
    assert on_cpu.prompt_tps == on_link.prompt_tps


def test_dense_attention_slows_with_the_context_and_a_window_bounds_it():
    layers = tuple(dataclasses.replace(layer, window=1024) for layer in GRANITE.layers)
    windowed = dataclasses.replace(GRANITE, layers=layers)
    near, far, far_windowed = (
        best(cpus(4), shape, prompt_tokens=tokens, context=65_536)
        for shape, tokens in ((GRANITE, 2048), (GRANITE, 60_000), (windowed, 60_000))
    )
    assert far.prompt_tps < 0.5 * near.prompt_tps < far_windowed.prompt_tps
    assert far.decode_tps < 0.5 * near.decode_tps < far_windowed.decode_tps


def test_a_slow_network_is_named_as_the_bottleneck():
    hosts = [
        Host(f"pc{i}", 128, (Device(f"gpu{i}", "RTX 4090"),), network_gbps=0.01) for i in (0, 1)
    ]
    plan = best(Inventory(tuple(hosts)), devices=BOTH, **LONG)
    assert plan.bottleneck == "network to pc1"
    assert plan.prompt_tps < 0.01e9 / (4 * 2560 * 4)


def test_measured_figures_win_over_stated_ones_and_those_over_the_catalog():
    stated = {"sm_count": 20, "clock_ghz": 1, "memory_gbps": 200, "pcie_gen": 3, "pcie_width": 4}
    measured = {"prompt_gflops": 500, "decode_gbps": 20, "h2d_gbps": 1, "free_gib": 24}
    rankings = [ranked(rig(card)) for card in ({}, stated, stated | measured)]
    speeds = [ranking.plans[0].decode_tps for ranking in rankings]
    assert speeds[0] > speeds[1] > speeds[2]
    assert [r.plans[0].stages[0].link_gbps for r in rankings] == pytest.approx(
        [24.6, 3.07, 1], 0.01
    )
    assert "catalog" in rankings[0].estimates[0]
    assert "stated" in rankings[1].estimates[0]
    assert not any("gpu0" in estimate for estimate in rankings[2].estimates)


def test_equal_cpu_workers_get_a_balanced_split_and_a_small_chunk():
    plan = best(cpus(1, 1, cores=2, ram_gib=16), GRANITE, use_all_devices=True)
    assert (plan.devices, plan.split) == (("cpu0", "cpu1"), (12,))
    assert 128 <= plan.chunk <= 512
    assert plan.stages[0].link_gbps is None


def test_cpu_stages_share_their_hosts_cores():
    alone, apart, crowded = (
        best(cpus(*threads, cores=cores), GRANITE, use_all_devices=True).prompt_tps
        for threads, cores in (((2,), 2), ((2, 2), 4), ((2, 2), 2))
    )
    assert crowded < alone < apart / 1.6


@pytest.mark.parametrize(
    "machine", [lambda gib: cpus(8, 8, ram_gib=gib), lambda gib: rig({}, {}, ram_gib=gib)]
)
def test_weights_beyond_the_hosts_ram_cost_time_and_get_a_warning(machine):
    # 96 GiB holds the weights only because the n-gram table is not charged.
    roomy, tight = (ranked(machine(gib), use_all_devices=True) for gib in (96, 24))
    assert not roomy.warnings
    assert "from disk" in tight.warnings[0]
    assert tight.plans[0].decode_tps < roomy.plans[0].decode_tps
    assert tight.plans[0].prompt_tps < roomy.plans[0].prompt_tps


def test_a_cpu_stage_is_charged_what_the_worker_holds_and_the_embedding():
    plan = best(cpus(1, 1), GRANITE, use_all_devices=True, context=4096, kv="f32")
    for stage in plan.stages:
        layers = range(stage.first_layer, stage.end_layer)
        sizes = {"slots": 4, "context": 4096, "chunk": plan.chunk, "kv": "f32"}
        held = stage_memory(GRANITE, layers, **sizes)
        embedding = GRANITE.embedding_bytes if stage.first_layer == 0 else 0
        assert stage.memory == dataclasses.replace(held, dense_bytes=held.dense_bytes + embedding)


def test_logits_cross_the_last_cards_link_in_decode():
    def decode_ms(link_gbps):
        return 1000 / best(rig({"free_gib": 20, "h2d_gbps": link_gbps}), GRANITE).decode_tps

    megabytes = 4 * GRANITE.vocabulary / 1e6
    assert decode_ms(1) - decode_ms(20) == pytest.approx(megabytes / 1 - megabytes / 20)


def test_drafts_take_their_pending_updates_and_recorded_steps_from_the_cache():
    plain, drafting = (best(rig({"free_gib": 20}), spec=spec).stages[0].memory for spec in (0, 4))
    # A token's update in each of 36 layers: the convolution's input, and 48 keys, deltas and g.
    updates = 4 * 5 * 36 * 4 * (10_240 + 48 * (128 + 128 + 1))
    assert updates < drafting.kv_bytes - plain.kv_bytes < 1.2 * updates
    assert drafting.runtime_bytes > plain.runtime_bytes
    assert drafting.total_bytes == plain.total_bytes


@pytest.mark.parametrize("cost_model", ["physical", "reference"])
def test_a_draft_costs_more_where_its_experts_miss_the_cache(cost_model):
    roomy, tight = (
        best(rig({"free_gib": gib}), spec=4, cost_model=cost_model).draft_cost for gib in (70, 12)
    )
    assert 0 < 1.5 * roomy < tight < 1


def test_drafts_are_refused_beyond_sixteen_and_for_other_engines():
    for options in ({"spec": 17}, {"spec": -1}, {"spec": 4, "engine": "strata"}):
        with pytest.raises(InputError, match="--spec"):
            best(rig({"free_gib": 20}), **options)


def test_slots_and_buffers_are_charged_before_the_cache():
    lean, full = (
        best(rig({"free_gib": 20}), slots=slots, context=65_536, chunk=chunk, kv_tokens=2**20)
        .stages[0]
        .memory
        for slots, chunk in ((1, 512), (4, 8192))
    )
    assert full.kv_bytes == 4 * lean.kv_bytes
    assert full.expert_bytes < lean.expert_bytes
    assert full.total_bytes == lean.total_bytes == 20 * 2**30


def test_strata_keeps_a_draft_layer_last_and_can_keep_kv_on_the_host():
    options = {"devices": BOTH, "split": (24,), "slots": 1, "context": 262_144, "kv": "int8"}
    ours = best(X16_AND_X1, **options).stages
    theirs = best(X16_AND_X1, engine="strata", kv_resident=32_768, **options).stages
    extra = [b.memory.dense_bytes - a.memory.dense_bytes for a, b in zip(ours, theirs, strict=True)]
    assert extra == [BIG.embedding_bytes, BIG.draft_bytes]
    all_resident = best(X16_AND_X1, engine="strata", **options).stages
    saved = all_resident[0].memory.kv_bytes - theirs[0].memory.kv_bytes
    assert saved == 6 * 1056 * (262_144 - 32_768)


def test_llama_cpp_keeps_whole_layers_and_streams_the_rest_through_its_first_card():
    wide_first, narrow_first = (
        best(X16_AND_X1, engine="llama.cpp", devices=order, split=(24,), **LONG)
        for order in (BOTH, BOTH[::-1])
    )
    assert wide_first.prompt_tps > 5 * narrow_first.prompt_tps
    assert narrow_first.bottleneck == "gpu1 link"
    for stage in wide_first.stages:
        kept = set(range(stage.first_layer, stage.end_layer)) - set(stage.host_expert_layers)
        assert stage.memory.expert_bytes == sum(512 * BIG.layers[i].expert_bytes for i in kept)


def test_alternatives_differ_noticeably():
    plans = ranked(X16_AND_X1, engine="strata", **LONG).plans
    assert len(plans) >= 3
    for one, other in itertools.combinations(plans, 2):
        ratios = (one.prompt_tps / other.prompt_tps, one.decode_tps / other.decode_tps)
        assert set(one.devices) != set(other.devices) or any(abs(r - 1) > 0.04 for r in ratios)


def test_advice_names_a_flag_that_delivers_what_it_promises():
    ranking = ranked(X16_AND_X1, objective="decode", engine="strata", **LONG)
    gain, tolerance = re.search(
        r"prefills (\d+)% faster .* interactive --decode-tolerance ([\d.]+)\.", ranking.advice[0]
    ).groups()
    followed = best(X16_AND_X1, decode_tolerance=float(tolerance), engine="strata", **LONG)
    assert followed.prompt_tps / ranking.plans[0].prompt_tps >= 0.995 + int(gain) / 100


def test_a_context_past_the_trained_length_is_kept_and_warned_of():
    ranking = ranked(X16_AND_X1, context=400_000, slots=1)
    assert ranking.context == 400_000
    assert "262,144" in ranking.warnings[0]


@pytest.mark.parametrize("placement", [{}, {"devices": BOTH, "split": (24,)}])
def test_when_nothing_fits_the_message_gives_the_shortfall_and_what_to_lower(placement):
    cards = rig({"memory_gib": 24, "free_gib": 8}, {"memory_gib": 24, "free_gib": 8})
    with pytest.raises(
        NoRoomError, match=r"needs .* has 8.0 GiB free: .* short.*--context.*--kv-tokens.*--slots"
    ):
        ranked(cards, context=262_144, kv_tokens=2**20, **placement)


@pytest.mark.parametrize("short_mib", [0.3, 20])
def test_a_small_shortfall_shows_in_the_sizes_that_the_message_gives(short_mib):
    options = {"slots": 1, "chunk": 128, "context": 8192}
    memory = best(rig({}), **options).stages[0].memory
    free_gib = (memory.total_bytes - memory.expert_bytes) / 2**30 - short_mib / 1024
    with pytest.raises(NoRoomError, match=f": {short_mib} MiB short") as error:
        ranked(rig({"free_gib": free_gib}), **options)
    needs, has = re.search(r"needs ([\d.]+) GiB .* has ([\d.]+) GiB", str(error.value)).groups()
    assert float(needs) > float(has)


def test_when_the_weights_alone_do_not_fit_a_lower_context_is_not_suggested():
    with pytest.raises(NoRoomError, match="To fit, use a smaller quantisation"):
        ranked(rig({"free_gib": 3}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": ("gpu9",)}, "no 'gpu9' among gpu0, gpu1"),
        ({"split": (12, 24)}, "3 stages for 2 devices"),
        ({"split": (48,)}, "past the model's last layer, 47"),
        ({"context": 100, "prompt_tokens": 200}, "200 is more than --context 100"),
        ({"kv_resident": 32_768, "engine": "llama.cpp"}, "has no --kv-resident"),
        ({"kv_resident": 2303}, "Use 2304 or more"),
        ({"kv_resident": 20_000, "spec": 4}, "with 4 drafts. Use 20736 or more"),
        (
            {"context": 4096, "kv_tokens": 4095},
            "4095 cannot hold one conversation of --context 4096",
        ),
        ({"kv_tokens": 4096}, "--context 8192"),
        ({"kv_tokens": 8192, "engine": "llama.cpp"}, "--kv-tokens is Evener's"),
        ({"engine": "strata", "kv": "f32"}, "no f32"),
        ({"decode_tolerance": float("nan")}, "--decode-tolerance should be"),
    ],
)
def test_wrong_options_get_one_clear_message(options, message):
    with pytest.raises(InputError, match=message):
        ranked(X16_AND_X1, **options)


def test_a_model_past_the_layer_limit_is_refused():
    with pytest.raises(InputError, match="from 1 to 160, not 192"):
        ranked(X16_AND_X1, dataclasses.replace(BIG, layers=BIG.layers * 4))


def test_a_limited_unified_card_leaves_the_rest_of_the_ram_to_the_cpu():
    card = Device("gpu0", "integrated", memory_gib=16, free_gib=2, unified=True)
    host = Host("a", ram_gib=16, devices=(card, *cpus(1).hosts[0].devices))
    plan = best(Inventory((host,)), GRANITE, devices=("gpu0", "cpu0"), split=(4,), context=512)
    assert plan.stages[1].free_bytes == 14 * 2**30
