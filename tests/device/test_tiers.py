"""Experts on the card, in RAM and on disk. No mix of the three may change the logits."""

import errno
import os
import threading
from unittest import mock

import numpy as np
import pytest

from evener.errors import InputError
from evener.pipeline.step import Lane, Row, Step
from testbed.checked_stages import assert_within
from testbed.stages import (
    Stages,
    decode,
    expert_bytes,
    family_model,
    finish,
    prompt,
    spec_for,
    step_of,
)
from testbed.tight_cards import refuse_to_pin, with_stacks
from worker_svc.backends.disk import Disk
from worker_svc.backends.ggml.experts import ram
from worker_svc.backends.ggml.experts.policy import ABSENT
from worker_svc.loader import load_stage


@pytest.fixture(scope="module")
def model(models):
    return models("granitemoe", experts=16)


def tiers(model, cached, in_ram):
    return {"cached": cached, "ram_bytes": int(in_ram * expert_bytes(model))}


def ram_of(stages):
    return stages.experts.cache._ram


def talk(stages):
    """Run staged and short prefills, and decode through several reviews of the cache."""
    first = stages.logits((2, 0, prompt(64, 4)))
    return np.concatenate([first, stages.converse(26), stages.logits((2, 0, prompt(40, 5)))])


def watching_the_disk():
    return mock.patch.object(Disk, "start", autospec=True, side_effect=Disk.start)


def test_the_cpu_leaves_its_outputs_alone_until_they_are_uploaded(emulated_card, checked, model):
    """A real card runs a queued copy at any time before it is waited for. This one runs it late."""
    device = emulated_card.gpu.device
    stages = checked(emulated_card.gpu, model, **tiers(model, 0, 0.7), pcie_frac=0)
    outputs = stages.experts._runners.operands.outputs
    queued = []

    def start_write(target, *place, original=device.start_writes):
        (queued.extend if target is outputs else original)([(target, *place)])

    def after_queued(original):
        def method(*arguments):
            device.start_writes(queued)
            queued.clear()
            original(*arguments)

        return method

    waiting = {name: after_queued(getattr(device, name)) for name in ("launch", "synchronize")}
    with mock.patch.multiple(device, start_write=start_write, **waiting):
        talk(stages)
    stages.assert_matches_reference()


@pytest.mark.parametrize("in_ram", [0, 0.3, 0.7, 1])
@pytest.mark.parametrize("cached", [0, 0.2, 0.5, 1])
def test_logits_match_with_every_mix_of_tiers(card, checked, model, cached, in_ram):
    stages = checked(card.gpu, model, **tiers(model, cached, in_ram), pcie_frac=0.5)
    with watching_the_disk() as reads:
        talk(stages)
    stages.assert_matches_reference()
    assert reads.called == (cached + in_ram < 1)
    held_bytes = sum(x.slots * x.stored.expert_bytes for x in ram_of(stages).stacks.values())
    assert held_bytes <= max(in_ram, 1 / 16) * expert_bytes(model)


@pytest.mark.parametrize(("cached", "in_ram"), [(0.2, 0.2), (0.5, 0.7)])
def test_logits_are_those_of_ample_ram(card, checked, model, cached, in_ram):
    ample = checked(card.gpu, model, cached=cached, pcie_frac=1)
    short = checked(card.gpu, model, **tiers(model, cached, in_ram), pcie_frac=1)
    assert_within(ample.tolerance, short.converse(), ample.converse())


@pytest.mark.parametrize(("family", "expert_format"), [("gpt_oss", "MXFP4"), ("qwen4_exp", "Q8_0")])
@pytest.mark.parametrize("pins", [False, True], ids=["refused", "pinned"])
def test_logits_match_for_experts_of_many_parts(
    card, checked, models, monkeypatch, family, expert_format, pins
):
    model = models(family, expert_format=expert_format)
    if not pins:
        refuse_to_pin(card.gpu, monkeypatch)
    stages = checked(card.gpu, model, **tiers(model, 0.3, 0.4), pcie_frac=0.5, kv="f16")
    stages.converse(10)
    stages.assert_matches_reference()
    assert ram_of(stages).is_pinned == pins


@pytest.mark.parametrize("in_ram", [0.2, 0.6, 0.8, 0.95])
def test_logits_match_when_prefills_borrow_the_cache_and_are_overtaken(
    card, checked, model, in_ram
):
    gpu = with_stacks(card.gpu, model, 2)
    stages = checked(gpu, model, **tiers(model, 1, in_ram), pcie_frac=0.5)
    for seed in range(2):
        prefill = stages.start(Step(0, Lane.LONG, (Row(2, 0, prompt(64, seed)),)))
        next(prefill)
        decode(stages, prompt(3, seed))
        finish(prefill)
        decode(stages, prompt(20, seed))
    stages.assert_matches_reference()


