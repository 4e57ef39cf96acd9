import dataclasses

import numpy as np
import pytest

from evener.errors import InputError
from evener.planning.memory import kv_bytes_per_token, memory_by_use, on_cpu
from evener.planning.plan import PlanOptions, PlanRequest, check_split, parse_split
from evener.rpc.convert import from_message, to_message
from evener.v1 import planner_pb2
from testbed.machines import BIG, GRANITE, X16_AND_X1, cpus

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


@pytest.mark.parametrize("asked", [SERVING, PlanRequest(X16_AND_X1, BIG, PlanOptions(pcie_frac=0))])
def test_a_request_survives_the_wire_with_zero_and_unknown_kept_apart(asked):
    wire = to_message(asked, planner_pb2.PlanRequest).SerializeToString()
    assert from_message(planner_pb2.PlanRequest.FromString(wire), PlanRequest) == asked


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
