import dataclasses

import numpy as np
import pytest

from evener.errors import InputError
from evener.planning.inventory import inventory_json
from evener.planning.memory import kv_bytes_per_token, memory_by_use, on_cpu, stage_memory
from evener.planning.plan import PlanOptions, PlanRequest, Reserve, check_split, parse_split
from evener.planning.plan_body import plan_request_from_json
from evener.planning.presets import preset_names, preset_shape
from evener.rpc.convert import from_message, to_message
from evener.v1 import planner_pb2
from tests.support.machines import BIG, GRANITE, X16_AND_X1, cpus

SERVING = PlanRequest(cpus(1, 1), GRANITE, PlanOptions(split=(9,), slots=2, use_all_devices=True))


def test_splits_are_read_as_first_layers():
    assert [parse_split(text) for text in ("auto", "24", "12, 24")] == [None, (24,), (12, 24)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("30,10", "must rise"),
        ("0", "must rise from 1"),
        ("half", "not a split"),
        ("48", "past the model's last layer"),
        ("12,24", "3 stages for 2 devices"),
    ],
)
def test_a_wrong_split_gets_one_clear_message(text, message):
    with pytest.raises(InputError, match=message):
        check_split(parse_split(text), 48, 2)


def test_a_body_overrides_only_what_it_names():
    assert plan_request_from_json({}, SERVING) == SERVING
    body = {"layer_split": "auto", "layer_split_objective": "prompt", "devices": "cpu1, cpu0"}
    changed = {"split": None, "objective": "prompt", "devices": ("cpu1", "cpu0")}
    options = plan_request_from_json(body, SERVING).options
    assert options == dataclasses.replace(SERVING.options, **changed)


def test_a_body_takes_the_flags_own_spellings():
    options = plan_request_from_json({"context": "max", "reserve_gib": "gpu0=2"}, SERVING).options
    assert (options.max_context, options.reserve_gib) == (True, (Reserve(2, "gpu0"),))


def test_another_inventory_drops_the_gateways_own_placement():
    body = {"inventory": inventory_json(X16_AND_X1), "model": BIG.name}
    expected = PlanRequest(X16_AND_X1, BIG, PlanOptions(slots=2))
    assert plan_request_from_json(body, SERVING) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([], "JSON object"),
        ({"contxt": 1}, "Did you mean 'context'"),
        ({"slots": "many"}, "slots should be a valid integer"),
        ({"slots": 0}, "--slots must be from 1"),
        ({"kv": "f8"}, "kv should be 'f16'"),
        ({"model": "some/file.gguf"}, "not one of the presets"),
        ({"layer_split": [2**40]}, "past"),
        ({"inventory": "cards.json"}, "should be an object"),
    ],
)
def test_a_wrong_body_names_its_field(body, message):
    with pytest.raises(InputError, match=message):
        plan_request_from_json(body, SERVING)


@pytest.mark.parametrize("asked", [SERVING, PlanRequest(X16_AND_X1, BIG, PlanOptions(pcie_frac=0))])
def test_a_request_survives_the_wire_with_zero_and_unknown_kept_apart(asked):
    wire = to_message(asked, planner_pb2.PlanRequest).SerializeToString()
    assert from_message(planner_pb2.PlanRequest.FromString(wire), PlanRequest) == asked


def test_presets_add_up_to_the_published_sizes():
    assert len([preset_shape(name.upper()) for name in preset_names()]) == 6
    shape = preset_shape("qwen3.8-flash-next:IQ3_S")
    memory = stage_memory(shape, range(48), slots=1, context=1000, chunk=1, kv="int8")
    assert memory.expert_bytes == 50_292_326_400
    assert memory.dense_bytes + shape.embedding_bytes == pytest.approx(4_514_173_440, abs=48)
    assert memory.kv_bytes == 1024 * 12 * (1088 + 128) + 36 * 3_268_608
    with pytest.raises(InputError, match="one of Q2_0, IQ2_XS"):
        preset_shape("qwen3.8-flash-next:Q9")


def test_int8_is_charged_as_f16_where_a_head_is_not_whole_blocks():
    def token_bytes(head_dim, kv):
        return kv_bytes_per_token(dataclasses.replace(GRANITE, head_dim=head_dim), range(1), kv)

    assert token_bytes(64, "int8") < token_bytes(80, "int8") == token_bytes(80, "f16")


def test_a_tied_head_is_stored_once_on_one_cpu_stage_and_twice_on_two():
    def dense(*layers: int) -> int:
        first, end = map(np.array, layers)
        uses = memory_by_use(GRANITE, first, end, slots=1, context=1, chunk=1, kv="f16", spec=0)
        return on_cpu(uses, GRANITE, first, end).dense_bytes

    assert dense(0, 12) + dense(12, 24) - dense(0, 24) == GRANITE.head_bytes