def test_ram_has_the_experts_of_slots_that_a_prefill_borrows(card, checked, models):
    model = models("granitemoe", experts=16, layers=6)
    stages = checked(with_stacks(card.gpu, model, 5), model, **tiers(model, 1, 0.9))
    cache = stages.experts.cache
    with watching_the_disk() as reads:
        stages.logits((2, 0, prompt(64)))
        assert cache.is_lending
        talk(stages)
    assert not reads.called and (ram_of(stages).slot_of == ABSENT).any()
    stages.assert_matches_reference()


def test_the_card_adapts_without_the_disk_when_ram_holds_what_it_lacks(card, checked, model):
    stages = checked(card.gpu, model, **tiers(model, 0.5, 0.75), pcie_frac=0.5)
    only_on_card = ram_of(stages).slot_of == ABSENT
    with watching_the_disk() as reads:
        decode(stages, prompt(70))
    stages.assert_matches_reference()
    assert not reads.called
    assert (stages.experts.cache.slot_of[only_on_card] == ABSENT).any()


@pytest.mark.parametrize(("in_ram", "is_one_graph"), [(0.3, False), (0.75, True)])
def test_decode_is_one_graph_if_card_and_ram_together_hold_the_experts(
    one_graph_gpu, checked, model, in_ram, is_one_graph
):
    stages = checked(one_graph_gpu, model, **tiers(model, 0.5, in_ram), pcie_frac=0.5)
    before = ram_of(stages).slot_of.copy()
    device = one_graph_gpu.device
    with mock.patch.object(device, "launch", wraps=device.launch) as launch:
        decode(stages, prompt(26))
    stages.assert_matches_reference()
    assert (launch.call_count == 26) == is_one_graph
    assert (ram_of(stages).slot_of != before).any()


def test_the_hottest_of_those_that_the_card_lacks_stay_in_ram(card, model):
    stages = Stages(card.gpu, model, **tiers(model, 0, 0.25))
    decode(stages, [5])
    with watching_the_disk() as reads:
        decode(stages, [5])
    assert not reads.called


def test_a_stage_serves_while_ample_ram_fills(one_graph_gpu, checked, model, monkeypatch):
    may_fill = threading.Semaphore(0)

    def loaded(*arguments, original=ram._loaded):
        if threading.current_thread().name.startswith("fill"):
            assert may_fill.acquire(timeout=60)
        return original(*arguments)

    monkeypatch.setattr(ram, "MIN_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(ram, "_loaded", loaded)
    stages = checked(one_graph_gpu, model, cached=0.3, pcie_frac=0.5)
    for _, filled in list(ram_of(stages)._filling):
        assert not ram_of(stages).is_whole
        stages.logits((2, 0, prompt(40)))
        decode(stages, range(3))
        may_fill.release()
        filled.result()
    with watching_the_disk() as reads:
        decode(stages, range(4))
    assert ram_of(stages).is_whole and not reads.called
    stages.assert_matches_reference()


def test_a_moved_stage_reads_into_ram_only_the_layers_that_are_new_to_it(card, model):
    def load(first, end, kept):
        return load_stage(spec_for(model, first, end, cached=0.5, pcie_frac=1), card.gpu, kept=kept)

    kept = {}
    load(1, 3, kept)
    with mock.patch.object(ram, "_loaded", wraps=ram._loaded) as loaded:
        moved = load(0, 2, kept)
    whole_reads = [call for call in loaded.call_args_list if len(call.args[2]) == 16]
    assert len(whole_reads) == 1 and len(kept) == 2
    step = step_of((0, 0, prompt(40)))
    np.testing.assert_array_equal(moved.run_whole(step), load(0, 2, {}).run_whole(step))


@pytest.mark.parametrize("tokens", [1, 8, 64], ids=["decode", "short", "staged"])
def test_a_read_error_fails_the_step_and_is_explained(card, model, tokens):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    stages = Stages(card.gpu, model, **tiers(model, 0, 0.2))
    stages.logits((1, 0, prompt(3, 1)))
    with (
        mock.patch.object(os, "preadv", fail),
        pytest.raises(InputError, match=r"\.gguf cannot be read: Input/output error"),
    ):
        stages.logits((0, 0, prompt(tokens)))


def test_a_deleted_file_is_still_read_and_one_cut_short_is_an_error(card, checked, tmp_path):
    model = family_model(tmp_path, "granitemoe")
    path = model.tensors["token_embd.weight"].path
    ample = checked(card.gpu, model, cached=0.2, pcie_frac=1)
    stages = Stages(card.gpu, model, **tiers(model, 0.2, 0.2), pcie_frac=1)
    with path.open("r+b") as file:
        path.unlink()
        assert_within(ample.tolerance, stages.converse(), ample.converse())
        file.truncate(0)
    with pytest.raises(InputError, match="cut short"):
        list(stages.experts.cache.through_ram(0, np.arange(model.config.experts)))
