import dataclasses

import pytest

from evener.errors import InputError
from evener.planning.inventory import inventory_json
from evener.planning.plan import PlanOptions, PlanRequest, Reserve
from gateway.api.plan_body import plan_request_from_json
from testbed.machines import BIG, GRANITE, X16_AND_X1, cpus

SERVING = PlanRequest(cpus(1, 1), GRANITE, PlanOptions(split=(9,), slots=2, use_all_devices=True))


def test_a_body_overrides_only_what_it_names():
    assert plan_request_from_json({}, SERVING) == SERVING
    body = {"layer_split": "auto", "layer_split_objective": "prompt", "devices": "cpu1, cpu0"}
    changed = {"split": None, "objective": "prompt", "devices": ("cpu1", "cpu0")}
    options = plan_request_from_json(body, SERVING).options
    assert options == dataclasses.replace(SERVING.options, **changed)


def test_a_body_takes_the_flags_own_spellings():
    options = plan_request_from_json({"context": "max", "reserve_gib": "gpu0=2"}, SERVING).options
    assert (options.max_context, options.reserve_gib) == (True, (Reserve(2, "gpu0"),))
    options = plan_request_from_json({"context": "128k", "kv_tokens": "256k"}, SERVING).options
    assert (options.context, options.kv_tokens) == (2**17, 2**18)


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
        ({"slots": 0}, "slots .* 1"),
        ({"kv": "f8"}, "kv should be 'f16'"),
        ({"model": "some/file.gguf"}, "not one of the presets"),
        ({"layer_split": [2**40]}, "past"),
        ({"inventory": "cards.json"}, "should be an object"),
    ],
)
def test_a_wrong_body_names_its_field(body, message):
    with pytest.raises(InputError, match=message):
        plan_request_from_json(body, SERVING)
