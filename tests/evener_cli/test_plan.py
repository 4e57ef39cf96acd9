"""`evener plan` and `evener probe`, run as a user runs them."""

import bisect
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from evener.planning.plan import PlanOptions, PlanRequest
from evener_cli.output.engine_flags import launch
from planner_svc.ranking import rank
from tests.planner_svc.machines import BIG, rig

PASTE = (Path(__file__).parents[1] / "evener/inventories/idle_x16_and_x1.csv").read_text()
PLAN = ("plan", BIG.name, "--inventory", "-")


def evener(*arguments: str, text: str = PASTE, **variables: str) -> subprocess.CompletedProcess:
    command = [Path(sys.executable).with_name("evener"), *arguments]
    environment = os.environ | {"COLUMNS": "80"} | variables
    return subprocess.run(command, input=text, env=environment, capture_output=True, text=True)


def test_the_tables_fit_eighty_columns_with_nothing_cut():
    *tables, command = evener(*PLAN, "--engine", "llama.cpp").stdout.splitlines()
    assert max(map(len, tables)) <= 80
    assert "…" not in "".join(tables)
    assert any(line.startswith("Warning  gpu1 runs on 1 of its 16") for line in tables)
    assert re.match(r"CUDA_VISIBLE_DEVICES=GPU-\S+ llama-server -ngl", command)


def test_json_holds_the_plans_and_flags_come_from_variables_too():
    done = evener(*PLAN, "--json", "--devices", "gpu1,gpu0", EVENER_LAYER_SPLIT="9")
    (plan,) = json.loads(done.stdout)["plans"]
    assert (plan["devices"], plan["split"]) == (["gpu1", "gpu0"], [9])
    assert [stage["end_layer"] for stage in plan["stages"]] == [9, 48]
    assert plan["prompt_tps"] > plan["decode_tps"] > 0


def test_planning_imports_nothing_heavy():
    imported = evener(*PLAN, PYTHONPROFILEIMPORTTIME="1").stderr
    assert "planner_svc.ranking" in imported
    assert not re.search(r"\| +(torch|matplotlib|huggingface_hub)$", imported, re.MULTILINE)


def test_the_plot_names_each_objectives_pick(tmp_path):
    assert evener(*PLAN, "--plot", str(tmp_path / "plot.svg")).returncode == 0
    drawn = (tmp_path / "plot.svg").read_text()
    assert all(f"{name}: " in drawn for name in ("interactive", "decode", "prompt", "workload"))


def test_a_refusal_is_one_line_without_a_traceback():
    done = evener(*PLAN, "--layer-split", "30,10")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"evener: --layer-split 30,10 must rise.*\n", done.stderr)


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_plan_reads_what_probe_prints(form):
    probed = evener("probe", *form, CUDA_VISIBLE_DEVICES="").stdout
    done = evener(*PLAN, "--json", "--context", "512", "--slots", "1", text=probed)
    assert json.loads(done.stdout)["plans"][0]["devices"] == ["cpu"]


def launched(inventory, **options):
    request = PlanRequest(inventory, BIG, PlanOptions(**options))
    ranking = rank(request)
    return ranking.plans[0], launch(ranking.plans[0], ranking, request)


@pytest.mark.parametrize("draft_layers", [0, 1])
@pytest.mark.parametrize("split", [(1, 2), (13, 31), (46, 47)])
def test_llama_cpp_puts_each_layer_and_expert_where_the_plan_does(split, draft_layers):
    plan, command = launched(rig({}, {}, {}), engine="llama.cpp", split=split)
    flags = dict(zip(command.arguments[::2], command.arguments[1::2], strict=True))
    shares = np.cumsum(np.array(flags["-ts"].split(","), np.float32))
    pattern = flags["-ot"].removesuffix("=CPU")
    for card, stage in enumerate(plan.stages):
        for layer in range(stage.first_layer, stage.end_layer):
            position = np.float32(layer) / np.float32(48 + draft_layers + 1)
            assert bisect.bisect_right(shares / shares[-1], position) == card
            on_host = re.search(pattern, f"blk.{layer}.ffn_up_exps.weight")
            assert bool(on_host) == (layer in stage.host_expert_layers)
            assert not re.search(pattern, f"blk.{layer}.ffn_up_shexp.weight")


def test_strata_gets_its_cards_in_order_and_its_own_names_for_the_settings():
    placement = {"devices": ("gpu1", "gpu0"), "split": (20,), "chunk": 4096}
    _, command = launched(rig({}, {}), engine="strata", kv_resident=32_768, **placement)
    assert command.shell() == (
        "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=1,0 strata --layer-split 20 "
        "--trim-stage-weights --prefill 4096 --max-context 8192 --kv fp16 --kv-resident 32768"
    )


def test_a_shell_reads_the_command_back_word_for_word():
    _, command = launched(rig({"uuid": "GPU-a $b; 'c'"}), engine="llama.cpp")
    words = ["CUDA_VISIBLE_DEVICES=GPU-a $b; 'c'", "llama-server", *command.arguments]
    assert shlex.split(command.shell()) == words
