import bisect
import re
import shlex

import numpy as np
import pytest

from evener.planning.plan import PlanOptions, PlanRequest
from evener_cli.output.engine_flags import launch
from planner_svc.planner import rank
from testbed.machines import BIG, rig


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
        "--trim-stage-weights --prefill 4096 --max-context 131072 --kv fp16 --kv-resident 32768"
    )


def test_a_shell_reads_the_command_back_word_for_word():
    _, command = launched(rig({"uuid": "GPU-a $b; 'c'"}), engine="llama.cpp")
    words = ["CUDA_VISIBLE_DEVICES=GPU-a $b; 'c'", "llama-server", *command.arguments]
    assert shlex.split(command.shell()) == words


@pytest.mark.parametrize(("cards", "slots", "batch"), [(1, 16, 8), (2, 16, 16), (2, 9, 8)])
def test_strata_is_asked_for_no_more_slots_than_it_runs(cards, slots, batch):
    _, command = launched(rig(*[{}] * cards), engine="strata", slots=slots, use_all_devices=True)
    assert f"--batch {batch}" in command.shell()


def test_llama_cpp_is_given_the_cache_that_was_planned():
    _, command = launched(rig({}), engine="llama.cpp", moe_cache_mib=8000)
    assert "--moe-cache-mib 8000" in command.shell()


def test_llama_cpp_is_given_the_cache_that_the_planner_chose():
    assert "--moe-cache-mib" in launched(rig({"h2d_gbps": 48}), engine="llama.cpp")[1].arguments


@pytest.mark.parametrize(("ram_gib", "is_low"), [(64, True), (128, False), (None, False)])
def test_strata_is_put_in_its_low_ram_mode_where_the_experts_outgrow_the_ram(ram_gib, is_low):
    _, command = launched(rig({}, ram_gib=ram_gib), engine="strata")
    assert ("--resident-experts" in command.arguments) == is_low
