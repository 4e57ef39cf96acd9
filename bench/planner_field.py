"""The planner against splits that people measured, and the fit of its six constants.

Every case ran Strata, so only the relative speed of a case's arms is scored.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import numpy as np

from evener.planning.inventory import Device, inventory_from_json
from evener.planning.memory import Floats
from evener.planning.plan import Plan, PlanOptions, PlanRequest
from evener.planning.presets import preset_shape
from planner_svc.constants import FITTED, Constants
from planner_svc.explain import describe
from planner_svc.problem import make_problem
from planner_svc.ranking import rank
from planner_svc.tables import Placement, build_tables

CASES = Path(__file__).parent / "data" / "field_cases.json"

# Decode rates repeat within about 10% and prompt rates within a few, so they weigh less in the fit.
_WEIGHTS = {"prompt_tps": 1.0, "decode_tps": 0.5}
# A case's common scale counts a little too, or nothing would pin the absolute speeds.
_SCALE_WEIGHT = 0.2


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


def field() -> None:
    """Score the planner and three other rules, then refit without each case in turn."""
    cases = load_cases()
    planner = by_planner()
    rules = {
        "even": by_share(lambda card: 1),
        "by memory": by_share(lambda card: card.free_gib or card.memory_gib or 0),
        "reference": by_reference,
        "planner": planner,
    }
    columns = {name: [regret(c, rule) for c in cases] for name, rule in rules.items()}
    refitted = [
        by_planner(fit_constants([c for c in cases if c is not case], FITTED)) for case in cases
    ]
    columns["left out"] = list(map(regret, cases, refitted))
    columns["shape"] = [shape_error(case, planner) for case in cases]
    columns["shape, out"] = list(map(shape_error, cases, refitted))

    def row(label: str, cells: Iterable[str]) -> None:
        print(f"{label:32}" + "".join(f"{cell:>11}" for cell in cells))

    print("Regret of each rule, and the planner's shape error. 'Out': fitted without that case.")
    row("", [*columns, "scale"])
    for index, case in enumerate(cases):
        shares = [f"{column[index]:.1%}" for column in columns.values()]
        row(case.name, [*shares, f"{scale(case, planner):.2f}"])
    row("mean", (f"{mean(column):.1%}" for column in columns.values()))
    row("worst", (f"{max(column):.1%}" for column in columns.values()))
    print("\nConstant, as shipped, and fitted again on all cases:")
    for name, value in dataclasses.asdict(fit_constants(cases, FITTED)).items():
        row(name, [f"{getattr(FITTED, name):.3g}", f"{value:.3g}"])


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
            measured = {speed: arm[speed] for speed in _WEIGHTS if arm[speed]}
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


def by_reference(case: Case, arm: Arm) -> float:
    """Strata's rule: the least sum of stage costs."""
    options = dataclasses.replace(arm.request.options, cost_model="reference")
    return rank(dataclasses.replace(arm.request, options=options)).plans[0].decode_tps


def by_share(weight: Callable[[Device], float]) -> Rule:
    """Prefer the arm whose layer counts are nearest to the cards' shares of a weight."""

    def rule(case: Case, arm: Arm) -> float:
        options, cards = arm.request.options, arm.request.inventory.devices
        count = len(arm.request.shape.layers)
        held = dict(zip(options.devices, np.diff([0, *(options.split or ()), count]), strict=True))
        weights = np.array([weight(card) for card in cards])
        layers = np.array([held.get(card.id, 0) for card in cards])
        return -float(np.abs(layers - count * weights / weights.sum()).sum())

    return rule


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


def fit_constants(cases: Sequence[Case], start: Constants, steps: int = 12) -> Constants:
    """Damped Gauss-Newton on the constants' logarithms, which keeps them positive."""

    def errors(logs: Floats) -> Floats:
        fit = Constants(*map(float, np.exp(logs)))
        return np.concatenate([_errors(case, fit) for case in cases])

    logs, damping = np.log(dataclasses.astuple(start)), 1e-3
    now, unit = errors(logs), np.eye(len(logs))
    for _ in range(steps):
        slopes = np.column_stack([(errors(logs + 0.02 * axis) - now) / 0.02 for axis in unit])
        while damping < 1:
            step = np.linalg.solve(slopes.T @ slopes + damping * unit, -slopes.T @ now)
            if (then := errors(logs + step)) @ then < now @ now:
                logs, now, damping = logs + step, then, damping / 3
                break
            damping *= 5
        if np.abs(step).max() < 0.01 or damping >= 1:
            break
    return Constants(*map(float, np.exp(logs)))


def _errors(case: Case, fit: Constants) -> Floats:
    """Log errors, weighted so that each case counts alike whatever its number of arms."""
    plans = [predict(arm, fit) for arm in case.arms]
    weighted = []
    for speed, weight in _WEIGHTS.items():
        ratios = [
            getattr(plan, speed) / arm.measured[speed]
            for plan, arm in zip(plans, case.arms, strict=True)
            if speed in arm.measured
        ]
        if ratios:
            errors = np.log(ratios)
            errors -= (1 - _SCALE_WEIGHT) * errors.mean()
            # Past this size an error counts in proportion, not squared: some runs are outliers.
            errors /= (1 + (errors / 0.1) ** 2) ** 0.25
            weighted.append(weight * errors / np.sqrt(len(errors)))
    return np.concatenate(weighted)
