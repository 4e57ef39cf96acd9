"""Large prefills on a card: their tiles, their staged layers, and what they borrow."""

import dataclasses
import itertools
from unittest import mock

import numpy as np
import pytest

from evener.pipeline.step import Lane, Resize, Row, Sampling, Step
from evener.planning import memory, prefill_layout
from testbed.stages import Stages, expert_bytes, family_model, finish, prompt, step_of
from testbed.tight_cards import settle, with_room, with_stacks
from worker_svc.backends.ggml.emulated import EmulatedCard
from worker_svc.backends.ggml.experts.staging import StagingStack
from worker_svc.backends.ggml.uploader import Upload
from worker_svc.hardware.devices import Gpu

LAYERS = 6
EXPERTS = 16
TOP_K = 2


@pytest.fixture(scope="module")
def model(models):
    return models("granitemoe", layers=LAYERS, experts=EXPERTS)


@pytest.fixture(autouse=True)
def every_prefill_borrows(monkeypatch):
    monkeypatch.setattr(memory, "SHORT_PREFILL_BYTES", 0)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(prefill_layout, "TILE_TOKENS", 24)
    monkeypatch.setattr(prefill_layout, "MAX_TILE_TOKENS", 24)
    monkeypatch.setattr(prefill_layout, "_kernel_scratch_bytes", lambda *_: 0)


def read_and_reply(stages, start=0):
    stages.logits((0, start, prompt(64, start)))
    for position in range(start + 64, start + 70):
        stages.logits((0, position, [position % 7]))


@pytest.mark.parametrize("stacks", [0, 1, 2, 3])
def test_logits_match_with_any_number_of_staging_stacks(card, checked, model, stacks):
    stages = checked(with_stacks(card.gpu, model, stacks), model, cached=0.9, pcie_frac=0.5)
    assert len(stages.experts.cache.loans.staging) == stacks
    read_and_reply(stages)
    read_and_reply(stages, 70)
    stages.assert_matches_reference()


@pytest.mark.parametrize("family", ["qwen4_exp", "gemma4", "gpt_oss", "deepseek_v3"])
def test_tiles_that_cut_through_rows_match(card, checked, models, small_tiles, family):
    stages = checked(card.gpu, models(family, expert_format="Q8_0"), (1,), cached=0.5, kv="f16")
    stages.logits((0, 0, prompt(37)), (1, 0, prompt(27, 1)))
    stages.logits((1, 27, prompt(61, 2)))
    stages.logits((0, 37, [3]), (1, 88, [4]))
    stages.assert_matches_reference()


def test_a_draft_layer_gets_every_tiles_states(card, tmp_path, checked, small_tiles):
    model = family_model(tmp_path, "qwen4_exp", has_draft=True)
    stages = checked(card.gpu, model, cached=0.6, spec=3, draft="auto")
    stages.logits(Row(0, 0, prompt(60), next_token=1))
    stages.assert_matches_reference()


def test_layers_of_different_formats_take_turns_in_a_staging_stack(card, checked, tmp_path):
    """Rows of 64 are no multiple of CUDA's 512, so its kernels read past each matrix."""
    kinds = itertools.cycle(["Q4_0", "Q8_0", "Q5_0", "Q4_0"])

    class ChangingFormats(dict):
        def get(self, role, default):
            return next(kinds) if role.endswith("_exps") else "F32"

    formats = ChangingFormats({"": "F32"})
    model = family_model(tmp_path, "qwen3_moe", formats, layers=5, expert_width=64)
    assert len({layer.expert_bytes for layer in model.shape.layers}) > 2
    stages = checked(card.gpu, model, cached=0.6, pcie_frac=1)
    read_and_reply(stages)
    stages.assert_matches_reference()


def test_loans_in_several_buffers_stay_within_the_room(card, checked, model, monkeypatch):
    monkeypatch.setattr(card.gpu.device, "preferred_buffer_bytes", expert_bytes(model, slice(1)))
    gpu = with_stacks(card.gpu, model, 2)
    stages = checked(gpu, model)
    cache = stages.experts.cache
    regions = [x for pool in cache.pool_of.values() for x in pool.stack.regions]
    buffers = {region.buffer for region in (*regions, *cache.loans[:-1], *cache.loans.staging)}
    assert len(buffers) > 2 and regions
    assert sum(buffer.nbytes for buffer in buffers) <= gpu.free_bytes()
    read_and_reply(stages)
    stages.assert_matches_reference()


