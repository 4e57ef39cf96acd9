"""`evener plan` and `evener probe`, run as a user runs them."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from evener.errors import InputError
from evener.planning.inventory_file import parse_inventory
from evener.presets import preset_models
from evener_cli.output.tables import figure
from testbed.machines import BIG
from testbed.stages import family_model, rewritten

INVENTORIES = Path(__file__).parents[2] / "evener/planning/inventories"
PASTE = (INVENTORIES / "idle_x16_and_x1.csv").read_text()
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


def test_a_what_if_is_shown_beside_the_rig_as_it_is():
    flags = "--without", "gpu1", "--card", "RTX 5090:gen4:x8", "--ram", "96"
    *lines, command = evener(*PLAN, *flags).stdout.splitlines()
    assert re.fullmatch(r"evener serve \S+ --context \d+ --kv-tokens \d+", command)
    assert max(map(len, lines)) <= 80
    printed = "\n".join(lines)
    assert re.search(r"gpu1 RTX 4090 D +gpu2 RTX 5090 *\nRAM, GiB +enough +96", printed)
    assert re.search(r"Prefill tok/s +[\d,]+ +[\d,]+ +\+\d+%", printed)


def test_on_a_host_with_no_card_the_cards_named_make_the_rig():
    flags = "--card", "2x RTX 3090:x8", "--context", "max", "--json"
    ranking = json.loads(evener("plan", BIG.name, *flags, CUDA_VISIBLE_DEVICES="").stdout)
    assert (ranking["plans"][0]["devices"], "as_it_is" in ranking) == (["gpu0", "gpu1"], False)
    assert ranking["context"] > 100_000


def test_probe_turns_a_paste_into_an_inventory_file():
    table = (INVENTORIES / "nvidia_table.txt").read_text()
    written = parse_inventory(evener("probe", "-", "--ram", "64", text=table).stdout)
    assert (written.devices, written.hosts[0].ram_gib) == (parse_inventory(table).devices, 64)


def test_presets_lists_names_that_plan_takes():
    (listed,) = re.findall(r"^(\S+:MXFP4) +36 ", evener("presets", "120b").stdout, re.MULTILINE)
    assert json.loads(evener("plan", listed, *PLAN[2:], "--json").stdout)["model"] == listed


def test_with_no_model_every_preset_gets_one_row():
    flags = "--card", "RTX 3090", "--ram", "64GB"
    printed = evener("plan", *flags, CUDA_VISIBLE_DEVICES="").stdout
    assert max(map(len, printed.splitlines())) <= 80
    rows = {words[0]: words[1:] for line in printed.splitlines() if (words := line.split())}
    assert rows["gpt-oss-20b:MXFP4"][:4] == ["11", "100%", "-", "-"]
    size, *shares, prefill, decode = rows["qwen3-coder-480b-a35b:Q4_K_M"]
    cards, ram, disk = (int(share.rstrip("%")) for share in shares)
    assert size == "270"
    assert cards < ram < disk
    assert cards + ram + disk == pytest.approx(100, abs=1)

    listed = json.loads(evener("plan", *flags, "--json", CUDA_VISIBLE_DEVICES="").stdout)["presets"]
    assert len(listed) == len(preset_models())
    assert all(each["name"] in rows for each in listed)
    (plan,) = next(x for x in listed if "480b" in x["name"])["ranking"]["plans"]
    assert (prefill, decode) == (figure(plan["prompt_tps"]), figure(plan["decode_tps"]))


def test_a_preset_that_does_not_fit_keeps_its_row():
    printed = evener("plan", "--card", "RTX 3060:8GB", CUDA_VISIBLE_DEVICES="").stdout
    assert re.search(r"^kimi-k2:Q4_K_M +578 +no fit", printed, re.MULTILINE)


def test_a_plan_ends_with_a_serve_command_that_has_its_flags():
    flags = "--context", "64k", "--kv", "Q8_0", "--devices", "gpu1, gpu0", "--top", "2"
    command = evener("plan", "gpt-oss-120b", *PLAN[2:], *flags).stdout.splitlines()[-1]
    assert command == (
        "evener serve ggml-org/gpt-oss-120b-GGUF:MXFP4 --devices 'gpu1, gpu0' --context 65536 "
        "--kv int8"
    )
    assert evener(*shlex.split(command)[1:], "--help").returncode == 0
    unpublished = evener("plan", "glm-4.5:Q2_K", *PLAN[2:]).stdout
    assert re.search(r"hub id of glm-4.5:Q2_K.\n.*\nevener serve MODEL\n$", unpublished)


def test_planning_imports_nothing_heavy():
    imported = evener(*PLAN, PYTHONPROFILEIMPORTTIME="1").stderr
    assert "planner_svc.planner" in imported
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
    assert parse_inventory(probed).hosts[0].disk_gbps > 0


def test_a_file_that_serve_would_refuse_is_planned_after_the_reason(tmp_path):
    model = family_model(tmp_path, "qwen3_moe")
    with pytest.raises(InputError):
        rewritten(model, {"attention.sliding_window": 64})
    served, refused = (
        evener("plan", str(tmp_path / name), "--inventory", "-", "--json")
        for name in ("qwen3_moe.gguf", "rewritten.gguf")
    )
    assert not served.stderr and "serve_refuses" not in json.loads(served.stdout)
    assert re.match("`evener serve` would refuse.*attention.sliding_window", refused.stderr)
    assert {"plans", "serve_refuses"} <= json.loads(refused.stdout).keys()


def test_memory_for_no_snapshots_says_what_it_is_for():
    done = evener("plan", "qwen3.8-flash-next:iq3_xxs", "--inventory", "-", "--snapshot-gib", "0")
    assert "GiB for states in transit, with no snapshot kept" in " ".join(done.stdout.split())
