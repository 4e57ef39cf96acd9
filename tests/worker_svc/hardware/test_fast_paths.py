"""Which fast paths a card gets. The children are real, and the trial in them is a stand-in."""

import os

import pytest

from evener.planning.fast_paths import FAST_PATHS, FUSED_KERNELS, FUSED_PREFILL, ONE_GRAPH
from worker_svc.hardware import fast_paths

TRIAL = """
import json, os, time
from evener.errors import NoRoomError

def run(name, path, proven):
    with open(os.environ["TRIED"], "a") as file:
        print(f"{path}+{proven}", file=file)
    match os.environ.get(path):
        case "aborts":
            os.abort()
        case "hangs":
            time.sleep(60)
        case "is full":
            raise NoRoomError("The card is full.")
    return json.dumps([os.environ.get(path) != "is slower", "So it was."])
"""


@pytest.fixture
def decide(rig, tmp_path, monkeypatch):
    """Return a function that gives the first card's paths, the trials run, and what was said."""

    def run(**options):
        tried.write_text("")
        said = []
        card = rig.cards()[0]
        paths = fast_paths.proven_paths(card, card.routes[0], said.append, **options)
        return paths, tried.read_text().split(), "\n".join(said)

    tried = tmp_path / "tried"
    (tmp_path / "stand_in.py").write_text(TRIAL)
    monkeypatch.chdir(tmp_path)  # for a core dump
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TRIED", str(tried))
    monkeypatch.setattr(fast_paths, "TRIAL", "stand_in:run")
    return run


def add_card(rig, **changes):
    rig.nvidia(**changes)
    rig.install(rig.cards()[0].routes[0].module)


def test_a_path_that_crashes_or_is_slower_costs_only_itself_and_is_remembered(
    rig, decide, monkeypatch
):
    add_card(rig)
    monkeypatch.setenv(FUSED_PREFILL, "aborts")
    monkeypatch.setenv(ONE_GRAPH, "is slower")
    paths, tried, said = decide()
    assert paths == {FUSED_KERNELS}
    assert tried == ["fused_kernels+none", "one_graph+fused_kernels", "fused_prefill+fused_kernels"]
    assert "goes without fused_prefill" in said and "died (Aborted)" in said
    assert decide() == (paths, [], "")

    monkeypatch.delenv(FUSED_PREFILL)
    assert decide(again=True)[0] == {FUSED_KERNELS, FUSED_PREFILL}


def test_a_hang_is_ended(rig, decide, monkeypatch):
    add_card(rig)
    monkeypatch.setenv(FUSED_KERNELS, "hangs")
    monkeypatch.setattr(fast_paths, "FAST_PATHS", [FUSED_KERNELS])
    monkeypatch.setattr(fast_paths, "TIMEOUT_S", 1)
    paths, _, said = decide()
    assert not paths and "hung for 1 s" in said


def test_a_full_card_is_tested_at_the_next_start(rig, decide, monkeypatch):
    add_card(rig)
    monkeypatch.setenv(FUSED_PREFILL, "is full")
    paths, _, said = decide()
    assert paths == {FUSED_KERNELS, ONE_GRAPH} and "The card is full." in said
    monkeypatch.delenv(FUSED_PREFILL)
    assert decide()[:2] == (set(FAST_PATHS), ["fused_prefill+fused_kernels,one_graph"])


def test_another_driver_or_a_damaged_verdict_is_tested_anew(rig, decide, monkeypatch, tmp_path):
    add_card(rig)
    monkeypatch.setattr(fast_paths, "FAST_PATHS", [FUSED_KERNELS])
    decide()
    (receipt,) = (x for x in (tmp_path / "cache/self-tests").iterdir() if not x.suffix)
    receipt.write_text("[1")
    assert decide()[1]
    (rig.root / "sys/module/nvidia").mkdir(parents=True, exist_ok=True)
    (rig.root / "sys/module/nvidia/version").write_text("580.1\n")
    assert decide()[1]


@pytest.mark.parametrize("lacking", ["age", "hook", "triton"])
def test_a_card_that_cannot_run_our_kernels_is_not_tested(rig, decide, monkeypatch, lacking):
    add_card(rig, capability=(6, 1) if lacking == "age" else (8, 6))
    if lacking == "hook":
        manifest = rig.cards()[0].routes[0].module.manifest
        manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 1'))
    if lacking == "triton":
        monkeypatch.setattr(fast_paths.sys, "path", [])
    assert decide() == (set(), [], "")
