"""The expert cache in decode and in short prefills, where the host routes each layer."""

from itertools import starmap
from unittest import mock

import numpy as np
import pytest

from evener.errors import InputError, NoRoomError
from evener.ggml import Type
from evener.pipeline.step import Lane, Row, Step
from evener.planning import memory
from testbed.stages import Stages, decode, finish, prompt
from testbed.tight_cards import refuse_to_pin, settle
from worker_svc.backends.ggml.device import Copy
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts import runners
from worker_svc.backends.ggml.tensor import TensorLayout
from worker_svc.meter import Meter

LAYERS = 3
TOP_K = 2


@pytest.fixture(scope="module")
def model(models):
    return models("granitemoe")


@pytest.fixture
def compiled(monkeypatch):
    """Return a list that gains each executor which records a program."""
    executors = []

    def compile_program(executor, *rest, original=Executor._compile):
        executors.append(executor)
        return original(executor, *rest)

    monkeypatch.setattr(Executor, "_compile", compile_program)
    return executors


@pytest.mark.parametrize("pcie_frac", [0, 0.5, 1, None])
@pytest.mark.parametrize("cached", [0, 0.2, 0.5, 0.9, 1])
def test_logits_match_while_the_cache_adapts(card, checked, model, cached, pcie_frac):
    stages = checked(card.gpu, model, cached=cached, pcie_frac=pcie_frac)
    before = stages.experts.cache.slot_of.copy()
    stages.converse(30)
    stages.assert_matches_reference()
    assert (stages.experts.cache.slot_of != before).any() == (0 < cached < 1)


@pytest.mark.parametrize("pins", [False, True], ids=["bounced", "pinned"])
def test_logits_match_through_buffers_of_one_expert_and_three_choices(
    card, checked, models, monkeypatch, pins
):
    model = models("granitemoe", expert_format="Q4_0")
    if not pins:
        refuse_to_pin(card.gpu, monkeypatch)
    monkeypatch.setattr(memory, "FETCH_BUFFER_BYTES", 0)
    monkeypatch.setattr(runners, "_SMALL_STACK_CHOICES", 3)
    stages = checked(card.gpu, model, (1,), cached=0.5, pcie_frac=1, kv="f16")
    stages.converse(30)
    stages.assert_matches_reference()


@pytest.mark.parametrize("fault", ["late", "wrong slot"])
def test_the_suite_notices_one_badly_fetched_expert(card, checked, model, monkeypatch, fault):
    device = card.gpu.device
    matrix_bytes = model.shape.layers[0].expert_bytes // 3
    faulty = [None] * 3  # so that the warm-up's copies are left alone

    def original(*copy, start_writes=device.start_writes):
        return start_writes([copy])

    def start_write(target, offset, address, nbytes):
        if nbytes != matrix_bytes or len(faulty) == 3:
            return original(target, offset, address, nbytes)
        faulty.append(lambda: original(target, offset, address, nbytes))
        if fault == "wrong slot":
            original(target, 0 if offset else nbytes, address, nbytes)
        return nbytes

    monkeypatch.setattr(device, "start_writes", lambda copies: sum(starmap(start_write, copies)))
    stages = checked(card.gpu, model, cached=0.5, pcie_frac=1)
    faulty.clear()
    for position in range(8):
        stages.logits((0, position, [position]))
        for write in faulty if fault == "late" else ():
            write()
            faulty[:] = [lambda: None] * 3
    with pytest.raises(AssertionError, match=r"logits differ|Rounding does not explain"):
        stages.assert_matches_reference()


def test_a_fetched_expert_is_a_hit_the_next_time(card, model):
    stages = Stages(card.gpu, model, cached=0.5, pcie_frac=1)
    decode(stages, [5])
    first = stages.figures()
    decode(stages, [5])
    second = stages.figures()
    assert first["expert_hits"] < second["expert_hits"] == LAYERS * TOP_K
    assert first["link_bytes"] and not second["link_bytes"]


@pytest.mark.parametrize("cached", [0, 0.34])
@pytest.mark.parametrize("pcie_frac", [0, 0.25, 1])
def test_pcie_frac_is_the_share_of_decode_misses_on_the_link(card, model, cached, pcie_frac):
    stages = Stages(card.gpu, model, cached=cached, pcie_frac=pcie_frac)
    decode(stages, range(7))  # the first review would add its swaps
    figures = stages.figures()
    misses = figures["expert_lookups"] - figures["expert_hits"]
    assert figures["expert_lookups"] == 7 * LAYERS * TOP_K and misses > 8
    assert figures["link_bytes"] == int(misses * pcie_frac) * model.shape.layers[0].expert_bytes
    assert (figures["cpu_experts_ms"] > 0) == (pcie_frac < 1)


