"""The expert cache and its streaming, on an emulated card."""

import threading

import numpy as np
import pytest
import torch

from evener.errors import InputError, NoRoomError
from evener.pipeline.step import Copy
from evener.planning.memory import GIB, buffer_bytes_per_token, stage_memory
from tests.worker_svc.stages import (
    Stages,
    assert_matches,
    expert_bytes,
    finish,
    peak_host_bytes,
    prompt,
    relative_error,
    small_model,
    step_of,
)
from worker_svc.devices.link import Link, Transfer, Urgency
from worker_svc.experts import offload
from worker_svc.hardware import Cpu, Emulated
from worker_svc.kernels import kv


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def expected(model):
    return Stages.reference(model).converse(30)


def card(nbytes=GIB):
    return Emulated(1, nbytes / GIB, link_gbps=100)


def settle(hardware):
    """Wait for all that is queued on the link."""
    target, part = torch.empty(1, dtype=torch.uint8), np.zeros(1, np.uint8)
    hardware.card.link.send(target, [part], hardware.card.mark(), Urgency.SWAP).result()


def tight(model, cached, chunk=64):
    """A card that holds this share of the experts only until a chunk borrows from them."""
    plan = stage_memory(model.shape, range(3), slots=3, context=256, chunk=3, kv="f32")
    cache = int(cached * expert_bytes(model))
    assert cache > chunk * buffer_bytes_per_token(model.shape)
    return plan.dense_bytes + plan.kv_bytes + plan.buffer_bytes + cache


@pytest.mark.parametrize("pcie_frac", [0, 0.5, 1])
@pytest.mark.parametrize("cached", [0, 0.1, 0.5, 0.9, 1])
def test_logits_match_the_reference_while_the_cache_adapts(model, expected, cached, pcie_frac):
    stages = Stages.on(card(), model, cached=cached, pcie_frac=pcie_frac)
    holders = stages.stages[0].experts._policy.holders
    before = holders.copy()
    assert_matches(stages.converse(30), expected)
    assert (holders != before).any() == (0 < cached < 1)


def test_logits_match_through_rings_far_smaller_than_a_layer(model, expected, monkeypatch):
    monkeypatch.setattr(offload, "PREFETCH_RING_BYTES", 0)
    monkeypatch.setattr(offload, "MISS_RING_BYTES", 0)
    stages = Stages.on(card(), model, split=(1,), cached=0.25, pcie_frac=1)
    assert_matches(stages.converse(30), expected)


@pytest.mark.parametrize("overtaker", [1, 20], ids=["decode", "short prompt"])
def test_logits_match_when_a_step_overtakes_a_streaming_chunk(model, overtaker):
    stages = Stages.on(card(tight(model, 0.8)), model, cached=0.8, pcie_frac=0.5)
    reference, (stage,) = Stages.reference(model), stages.stages
    with torch.inference_mode():
        chunk = stage.run(step_of((0, 0, prompt(64))), None)
        for turn in range(2):
            next(chunk)
            row = 1, turn * overtaker, prompt(overtaker, turn)
            assert_matches(stages.logits(row), reference.logits(row))
        assert_matches(stage.model.logits(finish(chunk)), reference.logits((0, 0, prompt(64))))


@pytest.mark.parametrize("pcie_frac", [0, 0.25, 1])
def test_pcie_frac_is_the_share_of_decode_misses_that_cross_the_link(model, pcie_frac):
    stages = Stages.on(card(), model, cached=0, pcie_frac=pcie_frac)
    for position in range(10):
        stages.logits((0, position, [position]))
    figures = stages.figures()
    assert (figures["expert_lookups"], figures["expert_hits"]) == (60, 0)
    assert figures["link_bytes"] == 60 * pcie_frac * model.shape.layers[0].expert_bytes
    assert (figures["cpu_experts_ms"] > 0) == (pcie_frac < 1)


def test_a_chunk_streams_each_uncached_expert_once_whatever_pcie_frac_says(model):
    stages = Stages.on(card(), model, cached=0.5, pcie_frac=0, chunk=200)
    stages.logits((0, 0, prompt(200)))
    assert stages.stages[0].experts.take_routed().all()
    figures = stages.figures()
    assert figures["link_bytes"] == expert_bytes(model) // 2
    assert not figures["cpu_experts_ms"]
    assert 0 < figures["expert_hits"] < figures["expert_lookups"] == 200 * 2 * 3


def test_a_paused_chunk_has_the_link_fetch_its_next_layer(model):
    hardware = card()
    stages = Stages.on(hardware, model, cached=0.5)
    with torch.inference_mode():
        chunk = stages.stages[0].run(step_of((0, 0, prompt(64))), None)
        next(chunk)
        settle(hardware)
        stages.figures()
        next(chunk)
    figures = stages.figures()
    assert figures["link_bytes"] and not figures["link_wait_ms"]


