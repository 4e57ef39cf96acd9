"""The budgets for snapshots and parking, as plans count them."""

import pytest

from evener.errors import NoRoomError
from evener.planning.inventory import inventory_from_json
from evener.planning.memory import GIB
from evener.planning.plan import PlanOptions, PlanRequest
from evener.presets import require_preset
from planner_svc.planner import rank

GEMMA, HYBRID = "gemma-4-31b:Q4_K_M", "qwen3.5-35b-a3b:Q4_K_M"


def plan(model, ram_gib, device=None, **options):
    host = {"ram_gib": ram_gib, "cores": 8, "devices": [device or {"name": "RTX 5090"}]}
    options = PlanOptions(context=8192, top=1, **options)
    return rank(PlanRequest(inventory_from_json(host), require_preset(model), options)).plans[0]


@pytest.mark.parametrize(
    ("model", "ram_gib", "count"),
    [(HYBRID, 32, 8), (GEMMA, 256, 8), (GEMMA, 64, 3), (GEMMA, 32, 3), (GEMMA, 16, 1)],
)
def test_large_snapshots_are_fewer_but_an_agent_keeps_its_three_if_they_fit(model, ram_gib, count):
    best = plan(model, ram_gib)
    assert best.max_snapshots == count
    assert 0 < best.stages[0].snapshot_bytes <= ram_gib * GIB / 2
    assert best.park_bytes == ram_gib * GIB / 8 <= best.stages[0].parked_bytes


def test_parking_gives_way_to_weights_that_nearly_fill_the_ram():
    (stage,) = plan(HYBRID, 26, {"kind": "cpu"}).stages
    assert 26 * GIB / 32 < stage.parked_bytes < 26 * GIB / 8
    assert stage.memory.total_bytes + stage.conversation_bytes < 26 * GIB


@pytest.mark.parametrize("device", [None, {"kind": "cpu"}], ids=["card", "cpu"])
def test_budgets_that_the_ram_cannot_hold_are_refused_with_their_flags(device):
    with pytest.raises(NoRoomError, match=r"--park-gib.*--snapshot-gib"):
        plan(GEMMA, 32, device, park_gib=16, snapshot_gib=20)


def test_another_engine_is_charged_neither():
    assert plan(GEMMA, 64, engine="llama.cpp").stages[0].conversation_bytes == 0
