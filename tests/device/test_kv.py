"""A KV pool that the slots share, and keys and values on the host, change no logits."""

import random

import numpy as np
import pytest

from evener.pipeline.step import Copy, Free, Resize
from tests.support.stages import Stages, draft_layer_logits, family_model, finish, prompt, step_of
from worker_svc.backends.ggml.host_kv import PageTable
from worker_svc.hardware import Cpu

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
def test_a_shared_pool_changes_no_logits(card, models, family, kv):
    shared = Stages(card.gpu, models(family), (1,), kv=kv, kv_tokens=1280, **SIZES)
    apart = Stages(card.gpu, models(family), (1,), kv=kv, **SIZES)
    card.assert_matches(share_a_pool(shared, True), share_a_pool(apart, False))
    assert shared.stages[1].backend.extents == [256, 512, 512]


def test_a_paused_chunk_follows_its_rows_when_another_slot_grows(card, models):
    """Its next layer has been recorded by then."""
    model, rooms = models("granitemoe"), (Resize(0, 256), Resize(1, 256), Resize(2, 256))
    stages = Stages(card.gpu, model, kv_tokens=1280, **SIZES)
    stages.logits((1, 0, prompt(30)), commands=rooms)
    chunk = stages.stages[0].run(step_of((1, 30, prompt(40, 1))), None, all_logits=True)
    next(chunk)
    stages.logits((0, 0, [1]), commands=(Resize(0, 768),))
    got = finish(chunk), stages.logits((1, 70, prompt(20, 2)))
    tokens = prompt(30) + prompt(40, 1) + prompt(20, 2)
    expected = Stages.reference(model, **SIZES).logits((0, 0, tokens))
    card.assert_matches(np.concatenate(got), expected[30:])


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_a_shared_pool_changes_no_logits_where_each_head_has_a_plane(models, family):
    shared = Stages(Cpu(1), models(family), kv_tokens=1280, **SIZES)
    apart = Stages(Cpu(1), models(family), **SIZES)
    assert np.array_equal(share_a_pool(shared, True), share_a_pool(apart, False))


def outgrow_the_window(stages):
    """Dense attention at first, then sparse, with a rewind and a copy through the host."""
    parts = [stages.logits((1, 0, prompt(250), None, "", (250,)))[-4:]]
    parts += [stages.logits((1, at, [at % 60], None, "", (250,))) for at in range(250, 260)]
    for at in (250, 500):
        parts.append(stages.logits((1, at, prompt(250, at)))[-4:])
    parts += [stages.logits((1, at, [at % 60]), (0, at - 750, [3])) for at in range(750, 762)]
    commands = Copy(1, 7, 762), Copy(7, 0, 762), Free(7)
    parts.append(stages.logits((1, 762, [6]), (0, 762, [7]), commands=commands))
    return np.concatenate(parts)


@pytest.mark.parametrize("kv", ["f32", "int8"])
def test_keys_and_values_on_the_host_change_no_logits(card, models, kv, monkeypatch):
    def counted(table, groups, admit=PageTable.admit):
        missed, pages = admit(table, groups)
        uploads.setdefault(table, set()).update(missed.tolist())
        return missed, pages

    uploads = {}
    monkeypatch.setattr(PageTable, "admit", counted)
    model = models("qwen4_exp", index_budget=256)
    paged = Stages(card.gpu, model, cached=0.6, kv=kv, kv_resident=512, **SIZES)
    whole = Stages(card.gpu, model, cached=0.6, kv=kv, **SIZES)
    tolerance = None if kv == "f32" else 0.05
    card.assert_matches(outgrow_the_window(paged), outgrow_the_window(whole), tolerance)
    assert max(map(len, uploads.values())) > 512 // 4, "no page was ever replaced"


def test_keys_and_values_on_the_host_move_with_a_shared_pool(card, models):
    model = models("qwen4_exp")
    paged = Stages(card.gpu, model, kv_tokens=1280, kv_resident=512, **SIZES)
    whole = Stages(card.gpu, model, **SIZES)
    card.assert_matches(share_a_pool(paged, True), share_a_pool(whole, False))


def test_a_draft_layer_keeps_its_keys_and_values_on_the_host_too(card, tmp_path, monkeypatch):
    model = family_model(tmp_path, "qwen4_exp", has_draft=True)
    sizes = {"spec": 3, "draft": "auto", "context": 4096}
    both = Stages(card.gpu, model, kv_resident=2048, **sizes), Stages(card.gpu, model, **sizes)
    windows = [(0, 0), (2, 1), (0, 3), (3, 0), (1, 1)] * 2
    runs = (draft_layer_logits(each, prompt(50), windows, monkeypatch) for each in both)
    card.assert_matches(*(np.array([passes[0] for _, passes in run]) for run in runs))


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
