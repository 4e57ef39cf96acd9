"""The expert cache, its lending and its streaming."""

import weakref
from unittest import mock

import numpy as np
import pytest

from evener import ggml
from evener.errors import InputError, NoRoomError
from evener.planning import memory
from evener.planning.memory import GIB, stage_memory
from evener.planning.misses import default_pcie_frac
from tests.support.stages import Stages, expert_bytes, family_model, finish, prompt, step_of
from worker_svc import loader
from worker_svc.backends.ggml.tensor import ints
from worker_svc.backends.storage import map_bytes
from worker_svc.hardware import Gpu
from worker_svc.offload import waves
from worker_svc.offload.uploader import Part, Upload, Urgency

LAYERS, TOP_K = 3, 2


@pytest.fixture(scope="module")
def model(models):
    return models("granitemoe")


@pytest.fixture(scope="module")
def expected(model):
    return Stages.reference(model).converse(30)


@pytest.fixture
def tight(card, monkeypatch):
    """A card that holds this share of the experts only until a chunk borrows from them."""
    monkeypatch.setattr(memory, "SHORT_PREFILL_BYTES", 0)

    def limited(model, cached):
        plan = stage_memory(model.shape, range(LAYERS), slots=3, context=256, chunk=3, kv="f32")
        nbytes = plan.dense_bytes + plan.kv_bytes + plan.buffer_bytes + cached * expert_bytes(model)
        if card.gpu.runtime_bytes:
            nbytes += card.gpu.runtime_bytes + memory.card_workspace_bytes(model.shape, LAYERS, 3)
        return card.gpu.limited_to(nbytes / GIB)

    return limited


def settle(gpu: Gpu):
    """Wait for all that is queued on the link."""
    (target,) = gpu.device.allocate_tensors([ints(1)])
    for _ in range(8):  # more than there are copy workers
        gpu.uploader.send([Part(target, 0, np.zeros(4, np.uint8))], Urgency.SWAP).wait()


@pytest.mark.parametrize("pcie_frac", [0, 0.5, 1])
@pytest.mark.parametrize("cached", [0, 0.2, 0.5, 0.9, 1])
def test_logits_match_while_the_cache_adapts(card, model, expected, cached, pcie_frac):
    stages = Stages(card.gpu, model, cached=cached, pcie_frac=pcie_frac)
    before = stages.experts.cache.slot_of.copy()
    card.assert_matches(stages.converse(30), expected)
    assert (stages.experts.cache.slot_of != before).any() == (0 < cached < 1)


@pytest.mark.parametrize("pins", [False, True], ids=["staged", "pinned"])
def test_logits_match_through_rings_and_waves_far_smaller_than_a_layer(
    card, model, expected, monkeypatch, pins
):
    if card.gpu.device.is_host or not pins:  # any memory serves an emulated card as pinned
        monkeypatch.setattr(card.gpu.device, "pin", lambda _: pins)
    monkeypatch.setattr(memory, "PREFETCH_RING_BYTES", 0)
    monkeypatch.setattr(memory, "MISS_RING_BYTES", 0)
    monkeypatch.setattr(memory, "DECODE_BAY_BYTES", 0)
    monkeypatch.setattr(waves, "WAVE_ROWS", 3)
    stages = Stages(card.gpu, model, split=(1,), cached=0.5, pcie_frac=1)
    card.assert_matches(stages.converse(30), expected)


@pytest.mark.parametrize("has_arrived", [False, True], ids=["slow link", "fast link"])
def test_no_bay_is_refilled_while_a_graph_may_read_it(card, model, monkeypatch, has_arrived):
    """An emulated card's graphs end at once, so its logits would not show that race."""
    gpu, being_read, sent_beside_a_graph = card.gpu, [], []

    def run(runner, launched, run=waves.WaveRunner.run):
        run(runner, launched)
        being_read.extend(wave.stack.down.struct.data for wave in launched)

    def synchronize(synchronize=gpu.device.synchronize):
        synchronize()
        being_read.clear()

    def send(parts, *how, send=gpu.uploader.send):
        parts = list(parts)
        bay = parts[0].target
        assert not any(0 <= at - bay.struct.data < bay.layout.nbytes for at in being_read)
        sent_beside_a_graph.append(bool(being_read))
        return send(parts, *how)

    monkeypatch.setattr(memory, "PREFETCH_RING_BYTES", 0)
    monkeypatch.setattr(Upload, "done", lambda _: has_arrived)
    monkeypatch.setattr(waves.WaveRunner, "run", run)
    monkeypatch.setattr(gpu.device, "synchronize", synchronize)
    monkeypatch.setattr(gpu.uploader, "send", send)
    Stages(gpu, model, cached=0).logits((0, 0, prompt(64)))
    assert any(sent_beside_a_graph) == has_arrived