def test_a_short_prefill_copies_only_experts_that_it_chose_and_shares_them(card, models):
    model = models("granitemoe", experts=32)
    stages = Stages(card.gpu, model, cached=0.25, pcie_frac=0.5)
    before = stages.experts.cache.slot_of.copy()
    stages.logits((0, 0, prompt(8)))
    missed = np.count_nonzero(stages.experts.take_routing_counts()[before.ravel() < 0])
    figures = stages.figures()
    assert figures["link_bytes"] == missed // 2 * model.shape.layers[0].expert_bytes
    assert figures["cpu_experts_ms"]
    assert (stages.experts.cache.slot_of == before).all()


@pytest.mark.parametrize(
    ("cached", "graphs", "waits"), [(1, 1, 1), (0.5, 2 * LAYERS + 1, LAYERS + 1)]
)
def test_decode_breaks_once_a_layer_or_if_all_is_cached_never(card, model, cached, graphs, waits):
    stages = Stages(card.gpu, model, cached=cached, pcie_frac=1)
    device = card.gpu.device
    decode(stages, [1, 1])
    with (
        mock.patch.object(device, "launch", wraps=device.launch) as launch,
        mock.patch.object(device, "synchronize", wraps=device.synchronize) as wait,
    ):
        decode(stages, [2, 3], start=2)
    launched = [call.args[0] for call in launch.call_args_list]
    assert (len(launched), wait.call_count) == (2 * graphs, 2 * waits)
    assert launched[:graphs] == launched[graphs:]  # which CUDA needs, to replay them
    assert stages.experts.take_routing_counts().sum() == 4 * LAYERS * TOP_K


def test_a_prefill_records_the_graphs_that_its_reply_decodes_with(card, checked, models, compiled):
    stages = checked(card.gpu, models("granitemoe", layers=6), cached=0.5, context=1024)
    decoder = stages.stages[0].backend.workspace.decode
    finish(stages.start(Step(0, Lane.MEDIUM, (Row(0, 0, prompt(40)),))))
    assert decoder in compiled
    compiled.clear()
    decode(stages, [1, 2], start=40)
    assert decoder not in compiled
    stages.assert_matches_reference()


def test_pools_stay_below_the_devices_largest_tensor(card, checked, model, monkeypatch):
    matrix_bytes = model.shape.layers[0].expert_bytes // 3
    monkeypatch.setattr(card.gpu.device, "takes_tensor", lambda nbytes: nbytes < 5 * matrix_bytes)
    stages = checked(card.gpu, model, cached=0.75)
    assert [pool.stack.slots for pool in stages.experts.cache.pool_of.values()] == [4, 4, 4]
    stages.converse(30)
    stages.assert_matches_reference()


@pytest.mark.parametrize("cached", [0.5, 1])
def test_saved_routing_counts_fill_the_cache_hottest_first(card, model, cached):
    profiled = Stages(card.gpu, model, cached=cached)
    decode(profiled, [5])
    counts = profiled.experts.take_routing_counts()
    assert counts.sum() == 6
    stages = Stages(card.gpu, model, cached=6 / 24, routing_counts=tuple(counts))
    decode(stages, [5])
    assert stages.figures()["expert_hits"] == 6


def test_routing_counts_of_the_wrong_length_are_refused(card, model):
    with pytest.raises(InputError, match="24 counts"):
        Stages(card.gpu, model, routing_counts=(1.0, 2.0))


def test_a_stage_that_cannot_fit_says_what_it_needs(card, model):
    with pytest.raises(NoRoomError, match=r"needs [\d.]+ GiB for layers 0-2.* free. Lower"):
        Stages(card.gpu.limited_to(0.0001), model)


def test_copies_larger_than_the_pinned_buffers_arrive_whole(card):
    device = card.gpu.device
    data = np.random.default_rng(0).integers(0, 256, 2**25 + 4, np.uint8)
    streamed, written = device.allocate_tensors([TensorLayout(Type.I8, data.shape)] * 2)
    cuts = (0, 9_000_004), (9_000_004, len(data))
    copies = [Copy(streamed, at, data.ctypes.data + at, end - at) for at, end in cuts]
    meter = Meter()
    settle(card.gpu)
    card.gpu.uploader.send(copies, False, meter).finish()
    device.write(written, data)
    sent = meter.take()
    assert sent["link_bytes"] == len(data) and sent["link_busy_ms"] > 0
    assert all((device.read(each, len(data)) == data).all() for each in (streamed, written))
