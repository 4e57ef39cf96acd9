"""Read a plan request to a gateway, such as the JSON body of `POST /v1/plan`."""

import dataclasses
from typing import Any

from evener.errors import InputError
from evener.planning.inventory import inventory_from_json
from evener.planning.plan import (
    PlanOptions,
    PlanRequest,
    check_split,
    parse_context,
    parse_reserves,
    parse_split,
)
from evener.planning.profile import Profile
from evener.presets import require_preset
from evener.records import did_you_mean, from_json
from evener.sizes import expand_size

# The two flags whose names differ from their fields'.
_FIELDS = {"layer_split": "split", "layer_split_objective": "objective"}
_SIZES = ("context", "kv_tokens", "kv_resident", "chunk", "prompt_tokens", "output_tokens")


def plan_request_from_json(body: object, defaults: PlanRequest) -> PlanRequest:
    """Return the plan request in a JSON body, with what the body leaves out from `defaults`.

    The body may have an `inventory` of devices, a `model` (the served one or a preset), and plan
    options under their flags' names.
    """
    if not isinstance(body, dict):
        raise InputError("The body must be a JSON object.")
    known = ["inventory", "model", *_FIELDS, *vars(defaults.options)]
    for key in body:
        if key not in known:
            raise InputError(f"{key:.60} is not a known field.{did_you_mean(key, known)}")
    given: dict[str, Any] = {_FIELDS.get(key, str(key)): value for key, value in body.items()}
    inventory = defaults.inventory
    shape = defaults.shape
    options = defaults.options

    # Defaults that describe the gateway's own devices, model or engine make no sense for others.
    if (data := given.pop("inventory", None)) is not None:
        inventory = inventory_from_json(data)
        options = dataclasses.replace(
            options, devices=(), split=None, use_all_devices=False, reserve_gib=()
        )
    if (model := given.pop("model", None)) not in (None, shape.name):
        options = dataclasses.replace(options, split=None, kv_resident=None)
    if given.get("engine", options.engine) != options.engine:
        options = dataclasses.replace(
            options, spec=0, auto_spec=False, kv_tokens=None, kv_resident=None
        )

    # Values may also be written as on the command line.
    given |= {key: expand_size(given[key]) for key in _SIZES if isinstance(given.get(key), str)}
    if isinstance(devices := given.get("devices"), str):
        given["devices"] = devices.split(",")
    if isinstance(split := given.get("split"), str | int):
        given["split"] = parse_split(str(split))
    if isinstance(reserves := given.get("reserve_gib"), str | int | float):
        given["reserve_gib"] = parse_reserves(str(reserves))
    if isinstance(context := given.get("context"), str):
        given |= parse_context(context)
    elif given.get("max_context"):
        given.setdefault("context", None)
    if "spec" in given:
        given.setdefault("auto_spec", False)
    boolean_options = [name for name, value in vars(options).items() if isinstance(value, bool)]
    merged = from_json(vars(options) | given, PlanOptions, keys=known, flags=boolean_options)
    if model not in (None, shape.name):
        shape = require_preset(str(model), with_draft=merged.max_drafts > 0)
    if merged.split is not None:
        check_split(merged.split, len(shape.layers), len(merged.devices) or None)
    # What was measured holds only for the gateway's model, and timings only for its devices.
    profile = defaults.profile if shape is defaults.shape else Profile()
    if inventory is not defaults.inventory:
        profile = dataclasses.replace(profile, timings=())
    return PlanRequest(inventory, shape, merged, profile)