@pytest.mark.parametrize(
    ("cached", "ram_share", "is_pinned"), [(0.5, 0.7, True), (0.5, 0.8, False), (1, 0.7, False)]
)
def test_experts_are_pinned_if_some_can_miss_and_ram_has_room_to_spare(
    card, model, monkeypatch, cached, ram_share, is_pinned
):
    model_bytes = sum(tensor.nbytes for tensor in model.tensors.values())
    monkeypatch.setattr(loader, "available_ram_bytes", lambda: model_bytes / ram_share)
    with mock.patch.object(card.gpu.device, "pin", wraps=card.gpu.device.pin) as pin:
        Stages(card.gpu, model, cached=cached)
    assert pin.called == is_pinned


def test_memory_is_unpinned_before_it_is_unmapped(card, model, monkeypatch):
    """Else a later file that is mapped there would be copied from the old one's pages."""
    data, events = map_bytes(model.tensors["blk.0.ffn_down_exps.weight"]).reshape(8, -1), []
    weakref.finalize(data.base.base.obj, events.append, "unmapped")
    monkeypatch.setattr(ggml, "extension", lambda _, name, __: lambda *_: [events.append(name)])
    assert card.gpu.device.pin(data)
    del data
    assert events == ["backend_register_host_buffer", "backend_unregister_host_buffer", "unmapped"]


def test_pools_are_sharded_below_the_devices_largest_tensor(card, model, expected, monkeypatch):
    matrix_bytes = model.shape.layers[0].expert_bytes // 3
    monkeypatch.setattr(card.gpu.device, "max_tensor_bytes", 11 * matrix_bytes)
    stages = Stages(card.gpu, model, cached=0.75)
    stacks = [stages.experts.cache.stack(layer) for layer in range(LAYERS)]
    assert [stack.down.shape[0] for stack in stacks] == [6, 6, 6]
    card.assert_matches(stages.converse(30), expected)


@pytest.mark.parametrize("overtaker", [1, 20], ids=["decode", "short prompt"])
def test_logits_match_when_a_step_overtakes_a_streaming_chunk(card, models, tight, overtaker):
    model = models("granitemoe", experts=32)
    stages = Stages(tight(model, 0.8), model, cached=0.8, pcie_frac=0.5)
    reference, (stage,) = Stages.reference(model), stages.stages
    chunk = stage.run(step_of((0, 0, prompt(64))), None, all_logits=True)
    for turn in range(2):
        next(chunk)
        assert stages.experts.cache.is_lending
        row = 1, turn * overtaker, prompt(overtaker, turn)
        card.assert_matches(stages.logits(row), reference.logits(row))
    card.assert_matches(finish(chunk), reference.logits((0, 0, prompt(64))))


@pytest.mark.parametrize("pcie_frac", [0, 0.25, 1])
def test_pcie_frac_is_the_share_of_decode_misses_that_cross_the_link(card, model, pcie_frac):
    stages = Stages(card.gpu, model, cached=0, pcie_frac=pcie_frac)
    for position in range(10):
        stages.logits((0, position, [position]))
    figures = stages.figures()
    assert (figures["expert_lookups"], figures["expert_hits"]) == (60, 0)
    assert figures["link_bytes"] == 60 * pcie_frac * model.shape.layers[0].expert_bytes
    assert (figures["cpu_experts_ms"] > 0) == (pcie_frac < 1)


def test_q2_0_misses_follow_the_planners_share_of_a_narrow_link(card, tmp_path):
    model = family_model(tmp_path, "granitemoe", {"": "Q2_0"})
    stages = Stages(card.gpu, model, link_gbps=1.6, cached=0)
    for position in range(25):
        stages.logits((0, position, [position]))
    fetched = stages.figures()["link_bytes"] // model.shape.layers[0].expert_bytes
    assert fetched == int(25 * LAYERS * TOP_K * default_pcie_frac(1.6)) == 6


def test_a_chunk_streams_each_uncached_expert_once_whatever_pcie_frac_says(card, model):
    stages = Stages(card.gpu, model, cached=0.5, pcie_frac=0, chunk=200)
    is_uncached = stages.experts.cache.slot_of.ravel() < 0
    stages.logits((0, 0, prompt(200)))
    counts = stages.experts.take_routing_counts()
    assert counts[: 2 * 8].all()  # these layers are prefetched, before anyone knows their routing
    uncached = np.count_nonzero(counts[is_uncached])
    figures = stages.figures()
    assert figures["link_bytes"] == uncached * model.shape.layers[0].expert_bytes
    assert not figures["cpu_experts_ms"]
    assert 0 < figures["expert_hits"] < figures["expert_lookups"] == 200 * TOP_K * LAYERS


