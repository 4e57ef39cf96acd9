"""Stand-ins for published models, at full size, through the planner and a worker's allocator."""

import pytest

from evener.planning.inventory import Device, Host, Inventory
from evener.planning.plan import PlanOptions, PlanRequest
from gateway.settings import servable_shape
from planner_svc.planner import rank
from testbed.libllama import llama_kv_bytes
from testbed.models.stand_ins import STAND_INS

CONTEXT = 131_072


@pytest.mark.parametrize("name", STAND_INS)
def test_it_passes_serves_checks_and_is_planned_with_llama_cpps_kv(tmp_path, name):
    assert round(STAND_INS[name].parameters() / 1e9) == STAND_INS[name].billions
    assert len(dict(STAND_INS[name].shapes())) == STAND_INS[name].tensors
    path = STAND_INS[name].write(tmp_path / f"{name}.gguf")
    options = PlanOptions(slots=1, context=CONTEXT, chunk=512, top=1)
    shape, _ = servable_shape(str(path), "none", options, "model")

    cards = tuple(Device(id=f"gpu{n}", name="RTX 3090") for n in range(2))
    rig = Inventory((Host(name="rig", ram_gib=768, devices=cards),))
    (plan,) = rank(PlanRequest(rig, shape, options)).plans
    planned = sum(stage.memory.kv_bytes for stage in plan.stages)
    # llama.cpp's windows also have room for a chunk, which for gpt-oss is 18 MiB of 4.5 GiB.
    assert planned == pytest.approx(llama_kv_bytes(path, CONTEXT), rel=0.005)
