"""Real stages store conversations, and other stages take them up."""

import contextlib
import errno
import os
import shutil
import stat
from itertools import pairwise

import numpy as np
import pytest
import structlog

from evener.checkpoint import open_checkpoint
from evener.errors import InputError
from evener.pipeline.step import Copy, Forget, Lane, Load, Save, Step
from testbed.stages import Stages, family_model, prompt, spec_for
from worker_svc.hardware.devices import Cpu, Gpu
from worker_svc.kv import disk_cache
from worker_svc.kv.files import UnnamedFiles
from worker_svc.kv.lasting_cache import lasting_cache
from worker_svc.loader import load_stage

BLOCK = 32
TEXT, NEXT = prompt(100), prompt(5, 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(disk_cache, "BLOCK_TOKENS", BLOCK)
    return tmp_path / "cache" / "conversations" / "v1"


class Server(Stages):
    """Stages with a lasting disk cache, which they hold until `stop`."""

    def __init__(self, model, split=(), hardware=None, **changes):
        self._held = contextlib.ExitStack()
        self.stages = []
        changes = {"disk_cache_bytes": 2**30, "run_id": str(id(self))} | changes
        for first, end in pairwise([0, *split, model.config.layers]):
            spec = spec_for(model, first, end, **changes)
            disk = self._held.enter_context(lasting_cache(spec, "ggml"))
            self.stages.append(load_stage(spec, hardware or Cpu(1), 1.0, disk))

    def stop(self):
        self._held.close()
        return self


def carry_out(stages, *commands):
    step = Step(1, Lane.SHORT, commands=commands)
    for stage in stages.stages:
        stage.run_whole(step)
        step = stage.as_carried_out(step)
    return step.commands[0]


def save(stages, name="a", text=TEXT, salt=""):
    stages.logits((0, 0, text[:50], None, "", (50,)))
    stages.logits((0, 50, text[50:], None, "", (50,)))
    carry_out(stages, Save(0, name, len(text), (50,), salt, (7, 60)))
    return stages


def load(stages, name="a", tokens=100):
    return carry_out(stages, Load(1, name, tokens, (50,))).tokens


def names(stages):
    return [each.name for each in stages.stages[0].disk.conversations()]


def files(folder):
    return {path: path.stat() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "family",
    [
        *("granitemoe", "qwen4_exp", "gpt_oss", "flint", "glm5_next"),
        *("deepseek_v3", "deepseek_v4", "deepseek_v41"),
    ],
)
def test_another_split_on_another_kind_of_device_resumes_where_the_first_stopped(tmp_path, family):
    model = family_model(tmp_path, family)
    first = Server(model, (1,))
    save(first).stop()
    second = Server(model, (2,), Gpu.emulated(1, 1, 100), slots=2, context=512)
    (stored,) = second.stages[0].disk.conversations()
    assert (np.frombuffer(stored.tokens, np.uint32).tolist(), stored.snapshots) == (TEXT, (50,))
    assert stored.message_ends == (7, 60)
    for position in (100, 50):
        assert load(second, tokens=position) == position
        expected = first.logits((0, position, NEXT, None, "", (50,)))
        np.testing.assert_allclose(second.logits((1, position, NEXT)), expected, atol=1e-4)


def test_a_swapped_out_conversation_is_stored_as_one_in_a_slot_is(tmp_path, folder):
    stages = Server(family_model(tmp_path, "qwen4_exp"))
    save(stages)
    from_slot = {path: path.read_bytes() for path in files(folder)}
    shutil.rmtree(folder)
    carry_out(stages, Copy(0, 7, 100), Save(7, "a", 100, (50,), "", (7, 60)))
    assert {path: path.read_bytes() for path in files(folder)} == from_slot


def test_a_next_turn_writes_only_what_is_new_and_forgetting_frees_the_rest(tmp_path, folder):
    stages = Server(family_model(tmp_path, "llama"))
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
    save(Server(family_model(tmp_path, "qwen3_next")))
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("change", ["kv", "weights", "one embedding row", "yarn"])
def test_another_checkpoint_or_format_finds_nothing(tmp_path, change, monkeypatch):
    monkeypatch.setattr("evener.checkpoint.fingerprint._SAMPLED_BYTES", 4096)  # as of a large model
    model = family_model(tmp_path, "qwen3")
    save(Server(model)).stop()
    if change in ("weights", "one embedding row"):
        tensor = model.tensors[
            "blk.1.attn_k.weight" if change == "weights" else "token_embd.weight"
        ]
        rows = slice(None if change == "weights" else 1)
        np.memmap(tensor.path, np.float32, "r+", tensor.offset, tensor.shape)[rows] *= 2
    other = Server(model, **{"kv": {"kv": "f16"}, "yarn": {"yarn_factor": 2}}.get(change, {}))
    assert (names(other), load(other)) == ([], 0)


def test_a_model_that_is_only_copied_elsewhere_finds_its_conversations(tmp_path):
    model = family_model(tmp_path, "qwen3")
    save(Server(model)).stop()
    copy = shutil.copy(model.tensors["token_embd.weight"].path, tmp_path / "copy.gguf")
    assert load(Server(open_checkpoint(str(copy), "none"))) == 100


def test_salts_share_no_file(tmp_path, folder):
    stages = Server(family_model(tmp_path, "qwen3_next"))
    save(stages, "a")
    alone = len(files(folder))
    save(stages, "b", salt="5a17")
    assert len(files(folder)) == 2 * alone
    assert [each.salt for each in stages.stages[0].disk.conversations()] == ["", "5a17"]


@pytest.mark.parametrize("other_family", ["llama", "qwen3"], ids=["same model", "another"])
def test_a_server_neither_takes_nor_evicts_a_running_ones_files(tmp_path, other_family):
    model = family_model(tmp_path, "llama")
    first = save(Server(model))
    other = model if other_family == "llama" else family_model(tmp_path, other_family)
    second = Server(other, disk_cache_bytes=1)
    assert names(second) == []
    save(second, "b", prompt(100, 1))
    assert (names(first), load(first)) == (["a"], 100)


def test_a_stopped_servers_files_count_only_against_the_budget_of_its_model(tmp_path):
    model = family_model(tmp_path, "llama")
    save(Server(model)).stop()
    save(Server(family_model(tmp_path, "qwen3"), disk_cache_bytes=1), "b").stop()
    assert load(Server(model).stop()) == 100
    save(Server(model, kv="f16", disk_cache_bytes=1), "c").stop()
    assert names(Server(model)) == []


def test_a_file_without_a_name_gives_back_the_space_of_what_is_deleted(tmp_path):
    def used_bytes():
        return os.fstat(unnamed._file.fileno()).st_blocks * 512

    unnamed = UnnamedFiles(tmp_path / "unnamed")
    for name in "a/1", "b/1", "a/2", "b/2":
        unnamed.write(name, [name.encode() * 10**5, b"end"])
    before = used_bytes()
    unnamed.delete("a")
    unnamed.delete("b/1")
    assert (unnamed.names(), unnamed.read("a/1")) == (["b/2"], None)
    assert unnamed.read("b/2").tobytes() == b"b/2" * 10**5 + b"end"
    assert used_bytes() < before / 3 and not list((tmp_path / "unnamed").iterdir())
    unnamed.close()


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
    stages = Server(family_model(tmp_path, family), (1,))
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

    stages = Server(family_model(tmp_path, "llama"))
    monkeypatch.setattr(os, "fdopen", full)
    with structlog.testing.capture_logs() as logs:
        save(stages)
    assert "No space left" in logs[0]["reason"] and not list(folder.glob("partial-*"))
    assert load(stages) == BLOCK


def test_the_least_recently_used_conversations_leave_a_full_budget(tmp_path, folder):
    model, budget = family_model(tmp_path, "llama"), 700_000
    stages = Server(model, disk_cache_bytes=budget)
    for seconds, name in enumerate("abc"):
        save(stages, name, prompt(100, seconds))
        os.utime(folder / f"{name}.json", (seconds, seconds))
    assert names(stages) == ["b", "c"]
    assert budget / 2 < sum(each.st_size for each in files(folder).values()) <= budget


def test_a_newer_format_is_left_as_it_is(tmp_path, folder):
    newer = folder.with_name("v2") / "a.json"
    newer.parent.mkdir(parents=True)
    newer.touch()
    save(Server(family_model(tmp_path, "llama"), disk_cache_bytes=1))
    assert newer.exists()


@pytest.mark.parametrize("name", ["", "../a", "A", "a" * 33])
def test_a_name_that_is_not_plain_is_refused(tmp_path, name):
    (stage,) = Server(family_model(tmp_path, "llama")).stages
    with pytest.raises(InputError, match="hexadecimal"):
        stage.check(Step(1, Lane.SHORT, commands=(Forget(name),)))