@pytest.mark.parametrize("stacks", [2, 3])
@pytest.mark.parametrize("overtaker", [1, 8, 40], ids=["decode", "short prompt", "large prompt"])
def test_logits_match_when_steps_overtake_a_chunk_between_tiles(
    card, checked, model, small_tiles, overtaker, stacks
):
    stages = checked(with_stacks(card.gpu, model, stacks), model, cached=0.9, pcie_frac=0.5)
    chunk = stages.start(step_of((0, 0, prompt(64))))
    for turn in range(5):
        next(chunk)
        next(chunk)
        assert stages.experts.cache.is_lending
        step = step_of((1, turn * overtaker, prompt(overtaker, turn)))
        finish(stages.start(dataclasses.replace(step, lane=min(step.lane, Lane.MEDIUM))))
    finish(chunk)
    stages.logits((0, 64, [1]))
    stages.assert_matches_reference()


def test_logits_match_behind_a_link_so_slow_that_uploads_are_always_under_way(card, checked, model):
    real = card.gpu.device
    paced = EmulatedCard(1, 0.05, None if real.is_host else real.handle)
    gpu = with_stacks(Gpu(paced, card.gpu.inventory().devices[0]), model, 3)
    stages = checked(gpu, model, pcie_frac=0.5)
    read_and_reply(stages)
    read_and_reply(stages, 70)
    stages.assert_matches_reference()
    figures = stages.figures()
    assert figures["link_busy_ms"] >= 0.99 * figures["link_bytes"] / 0.05e6


@pytest.mark.parametrize("fault", ["late", "wrong slot"])
def test_the_suite_notices_one_badly_staged_expert(card, checked, model, monkeypatch, fault):
    stages = checked(card.gpu, model, cached=0.5)
    matrix_bytes = model.shape.layers[0].expert_bytes // 3

    def send(copies, *rest, original=card.gpu.uploader.send):
        copies = list(copies)
        monkeypatch.setattr(card.gpu.uploader, "send", original)
        for index, (target, offset, address, nbytes) in enumerate(copies[:3]):
            skip = matrix_bytes
            copies[index] = type(copies[0])(target, offset + skip, address + skip, nbytes - skip)
            if fault == "wrong slot":
                copies.append(type(copies[0])(target, offset + skip, address, skip))
        return original(copies, *rest)

    monkeypatch.setattr(card.gpu.uploader, "send", send)
    stages.logits((0, 0, prompt(64)))
    with pytest.raises(AssertionError, match=r"logits differ|Rounding does not explain"):
        stages.assert_matches_reference()


def test_a_layer_is_launched_only_once_its_upload_is_done(card, checked, model, monkeypatch):
    """The uploader sends nothing until the prefill waits for it, so a missing wait shows."""

    def send(copies, *rest, original=card.gpu.uploader.send):
        held = mock.Mock(Upload, ended_s=0.0)
        held.finish = lambda: original(copies, *rest).finish()
        held.is_done.return_value = False
        return held

    monkeypatch.setattr(card.gpu.uploader, "send", send)
    stages = checked(card.gpu, model, cached=0.5)
    read_and_reply(stages)
    stages.assert_matches_reference()


def test_each_uncached_expert_crosses_once_for_all_tiles_whatever_pcie_frac_says(
    card, model, small_tiles
):
    stages = Stages(card.gpu, model, cached=0.5, pcie_frac=0, chunk=200)
    staged = stages.experts.cache.slot_of[:-1]  # the last layer routes only tokens with logits
    stages.stages[0].run_whole(step_of((0, 0, prompt(200))))
    figures = stages.figures()
    assert figures["link_bytes"] == (staged < 0).sum() * model.shape.layers[0].expert_bytes
    assert not figures["cpu_experts_ms"]
    assert 0 < figures["expert_hits"] < figures["expert_lookups"] == 200 * TOP_K * (LAYERS - 1)


def test_the_link_runs_ahead_of_a_paused_chunk_and_on_into_the_next(card, model):
    stages = Stages(card.gpu, model, cached=0.5)
    staging = stages.experts._staging
    chunk = stages.start(step_of((0, 0, prompt(64))))
    next(chunk)
    assert {stack.layer for stack in staging} == {0, 1, None}
    finish(chunk)
    assert {0, 1} <= {stack.layer for stack in staging}
    held = {stack.layer: stack.upload for stack in staging}
    next(stages.start(step_of((0, 64, prompt(64)))))
    assert any(stack.layer == 1 and stack.upload is held[1] for stack in staging)


