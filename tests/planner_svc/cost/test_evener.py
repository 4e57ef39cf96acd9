"""The cost model follows what Evener's workers do with tiles, staging stacks and misses."""

import itertools

import numpy as np
import pytest

from evener.planning.memory import GIB, hand_off_bytes_per_token
from evener.planning.prefill_layout import staging_stack_bytes
from testbed.machines import BIG, GRANITE, best, cpus, model_of, ranked, rig

FLASH_NEXT = model_of(48)
STACK_BYTES = staging_stack_bytes(GRANITE)


def granite_stage(free_bytes, link_gbps, chunk=1024, **options):
    card = {"free_gib": free_bytes / GIB, "runtime_gib": 0, "h2d_gbps": link_gbps}
    sizes = {"slots": 1, "context": 8192, "prompt_tokens": 4096} | options
    return best(rig(card), GRANITE, chunk=chunk, **sizes).stages[0]


def without_experts(stage):
    return stage.memory.total_bytes - stage.memory.expert_bytes


def test_buffers_and_two_stacks_borrow_whole_pools_however_little_room_is_lacking():
    roomy = granite_stage(10 * GIB, 0.03)
    tight = granite_stage(roomy.memory.total_bytes - 2**20, 0.03)
    assert tight.cached_experts == tight.experts
    assert tight.memory.buffer_bytes == roomy.memory.buffer_bytes + 2 * STACK_BYTES
    # The model's last layer runs no experts in a chunk.
    assert tight.prompt_ms == pytest.approx(3 * STACK_BYTES * 23 / 24 / 0.03e6, rel=0.01)


@pytest.mark.parametrize(("stacks", "overlaps"), [(2, True), (1, False), (0, False)])
def test_the_link_hides_behind_compute_only_with_two_stacks(stacks, overlaps):
    free_bytes = without_experts(granite_stage(10 * GIB, 1)) + (stacks + 0.01) * STACK_BYTES
    compute_ms = granite_stage(free_bytes, 1000).prompt_ms
    link_gbps = 23 * STACK_BYTES / (0.8 * compute_ms) / 1e6
    expected_ms = compute_ms * (1 if overlaps else 1.8)
    assert granite_stage(free_bytes, link_gbps).prompt_ms == pytest.approx(expected_ms, rel=0.03)


@pytest.mark.parametrize(("stacks", "crossings"), [(2, 1), (0, 4)])
def test_experts_cross_once_for_a_chunks_tiles_only_with_a_stack(stacks, crossings):
    sizes = {"chunk": 8192, "prompt_tokens": 8192}
    free_bytes = (
        without_experts(granite_stage(10 * GIB, 1, **sizes)) + (stacks + 0.01) * STACK_BYTES
    )
    stage = granite_stage(free_bytes, 0.01, **sizes)
    assert stage.prompt_ms == pytest.approx(crossings * 23 * STACK_BYTES / 0.01e6, rel=0.01)


def test_a_short_prefill_shares_its_misses_with_the_cpu():
    slow_link = rig({"h2d_gbps": 1.6})
    shared, on_link = (best(slow_link, chunk=128, pcie_frac=share) for share in (None, 1))
    assert shared.prompt_tps > 5 * on_link.prompt_tps


def test_a_cpu_stage_gains_nothing_from_a_chunk_of_several_tiles():
    one, four = (best(cpus(8), BIG, chunk=size, prompt_tokens=8192) for size in (2048, 8192))
    assert four.prompt_tps == pytest.approx(one.prompt_tps, rel=0.001)


@pytest.mark.parametrize(("link_gbps", "chunk"), [(24, 8192), (9, 16_384), (1.6, 32_768)])
def test_a_chunk_grows_past_8192_tokens_only_as_far_as_the_link_needs(link_gbps, chunk):
    card = rig({"name": "RTX 3090", "h2d_gbps": link_gbps})
    assert best(card, FLASH_NEXT, prompt_tokens=65_536, slots=1).chunk == chunk


def test_a_split_takes_no_chunk_whose_activations_would_crowd_the_hosts_ram():
    def ranking(ram_gib, **options):
        cards = rig(*[{"free_gib": 26, "h2d_gbps": 0.4}] * 2, ram_gib=ram_gib)
        sizes = {"prompt_tokens": 200_000, "slots": 1, "split": (24,)}
        return ranked(cards, FLASH_NEXT, **sizes, **options)

    assert ranking(64).plans[0].chunk == 32_768
    chunk = ranking(16).plans[0].chunk
    assert 4 * chunk * hand_off_bytes_per_token(FLASH_NEXT) <= 16 * GIB / 4
    assert "from disk" in ranking(20, chunk=32_768).warnings[0]


def test_a_hand_off_between_processes_delays_a_prompt_once_and_no_stage():
    plan = best(rig({}, {}), FLASH_NEXT, split=(24,), chunk=8192, prompt_tokens=65_536, slots=1)
    times_ms = [stage.prompt_ms for stage in plan.stages]
    stages_ms = sum(times_ms) + 7 * max(times_ms)
    hand_off_ms = 8192 * hand_off_bytes_per_token(FLASH_NEXT) / 0.7e6
    assert 1000 * 65_536 / plan.prompt_tps == pytest.approx(stages_ms + hand_off_ms)


def test_rare_misses_each_go_to_the_faster_of_the_link_and_the_cpu():
    def decode_ms(free_gib, pcie_frac):
        card = rig({"free_gib": free_gib, "h2d_gbps": 4}, memory_gbps=5)
        return best(card, FLASH_NEXT, context=8192, pcie_frac=pcie_frac).stages[0].decode_ms

    def gain_share(free_gib):
        """Of what an exact share of the bytes would gain over the CPU alone."""
        on_cpu, whole, exact = (decode_ms(free_gib, share) for share in (0, None, 4 / 9))
        return (on_cpu - whole) / (on_cpu - exact)

    assert 0 < gain_share(40) < 0.05
    assert 0.8 < gain_share(7) < 1


@pytest.mark.parametrize("link_gbps", [24, 1.6])
def test_more_memory_slows_a_prefill_only_where_it_changes_the_layout(link_gbps):
    def plan(free_gib):
        card = rig({"name": "RTX 3090", "h2d_gbps": link_gbps, "free_gib": free_gib})
        return best(card, FLASH_NEXT, chunk=8192, context=16_384, slots=1)

    plans = [plan(gib) for gib in [*np.arange(8, 14, 0.25), *range(50, 62)]]
    for less, more in itertools.pairwise(plans):
        buffers = {each.stages[0].memory.buffer_bytes for each in (less, more)}
        assert len(buffers) > 1 or more.prompt_tps * (1 + 1e-6) >= less.prompt_tps


def test_only_a_card_whose_link_keeps_up_spends_its_cache_on_large_tiles():
    def buffer_bytes(link_gbps):
        card = rig({"name": "RTX 3090", "h2d_gbps": link_gbps})
        return best(card, FLASH_NEXT, chunk=8192, slots=1).stages[0].memory.buffer_bytes

    assert buffer_bytes(6) + 2 * GIB < buffer_bytes(50)
