"""How well a rule for choosing a split does on the measured cases.

Every case ran Strata, so only the relative speed of a case's arms (its measured splits) is scored.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evener.planning.inventory import inventory_from_json
from evener.planning.memory import Floats
from evener.planning.plan import Plan, PlanOptions, PlanRequest
from evener.presets import preset_shape
from planner_svc.constants import FITTED, Constants
from planner_svc.cost.tables import build_tables
from planner_svc.report import describe
from planner_svc.request import make_problem
from planner_svc.search.goal import Placement

CASES = Path(__file__).parent / "cases.json"


@dataclass(frozen=True)
class Arm:
    request: PlanRequest  # names the arm's devices and split
    measured: dict[str, float]  # prompt_tps, decode_tps or both


@dataclass(frozen=True)
class Case:
    name: str
    speed: str  # the one that is scored
    arms: tuple[Arm, ...]

    @property
    def scored_arms(self) -> list[Arm]:
        return [arm for arm in self.arms if self.speed in arm.measured]


Rule = Callable[[Case, Arm], float]  # higher is better


def load_cases() -> list[Case]:
    cases = []
    for case in json.loads(CASES.read_text()):
        inventory, shape = inventory_from_json(case["inventory"]), preset_shape(case["model"])
        assert shape
        stated = {k: case[k] for k in ("context", "kv", "kv_resident", "chunk", "prompt_tokens")}
        arms = []
        for arm in case["arms"]:
            devices, split = tuple(arm["devices"]), tuple(arm["split"])
            options = PlanOptions(devices, split, engine="strata", slots=1, **stated)
            measured = {speed: arm[speed] for speed in ("prompt_tps", "decode_tps") if arm[speed]}
            arms.append(Arm(PlanRequest(inventory, shape, options), measured))
        cases.append(Case(case["id"], case["ranks"] + "_tps", tuple(arms)))
    return cases


def predict(arm: Arm, fit: Constants) -> Plan:
    """What `rank` answers for the arm, without its search."""
    problem = make_problem(arm.request, fit)
    ids = [device.id for device in problem.devices]
    devices = tuple(map(ids.index, problem.options.devices))
    cuts = (0, *(problem.options.split or ()), problem.layer_count)
    return describe(problem, build_tables(problem), Placement(devices, cuts))


def by_planner(fit: Constants = FITTED) -> Rule:
    return lambda case, arm: float(getattr(predict(arm, fit), case.speed))


def regret(case: Case, rule: Rule) -> float:
    """The share of the best measured speed lost by taking the rule's favourite. Ties average."""
    scores, measured = _scores(case, rule)
    return float(1 - measured[np.isclose(scores, scores.max(), 1e-9)].mean() / measured.max())


def shape_error(case: Case, rule: Rule) -> float:
    """The mean relative error of predicted speeds, once one factor scales them all."""
    predicted, measured = _scores(case, rule)
    errors = np.log(predicted / measured)
    return float(np.abs(np.expm1(errors - errors.mean())).mean())


def scale(case: Case, rule: Rule) -> float:
    """That factor: predicted over measured."""
    predicted, measured = _scores(case, rule)
    return float(np.exp(np.log(predicted / measured).mean()))


def _scores(case: Case, rule: Rule) -> tuple[Floats, Floats]:
    arms = case.scored_arms
    return np.array([rule(case, a) for a in arms]), np.array([a.measured[case.speed] for a in arms])
