"""A KV pool that the slots share, and keys and values on the host, change no logits."""

import random

import numpy as np
import psutil
import pytest

from evener.pipeline.step import Copy, Free, Resize
from testbed.stages import Stages, family_model, finish, prompt, step_of
from worker_svc.backends.ggml.host_kv import PageTable
from worker_svc.hardware.devices import Cpu

SIZES = {"context": 1024, "chunk": 256}


def share_a_pool(stages, resizes):
    """Slots grow, shrink and take over each other's rows, so that extents move both ways."""
    held, parts = [0, 0, 0], []
    for seed, (rooms, slot, count) in enumerate(
        [
            ({0: 256, 1: 256, 2: 256}, 2, 40),
            ({}, 1, 250),
            ({}, 0, 30),
            ({1: 768}, 1, 20),
            ({0: 0, 2: 512}, 2, 230),
            ({1: 512, 0: 256}, 0, 9),
        ]
    ):
        commands = tuple(Resize(*each) for each in rooms.items()) if resizes else ()
        held = [min(tokens, rooms.get(at, tokens)) for at, tokens in enumerate(held)]
        parts.append(stages.logits((slot, held[slot], prompt(count, seed)), commands=commands)[-3:])
        held[slot] += count
        parts.append(stages.logits(*((at, n, [seed]) for at, n in enumerate(held) if n)))
        held = [tokens and tokens + 1 for tokens in held]
    return np.concatenate(parts)


@pytest.mark.parametrize(
    ("family", "kv"), [("granitemoe", "int8"), ("qwen4_exp", "f16"), ("deepseek_v3", "f16")]
)
def test_a_shared_pool_changes_no_logits(card, checked, models, family, kv):
    stages = checked(card.gpu, models(family), (1,), kv=kv, kv_tokens=1280, **SIZES)
    share_a_pool(stages, resizes=True)
    stages.assert_matches_reference()
    assert stages.stages[1].backend.extents == [256, 512, 512]


def test_a_paused_chunk_follows_its_rows_when_another_slot_grows(card, checked, models):
    """Its next layer has been recorded by then."""
    stages = checked(card.gpu, models("granitemoe"), kv_tokens=1280, **SIZES)
    stages.logits((1, 0, prompt(30)), commands=(Resize(0, 256), Resize(1, 256), Resize(2, 256)))
    chunk = stages.start(step_of((1, 30, prompt(40, 1))))
    next(chunk)
    stages.logits((0, 0, [1]), commands=(Resize(0, 768),))
    finish(chunk)
    stages.logits((1, 70, prompt(20, 2)))
    stages.assert_matches_reference()


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_a_shared_pool_changes_no_logits_where_each_head_has_a_plane(models, family):
    shared = Stages(Cpu(1), models(family), kv_tokens=1280, **SIZES)
    apart = Stages(Cpu(1), models(family), **SIZES)
    assert np.array_equal(share_a_pool(shared, True), share_a_pool(apart, False))


def test_laying_a_pool_out_anew_takes_no_ram_for_its_unused_rows(models):
    tokens = 2**20
    stages = Stages(Cpu(1), models("llama"), context=tokens, chunk=256, kv_tokens=tokens)
    caches = stages.stages[0].backend.caches
    pool_bytes = sum(cache.tensors[0].layout.nbytes for cache in caches.values())
    stages.logits((0, 0, prompt(30)))
    before = psutil.Process().memory_info().rss
    stages.logits((1, 0, prompt(30)), commands=(Resize(0, 2**15), Resize(1, 2**15)))
    assert caches.extents[1]
    assert psutil.Process().memory_info().rss - before < pool_bytes / 4


def outgrow_the_window(stages):
    """Dense attention at first, then sparse, with a rewind and a copy through the host."""
    stages.logits((1, 0, prompt(250), None, "", (250,)))
    for at in range(250, 260):
        stages.logits((1, at, [at % 60], None, "", (250,)))
    for at in (250, 500):
        stages.logits((1, at, prompt(250, at)))
    for at in range(750, 762):
        stages.logits((1, at, [at % 60]), (0, at - 750, [3]))
    commands = Copy(1, 7, 762), Copy(7, 0, 762), Free(7)
    stages.logits((1, 762, [6]), (0, 762, [7]), commands=commands)


@pytest.mark.parametrize("kv", ["f32", "int8"])
def test_keys_and_values_on_the_host_change_no_logits(card, checked, models, kv, monkeypatch):
    def counted(table, groups, admit=PageTable.admit):
        missed, pages = admit(table, groups)
        uploads.setdefault(table, set()).update(missed.tolist())
        return missed, pages

    uploads = {}
    monkeypatch.setattr(PageTable, "admit", counted)
    model = models("qwen4_exp", index_budget=256)
    stages = checked(card.gpu, model, cached=0.6, kv=kv, kv_resident=512, **SIZES)
    outgrow_the_window(stages)
    stages.assert_matches_reference()
    assert max(map(len, uploads.values())) > 512 // 4, "no page was ever replaced"


def test_keys_and_values_on_the_host_move_with_a_shared_pool(card, checked, models):
    stages = checked(card.gpu, models("qwen4_exp"), kv_tokens=1280, kv_resident=512, **SIZES)
    share_a_pool(stages, resizes=True)
    stages.assert_matches_reference()


def test_a_draft_layer_keeps_its_keys_and_values_on_the_host_too(card, checked, tmp_path):
    model = family_model(tmp_path, "qwen4_exp", has_draft=True)
    stages = checked(card.gpu, model, kv_resident=2048, spec=3, draft="auto", context=4096)
    stages.assert_draft_layer_matches_reference()


def test_a_page_table_never_gives_two_groups_one_page():
    rng, table, contents = random.Random(0), PageTable(groups=50, pages=8), {}
    for _ in range(500):
        groups = np.array(rng.choices(range(rng.choice([10, 50])), k=rng.randint(1, 8)), np.int32)
        missed, pages = table.admit(groups)
        assert not set(missed.tolist()) & set(contents.values())
        contents |= zip(pages.tolist(), missed.tolist(), strict=True)
        assert [contents[page] for page in table.pages_of(groups).tolist()] == groups.tolist()
        stale = rng.randrange(50)
        table.evict(slice(stale, stale + 2))
        contents = {page: x for page, x in contents.items() if x not in (stale, stale + 1)}
