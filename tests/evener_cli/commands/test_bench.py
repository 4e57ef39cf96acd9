"""`evener bench` on two emulated cards, and the plans that it calibrates."""

import json
import socket
import subprocess
from dataclasses import replace

import pytest

from evener.errors import InputError
from evener.planning.inventory import inventory_from_json
from evener.planning.plan import PlanOptions, PlanRequest
from evener_cli.benchmark.trials import choose_trials
from planner_svc.planner import rank
from testbed.machines import BIG, X16_AND_X1, rig
from testbed.servers import EVENER, services

SIZES = "--context", 512, "--slots", 1, "--chunk", 64, "--output-tokens", 8


def evener(*arguments):
    return subprocess.run([*EVENER, *map(str, arguments)], capture_output=True, text=True)


def test_a_sweep_gives_a_case_with_nothing_personal_and_calibrates_later_plans(
    tiny, tmp_path, monkeypatch
):
    model, plot = tiny().path, tmp_path / "speeds.svg"
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path))
    cards = [
        ("worker", "--threads", 1, "--memory-gib", 0.05, "--emulate-link-gbps", gbps)
        for gbps in (2, 0.5)
    ]
    with services(*cards) as workers:
        flags = "--workers", ",".join(workers), "--depths", "64,200", "--plot", plot
        done = evener("bench", model, "--sweep", "--json", *flags, *SIZES)
    assert done.returncode == 0, done.stderr
    (case,) = json.loads(done.stdout)
    arms = {label: arm for arm in case["arms"] for label in arm["labels"]}
    assert (arms["pick"], arms["even"]["split"]) == (case["arms"][0], [2])
    assert {arm["split"][0] for arm in case["arms"]} == {1, 2, 3}
    assert all(arm["prompt_tps"] > 0 and arm["decode_tps"] > 0 for arm in case["arms"])
    assert [depth["prompt_tokens"] for depth in case["depths"]] == [64, case["prompt_tokens"]]
    devices = inventory_from_json(case["inventory"]).devices
    assert all(card.memory_gib and card.sm_count and card.clock_ghz for card in devices)
    assert f'"{socket.gethostname()}"' not in done.stdout and model.parent.name not in done.stdout
    assert "of the best prefill" in " ".join(done.stderr.split())
    assert "measured" in plot.read_text()

    ranking = json.loads(evener("plan", model, "--calibrated", "--json", *SIZES).stdout)
    assert ranking["calibrated"] == ["gpu0", "gpu1"]
    other = evener("plan", BIG.name, "--calibrated")
    assert "has not been timed on these devices" in other.stderr


def trials(inventory, depths=(), **options):
    request = PlanRequest(inventory, BIG, PlanOptions(**options))
    return choose_trials(request, rank(request), depths, sweep=True)


def test_a_split_that_the_user_fixed_is_timed_at_every_depth_and_beside_the_pick():
    (own, *others), _ = trials(X16_AND_X1, devices=("gpu0", "gpu1"), split=(10,))
    assert (own.labels, own.options.split) == (("yours",), (10,))
    assert list(own.predicted) == [1024, 4096, 16_384]
    assert {label for trial in others for label in trial.labels} == {"pick", "even"}
    assert all(list(trial.predicted) == [16_384] for trial in others)


def test_the_even_split_moves_to_the_nearest_layer_at_which_a_stage_may_start():
    layers = [replace(x, shares_cache=at in (24, 25)) for at, x in enumerate(BIG.layers)]
    request = PlanRequest(X16_AND_X1, replace(BIG, layers=tuple(layers)), PlanOptions())
    found, _ = choose_trials(request, rank(request), (), sweep=True)
    assert [trial.options.split for trial in found if "even" in trial.labels] == [(23,)]


def test_what_cannot_be_timed_is_said():
    assert trials(rig({}))[1] == ["With one device there is no split to sweep."]
    assert trials(rig({}, {"free_gib": 3}), use_all_devices=True)[1] == [
        "The even split, 24, does not fit."
    ]
    with pytest.raises(InputError, match="after a prompt of 8,192"):
        trials(rig({}), depths=[8192], context=8192)
