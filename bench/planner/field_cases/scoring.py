"""Scores the planner, or another rule for choosing a split, on the measured cases.

A case's *arms* are its measured settings.
"""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bench.planner.field_cases.stand_in import stand_in
from evener.planning.inventory import inventory_from_json
from evener.planning.memory import Floats
from evener.planning.plan import PlanOptions, PlanRequest
from evener.presets import require_preset
from planner_svc.constants import FITTED, Constants
from planner_svc.cost.engines import engine_rules
from planner_svc.cost.interface import Problem
from planner_svc.cost.tables import build_tables
from planner_svc.planner import rank
from planner_svc.request import make_problem
from planner_svc.search.goal import Placement

SWEEPS = Path(__file__).with_name("cases.json")
SPEEDS = Path(__file__).with_name("speeds.json")
RATES = "prompt_tps", "decode_tps"


@dataclass(frozen=True)
class Arm:
    request: PlanRequest  # names the arm's devices and split
    measured: dict[str, float]  # prompt_tps, decode_tps or both
    host_layers: tuple[int, ...] | None = None  # by stage: layers whose experts stayed on the host


@dataclass(frozen=True)
class Case:
    name: str
    rig: str
    speed: str  # the one by which its arms are ranked
    arms: tuple[Arm, ...]
    failed: tuple[Arm, ...] = ()  # settings that did not load

    @property
    def engine(self) -> str:
        return self.arms[0].request.options.engine

    @property
    def scored_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if self.speed in arm.measured]


Rule = Callable[[Case, Arm], float]  # higher is better


def load_cases(path: Path = SWEEPS) -> list[Case]:
    """Read a JSON file of published measurements. A case is one rig and model, at some settings."""
    cases = json.loads(path.read_text())
    return [(_llama_case if c.get("engine") == "llama.cpp" else _strata_case)(c) for c in cases]


def _strata_case(case: dict[str, Any]) -> Case:
    """Read the JSON of a case measured on the Strata engine, with an arm for each of its splits."""
    inventory = inventory_from_json(case["inventory"])
    shape = require_preset(case["model"])
    stated = {k: case[k] for k in ("context", "kv", "kv_resident", "chunk", "prompt_tokens")}
    arms = []
    for arm in case["arms"]:
        devices = tuple(arm["devices"])
        split = tuple(arm["split"])
        options = PlanOptions(devices, split, engine="strata", slots=1, **stated)
        measured = {rate: arm[rate] for rate in RATES if arm[rate]}
        arms.append(Arm(PlanRequest(inventory, shape, options), measured))
    return Case(case["id"], _rig(arms[0]), case["ranks"] + "_tps", tuple(arms))


def _llama_case(case: dict[str, Any]) -> Case:
    """Read the JSON of a case measured on llama.cpp.

    Each setting gives up to two arms, or measurements: its prefill, and its decode, which was timed
    after a short prompt.
    """
    inventory = inventory_from_json(case["inventory"])
    model = case["model"]
    shape = require_preset(model["preset"]) if model["preset"] else stand_in(model)
    stated = PlanOptions(engine="llama.cpp", kv=case["kv"], context=case["context"], top=1)

    def request(arm: dict[str, Any], tokens: int, **placement: Any) -> PlanRequest:
        sizes = {"chunk": arm["ubatch"], "prompt_tokens": tokens, "output_tokens": 128}
        return PlanRequest(inventory, shape, dataclasses.replace(stated, **sizes, **placement))

    arms = []
    for arm in case["arms"]:
        for rate, tokens in zip(RATES, (case["prompt_tokens"], 16), strict=True):
            devices = tuple(arm["devices"])
            split = arm["split"]
            on_host = arm["cpu_expert_layers"]
            if on_host is None:  # llama.cpp placed it
                split = rank(request(arm, tokens, devices=devices)).plans[0].split
            if arm[rate]:
                placed = request(arm, tokens, devices=devices, split=tuple(split))
                arms.append(Arm(placed, {rate: arm[rate]}, on_host and tuple(on_host)))
    failed = (
        Arm(request(arm, case["prompt_tokens"]), {}, (arm["cpu_expert_layers"],))
        for arm in case["failed_to_load"]
    )
    return Case(case["id"], _rig(arms[0]), "prompt_tps", tuple(arms), tuple(failed))