@pytest.mark.parametrize(
    ("early_s", "stacks"),
    [([-9], 2), ([9], 2), ([-9, 1e-12], 2), ([-9, 9], 3)],
    ids=["slow link", "slow card", "link hardly idles", "each waits in turn"],
)
def test_a_third_stack_is_taken_only_where_it_pays_and_is_given_up_on_demand(
    card, checked, model, monkeypatch, early_s, stacks
):
    stages = checked(with_stacks(card.gpu, model, 3), model, cached=0.5)
    leads = itertools.cycle(early_s)
    wait = StagingStack.wait

    def wait_with_a_set_lead(stack):
        wait(stack)
        return next(leads)

    monkeypatch.setattr(StagingStack, "wait", wait_with_a_set_lead)
    chunk = stages.start(step_of((0, 0, prompt(64))))
    for _ in range(4):
        next(chunk)
    assert sum(bool(stack.lease) for stack in stages.experts._staging) == stacks
    overtaker = stages.start(Step(0, Lane.MEDIUM, (Row(1, 0, prompt(40)),)))
    next(overtaker)
    assert len({stack.lease for stack in stages.experts._staging}) == 2
    finish(chunk)
    finish(overtaker)
    stages.assert_matches_reference()


@pytest.mark.parametrize(("cached", "graphs"), [(1, LAYERS), (0.5, 2 * LAYERS)])
def test_a_chunk_is_one_graph_a_layer_and_one_more_to_gather(card, model, cached, graphs):
    stages = Stages(card.gpu, model, cached=cached)
    device = card.gpu.device
    with mock.patch.object(device, "launch", wraps=device.launch) as launch:
        stages.stages[0].run_whole(step_of((0, 0, prompt(64))))
    assert graphs <= launch.call_count <= graphs + 1  # which is the next chunk's
    assert stages.experts.take_routing_counts().sum() == 64 * TOP_K * (LAYERS - 1)


def test_a_chunk_borrows_from_the_cache_which_then_fills_again_under_the_same_graphs(
    card, checked, model
):
    stages = checked(with_room(card.gpu, model, expert_bytes(model)), model)
    cache = stages.experts.cache
    device = card.gpu.device

    def launched_by_a_token(position):
        with mock.patch.object(device, "launch", wraps=device.launch) as launch:
            stages.logits((0, position, [3]))
        return [call.args[1] for call in launch.call_args_list]

    before = launched_by_a_token(0)
    stages.logits((0, 1, prompt(64)))
    assert cache.is_lending and 0 < len(cache.resident_layers) < LAYERS
    for position in range(65, 69):
        stages.logits((0, position, [1]))
        settle(card.gpu)
    assert len(cache.resident_layers) == LAYERS
    assert launched_by_a_token(69) == before
    stages.assert_matches_reference()


def test_a_pool_comes_back_zeroed(card, model, monkeypatch):
    """CUDA's kernels read on into the next slot, where a prefill's leavings could be NaN."""
    stages = Stages(with_stacks(card.gpu, model, 2), model, pcie_frac=0)
    stages.logits((0, 0, prompt(64)))
    lent = [pool for pool in stages.experts.cache.pool_of.values() if pool.is_lent]
    parts = [part for pool in lent for part in pool.stack.raw]
    assert any(card.gpu.device.read(part, part.shape[0]).any() for part in parts)
    settle(card.gpu)
    monkeypatch.setattr(card.gpu.device, "upload", lambda *_: 1e-3)
    stages.logits((0, 64, [1]))
    assert not any(card.gpu.device.read(part, part.shape[0]).any() for part in parts)
    stages.stages[0].backend.close()


def test_a_chunk_borrows_from_the_cache_and_not_from_the_reserve(card, model):
    roomy = with_room(card.gpu, model, 50 * expert_bytes(model))
    tight = with_room(card.gpu, model, 0.8 * expert_bytes(model))
    for reserved, is_lending in (0, False), (roomy.free_bytes() - tight.free_bytes(), True):
        stages = Stages(roomy, model, cached=0.8, reserve_bytes=reserved)
        stages.logits((0, 0, prompt(64)))
        assert stages.experts.cache.is_lending == is_lending


def test_a_prefill_survives_another_slot_taking_most_of_its_room(card, tmp_path):
    """The prefill records decode graphs ahead, which must suit the room that is left."""
    model = family_model(tmp_path, "qwen3_moe", layers=4, trained_context=8192)
    sizes = {"slots": 2, "context": 4096, "kv_tokens": 4096, "chunk": 512}
    stages = Stages(card.gpu, model, cached=0.5, **sizes)
    (stage,) = stages.stages
    stage.run_whole(Step(1, Lane.SHORT, (), (Resize(0, 256), Resize(1, 512))))
    prefill = stage.run(Step(2, Lane.MEDIUM, (Row(1, 0, prompt(300), Sampling()),)), None)
    next(prefill)
    stage.run_whole(Step(3, Lane.SHORT, (), (Resize(0, 3584),)))
    assert stage.backend.extents[1] == 512
    assert np.isfinite(finish(prefill)).all()
