"""The planner against splits that people measured, and the fit of its six constants."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from statistics import mean

import numpy as np

from evener.planning.inventory import Device
from evener.planning.memory import Floats
from planner_svc.constants import FITTED, Constants
from planner_svc.planner import rank
from tests.support.field_cases.scoring import (
    Arm,
    Case,
    Rule,
    by_planner,
    load_cases,
    predict,
    regret,
    scale,
    shape_error,
)

# Decode rates repeat within about 10% and prefill rates within a few, so decode weighs less.
_WEIGHTS = {"prompt_tps": 1.0, "decode_tps": 0.5}
# A case's common scale counts a little too, or nothing would pin the absolute speeds.
_SCALE_WEIGHT = 0.2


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