def _rig(arm: Arm) -> str:
    """Name the arm's machine. Cases with the same first card and processor count as one."""
    host = arm.request.inventory.hosts[0]
    return f"{host.devices[0].name}, {host.cpu or host.ram_gib}"


def predict(arm: Arm, fit: Constants) -> dict[str, float]:
    """Return the planner's prefill and decode rates for the arm's own devices and split.

    They are what `rank` would answer with the constants `fit`, but no search runs.
    """
    problem = make_problem(arm.request, fit)
    ids = [device.id for device in problem.devices]
    devices = tuple(map(ids.index, problem.options.devices))
    placement = Placement(devices, (0, *(problem.options.split or ()), problem.layer_count))
    if arm.host_layers:
        problem = _with_room_for(problem, placement, arm.host_layers)
    tables = build_tables(problem)
    return {
        "prompt_tps": 1000 * problem.prompt_tokens / tables.best_prefill(placement)[1],
        "decode_tps": 1000 / tables.decode.total(placement),
    }


def _with_room_for(problem: Problem, placement: Placement, host_layers: tuple[int, ...]) -> Problem:
    """Return the problem with each card's memory set to reproduce a measured llama.cpp run.

    `host_layers` has, for each stage, the number of layers whose experts must stay on the host.
    """
    devices = list(problem.devices)
    for (index, first, end), count in zip(placement.stages(), host_layers, strict=True):
        layers = np.array(first), np.array(end)
        chunk = problem.chunks[0]
        whole = engine_rules(problem).card_memory(problem, devices[index], *layers, chunk)
        sizes = [x.experts * x.expert_bytes for x in problem.shape.layers[first:end] if x.experts]
        free_bytes = float(sum(vars(whole).values())) - sum(sizes[:count])
        devices[index] = dataclasses.replace(devices[index], free_bytes=free_bytes)
    return dataclasses.replace(problem, devices=tuple(devices))


def by_planner(fit: Constants = FITTED) -> Rule:
    """Return a rule that scores a measured setting by the speed that the planner predicts."""
    return lambda case, arm: predict(arm, fit)[case.speed]


def ratios(case: Case, fit: Constants = FITTED) -> dict[str, Floats]:
    """Return predicted over measured speed for each of the case's measurements, by rate.

    The keys are "prompt_tps" and "decode_tps", where measured. `fit` is the planner's constants.
    """
    pairs = [(predict(arm, fit), arm.measured) for arm in case.arms]
    by_rate = {
        rate: [
            predicted[rate] / measured[rate] for predicted, measured in pairs if rate in measured
        ]
        for rate in RATES
    }
    return {rate: np.array(values) for rate, values in by_rate.items() if values}


def mean_errors(cases: list[Case], found: list[dict[str, Floats]]) -> dict[tuple[str, str], float]:
    """Return the mean relative error of predictions, by engine and rate. Cases count alike.

    `found` has each case's `ratios` of predicted over measured speed.
    """
    errors: dict[tuple[str, str], list[float]] = {}
    for case, by_rate in zip(cases, found, strict=True):
        for rate, values in by_rate.items():
            errors.setdefault((case.engine, rate), []).append(np.abs(values - 1).mean())
    return {key: float(np.mean(values)) for key, values in sorted(errors.items())}


def regret(case: Case, rule: Rule) -> float:
    """Return the share of the case's best measured speed that is lost by following the rule.

    The rule chooses the setting that it scores highest. If several tie, their speeds are averaged.
    """
    scores, measured = _scores(case, rule)
    return float(1 - measured[np.isclose(scores, scores.max(), 1e-9)].mean() / measured.max())


def shape_error(case: Case, rule: Rule) -> float:
    """Return the mean relative error of the rule's predicted speeds, apart from a common factor.

    So it shows how well the rule follows the differences between a case's settings.
    """
    predicted, measured = _scores(case, rule)
    errors = np.log(predicted / measured)
    return float(np.abs(np.expm1(errors - errors.mean())).mean())


def _scores(case: Case, rule: Rule) -> tuple[Floats, Floats]:
    """Return the rule's score and the measured speed of each arm."""
    arms = case.scored_arms
    return np.array([rule(case, a) for a in arms]), np.array([a.measured[case.speed] for a in arms])
