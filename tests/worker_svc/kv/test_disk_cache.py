"""Real stages store conversations, and other stages take them up."""

import errno
import os
import shutil
import stat

import numpy as np
import pytest
import structlog

from evener.errors import InputError
from evener.pipeline.step import Copy, Forget, Lane, Load, Save, Step
from tests.support.stages import Stages, family_model, prompt
from worker_svc.hardware import Cpu, Gpu
from worker_svc.kv import disk_cache

BLOCK = 32
TEXT, NEXT = prompt(100), prompt(5, 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "BLOCK_TOKENS", BLOCK)
    return tmp_path / "cache" / "conversations" / "v1"


def start(model, split=(), hardware=None, **changes):
    return Stages(hardware or Cpu(1), model, split, **{"disk_cache_bytes": 2**30} | changes)


def carry_out(stages, *commands):
    step = Step(1, Lane.SHORT, commands=commands)
    for stage in stages.stages:
        stage.run_whole(step)
        step = stage.as_carried_out(step)
    return step.commands[0]


def save(stages, name="a", text=TEXT):
    stages.logits((0, 0, text[:50], None, "", (50,)))
    stages.logits((0, 50, text[50:], None, "", (50,)))
    carry_out(stages, Save(0, name, len(text), (50,)))


def load(stages, name="a", tokens=100):
    return carry_out(stages, Load(1, name, tokens, (50,))).tokens


def names(stages):
    return [each.name for each in stages.stages[0].disk.conversations()]


def files(folder):
    return {path: path.stat() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("family", ["granitemoe", "qwen4_exp", "gpt_oss", "deepseek_v3"])
def test_another_split_on_another_kind_of_device_resumes_where_the_first_stopped(tmp_path, family):
    model = family_model(tmp_path, family)
    first = start(model, (1,))
    save(first)
    second = start(model, (2,), Gpu.emulated(1, 1, 100), slots=2, context=512)
    (stored,) = second.stages[0].disk.conversations()
    assert (np.frombuffer(stored.tokens, np.uint32).tolist(), stored.snapshots) == (TEXT, (50,))
    for position in (100, 50):
        assert load(second, tokens=position) == position
        expected = first.logits((0, position, NEXT, None, "", (50,)))
        np.testing.assert_allclose(second.logits((1, position, NEXT)), expected, atol=1e-4)


def test_a_swapped_out_conversation_is_stored_as_one_in_a_slot_is(tmp_path, folder):
    stages = start(family_model(tmp_path, "qwen4_exp"))
    save(stages)
    from_slot = {path: path.read_bytes() for path in files(folder)}
    shutil.rmtree(folder)
    carry_out(stages, Copy(0, 7, 100), Save(7, "a", 100, (50,)))
    assert {path: path.read_bytes() for path in files(folder)} == from_slot


def test_a_next_turn_writes_only_what_is_new_and_forgetting_frees_the_rest(tmp_path, folder):
    stages = start(family_model(tmp_path, "llama"))
    save(stages)
    before = files(folder)
    save(stages, "b", TEXT + NEXT)
    carry_out(stages, Forget("a"))
    after = files(folder)
    unchanged = [
        path for path in after if before.get(path, ()) and before[path].st_ino == after[path].st_ino
    ]
    assert (len(after), len(unchanged), names(stages)) == (4 * 7 + 1, 3 * 7, ["b"])
    carry_out(stages, Forget("b"))
    assert not list(folder.iterdir())


def test_only_their_owner_can_read_the_files(tmp_path, folder):
    save(start(family_model(tmp_path, "qwen3_next")))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("change", ["kv", "weights", "yarn"])
def test_another_checkpoint_or_format_finds_nothing(tmp_path, change):
    model = family_model(tmp_path, "qwen3")
    save(start(model))
    if change == "weights":
        head = model.tensors["blk.1.attn_k.weight"]
        np.memmap(head.path, np.float32, "r+", head.offset, head.shape)[:] *= 2
    other = start(model, **{"kv": {"kv": "f16"}, "yarn": {"yarn_factor": 2}}.get(change, {}))
    assert (names(other), load(other)) == ([], 0)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGES = {
    "flipped": flip_a_bit,
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "missing": lambda path: path.unlink(),
    "another's": lambda path: shutil.copy(
        next(x for x in path.parent.iterdir() if x != path), path
    ),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(("family", "left"), [("llama", 2 * BLOCK), ("qwen3_next", 50)])
def test_a_damaged_file_costs_only_a_prefill_from_before_it(tmp_path, folder, family, left, damage):
    stages = start(family_model(tmp_path, family), (1,))
    save(stages)
    expected = stages.logits((0, 100, NEXT))
    third_block = stages.stages[0].disk.manifest("a").blocks[2]
    DAMAGES[damage](next((folder / third_block).glob("1.*")))
    assert load(stages) == left
    resumed = stages.logits((1, left, (TEXT + NEXT)[left:]))
    np.testing.assert_allclose(resumed[-5:], expected, atol=1e-4)
    save(stages)
    assert load(stages) == 100


def test_a_full_disk_is_logged_and_leaves_no_partial_file(tmp_path, folder, monkeypatch):
    def full(descriptor, mode, fdopen=os.fdopen):
        if len(files(folder)) < 12:
            return fdopen(descriptor, mode)
        os.close(descriptor)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    stages = start(family_model(tmp_path, "llama"))
    monkeypatch.setattr(os, "fdopen", full)
    with structlog.testing.capture_logs() as logs:
        save(stages)
    assert "No space left" in logs[0]["reason"] and not list(folder.glob("partial-*"))
    assert load(stages) == BLOCK


def test_the_least_recently_used_conversations_leave_a_full_budget(tmp_path, folder):
    model, budget = family_model(tmp_path, "llama"), 700_000
    stages = start(model, disk_cache_bytes=budget)
    for seconds, name in enumerate("abc"):
        save(stages, name, prompt(100, seconds))
        os.utime(folder / f"{name}.json", (seconds, seconds))
    assert names(stages) == ["b", "c"]
    assert budget / 2 < sum(each.st_size for each in files(folder).values()) <= budget


def test_a_temporary_cache_is_deleted_by_the_next_run_and_a_newer_format_never(tmp_path, folder):
    model, newer = family_model(tmp_path, "llama"), folder.with_name("v2")
    newer.mkdir(parents=True)
    save(start(model, disk_cache_scope="1"))
    assert names(start(model, disk_cache_scope="1")) == ["a"]
    save(start(model), "b")
    assert sorted(path.name for path in folder.parent.iterdir()) == ["v1", "v2"]


@pytest.mark.parametrize("name", ["", "../a", "A", "a" * 33])
def test_a_name_that_is_not_plain_is_refused(tmp_path, name):
    (stage,) = start(family_model(tmp_path, "llama")).stages
    with pytest.raises(InputError, match="hexadecimal"):
        stage.check(Step(1, Lane.SHORT, commands=(Forget(name),)))