def test_a_paused_chunk_has_the_link_fetch_its_next_layer(card, model):
    stages = Stages(card.gpu, model, cached=0.5)
    chunk = stages.stages[0].run(step_of((0, 0, prompt(64))), None)
    next(chunk)
    settle(card.gpu)
    stages.figures()
    next(chunk)
    figures = stages.figures()
    assert figures["link_bytes"] and not figures["link_wait_ms"]


@pytest.mark.parametrize(("cached", "graphs", "waits"), [(1, 1, 0), (0.5, 2 * LAYERS + 1, LAYERS)])
def test_decode_breaks_once_a_layer_or_if_all_is_cached_never(card, model, cached, graphs, waits):
    stages, device = Stages(card.gpu, model, cached=cached, pcie_frac=0), card.gpu.device
    for position in range(2):
        stages.logits((0, position, [1]))
    with (
        mock.patch.object(device, "launch", wraps=device.launch) as launch,
        mock.patch.object(device, "wait_for_read", wraps=device.wait_for_read) as wait,
    ):
        stages.logits((0, 2, [2]))
        stages.logits((0, 3, [3]))
    launched = [call.args for call in launch.call_args_list]
    assert (len(launched), wait.call_count) == (2 * graphs, 2 * (waits + 2))  # logits, routing
    assert launched[:graphs] == launched[graphs:]  # which CUDA needs, to replay them
    assert stages.experts.take_routing_counts().sum() == 4 * LAYERS * TOP_K


def test_a_prefill_with_room_for_every_expert_is_one_graph_a_layer(card, model):
    stages, device = Stages(card.gpu, model), card.gpu.device
    with mock.patch.object(device, "launch", wraps=device.launch) as launch:
        stages.logits((0, 0, prompt(64)))
    figures = stages.figures()
    assert launch.call_count == LAYERS
    assert figures["expert_hits"] == figures["expert_lookups"] == 64 * LAYERS * TOP_K
    streamed = Stages(card.gpu, model, cached=0)
    streamed.logits((0, 0, prompt(64)))
    counts = (each.experts.take_routing_counts() for each in (stages, streamed))
    assert np.abs(np.subtract(*counts)).sum() <= 8  # of 384, for near ties


@pytest.mark.parametrize("cached", [0.5, 1])
def test_saved_routing_counts_fill_the_cache_hottest_first(card, model, cached):
    profiled = Stages(card.gpu, model, cached=cached)
    profiled.logits((0, 0, [5]))
    counts = profiled.experts.take_routing_counts()
    assert counts.sum() == 6
    assert not profiled.experts.take_routing_counts().any()
    stages = Stages(card.gpu, model, cached=(6 + TOP_K) / 24, routing_counts=tuple(counts))
    stages.logits((0, 0, [5]))
    assert stages.figures()["expert_hits"] == 6


def test_routing_counts_of_the_wrong_length_are_refused(card, model):
    with pytest.raises(InputError, match="24 counts"):
        Stages(card.gpu, model, routing_counts=(1.0, 2.0))


def test_a_chunk_borrows_from_the_cache_which_then_fills_again(card, models, tight):
    model = models("granitemoe", experts=32)
    stages, reference = Stages(tight(model, 1), model), Stages.reference(model)
    rows, got, whole = (
        [(0, 0, [3]), (0, 1, prompt(64)), *((0, 65 + i, [i]) for i in range(8))],
        [],
        [],
    )
    for row in rows:
        got.append(stages.logits(row))
        settle(card.gpu)
        whole.append(all(stages.experts.cache.is_whole))
    card.assert_matches(
        np.concatenate(got), np.concatenate([reference.logits(row) for row in rows])
    )
    assert (whole[0], whole[1], whole[-1]) == (True, False, True)


def test_a_stage_that_cannot_fit_says_what_it_needs(card, model):
    with pytest.raises(NoRoomError, match=r"needs [\d.]+ GiB for layers 0-2.* free. Lower"):
        Stages(card.gpu.limited_to(0.0001), model)


def test_a_chunk_borrows_from_the_cache_and_not_from_the_reserve(card, models, tight):
    model = models("granitemoe", experts=32)
    roomy = tight(model, 50)
    reserve_bytes = roomy.free_bytes() - tight(model, 0.8).free_bytes()
    for reserved, is_lending in (0, False), (reserve_bytes, True):
        stages = Stages(roomy, model, cached=0.8, reserve_bytes=reserved)
        chunk = stages.stages[0].run(step_of((0, 0, prompt(64))), None)
        next(chunk)
        assert stages.experts.cache.is_lending == is_lending
        finish(chunk)