def test_a_miss_goes_ahead_of_queued_prefetches_and_swaps():
    order, started, go = [], threading.Event(), threading.Event()

    def carry(transfer):
        started.set()
        go.wait()
        order.append(len(transfer.target))
        return 0.0

    link = Link([carry])
    sent = [link.send(torch.empty(0), [], None, Urgency.PREFETCH)]
    started.wait()
    for size, urgency in enumerate([Urgency.SWAP, *[Urgency.PREFETCH] * 2, Urgency.MISS], 1):
        sent.append(link.send(torch.empty(size), [], None, urgency))
    go.set()
    assert [each.result().nbytes for each in sent] == [0, 1, 2, 3, 4]
    assert order == [0, 4, 2, 3, 1]


@pytest.mark.parametrize(("start", "end"), [(0, 12), (0, 3), (2, 9), (5, 12), (8, 99)])
def test_a_transfer_is_cut_across_its_parts(start, end):
    data = np.arange(12, dtype=np.uint8)
    transfer = Transfer(torch.empty(12), np.split(data, [4, 5]), None, 0.0)
    assert np.concatenate(transfer.between(start, end)).tolist() == data[start:end].tolist()


@pytest.mark.parametrize("cached", [0.5, 1])
def test_saved_routing_counts_fill_the_cache_hottest_first(model, cached):
    profiled = Stages.on(card(), model, cached=cached)
    profiled.logits((0, 0, [5]))
    counts = profiled.stages[0].experts.take_routed()
    assert counts.sum() == 6
    assert not profiled.stages[0].experts.take_routed().any()
    stages = Stages.on(card(), model, cached=0.25, routing_counts=tuple(counts))
    stages.logits((0, 0, [5]))
    assert stages.figures()["expert_hits"] == 6


def test_routing_counts_of_the_wrong_length_are_refused(model):
    with pytest.raises(InputError, match="24 counts"):
        Stages.on(card(), model, routing_counts=(1.0, 2.0))


def test_a_chunk_borrows_from_the_cache_which_then_fills_again(model):
    hardware = card(tight(model, 1))
    stages, reference = Stages.on(hardware, model), Stages.reference(model)
    experts, rows = stages.stages[0].experts, [(0, 0, [3]), (0, 1, prompt(64))]
    whole = []
    for row in [*rows, *((0, 65 + i, [i]) for i in range(12))]:
        assert_matches(stages.logits(row), reference.logits(row))
        settle(hardware)
        whole.append(experts.is_whole)
    assert (whole[0], whole[1], whole[-1]) == (True, False, True)


def test_peak_memory_stays_within_the_plan(tmp_path, monkeypatch):
    monkeypatch.setattr(offload, "PREFETCH_RING_BYTES", 0)
    monkeypatch.setattr(offload, "MISS_RING_BYTES", 0)
    monkeypatch.setattr(kv, "_zero_pages", torch.zeros)  # where the profiler sees them
    model = small_model(tmp_path, hidden=128, experts=64, top_k=4)
    planned = tight(model, 0.5, chunk=200)
    hardware = card(planned)

    def work():
        stages = Stages.on(hardware, model, cached=0.5, chunk=200)
        stages.logits((0, 0, prompt(200)))
        stages.converse()

    # Dense weights are mapped, so torch does not see them.
    dense = sum(t.nbytes for t in model.tensors.values()) - expert_bytes(model)
    # What a card's runtime allowance covers: three ring cells, and ggml's scratch for a chunk.
    runtime = 3 * model.shape.layers[0].expert_bytes + 4 * 200 * 128 * 4
    assert 0.9 * planned < peak_host_bytes(work) + dense <= planned + runtime < 1.1 * planned


def test_a_stage_that_cannot_fit_says_what_it_needs(model):
    with pytest.raises(NoRoomError, match=r"needs 0.00\d+ GiB for layers 0-2.*0.0001 free"):
        Stages.on(card(0.0001 * GIB), model)


@pytest.mark.parametrize("width", [32, 128])
def test_an_int8_cache_stays_close_to_f32_and_survives_parking(tmp_path, width):
    model = small_model(tmp_path, head_width=width, top_k=8)
    stages, exact = Stages.on(Cpu(1), model, kv="int8"), Stages.reference(model).converse()
    assert 1e-4 < relative_error(stages.converse(), exact) < 0.02
    there = stages.logits((2, 30, [1, 2]), commands=(Copy(0, 5, 35), Copy(5, 2, 30)))
    assert torch.equal(there, stages.logits((0, 30, [1, 2])))


@pytest.mark.parametrize("hardware", [Cpu(1), card()], ids=["cpu", "emulated"])
def test_q2_0_weights_run_on_the_cpu(tmp_path, hardware):
    model = small_model(tmp_path, {"": "Q2_0"}, layers=1, feed_forward=64, top_k=8)
    got = Stages.on(hardware, model, cached=0.5, pcie_frac=0.5).converse()
    assert relative_error(got, Stages.reference(model).converse()) < 0.02
