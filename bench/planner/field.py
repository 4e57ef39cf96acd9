"""The planner against speeds that people measured, in and out of its constants' fit."""

import dataclasses
from collections.abc import Callable
from statistics import mean

import numpy as np

from bench.client import print_table
from bench.planner.field_cases.scoring import (
    SPEEDS,
    Arm,
    Case,
    Rule,
    by_planner,
    load_cases,
    mean_errors,
    ratios,
    regret,
    shape_error,
)
from bench.planner.fit import Fitter
from evener.planning.inventory import Device
from evener.planning.memory import Floats
from planner_svc.constants import FITTED
from planner_svc.planner import rank


def field() -> None:
    """Refit the constants, and score the planner on the published sweeps and speeds."""
    sweeps = load_cases()
    speeds = load_cases(SPEEDS)
    cases = sweeps + speeds
    fitter = Fitter(sweeps, speeds)
    refitted = fitter.fit(FITTED)
    print_table(
        "The constants",
        ["", "As shipped", "Fitted again"],
        ([k, getattr(FITTED, k), f"{v:.3g}"] for k, v in dataclasses.asdict(refitted).items()),
    )
    without = {rig: fitter.without(rig, refitted) for rig in {case.rig for case in cases}}

    simple_rules: dict[str, Rule] = {
        "Even split": by_share(lambda card: 1),
        "Split by memory": by_share(lambda card: card.free_gib or card.memory_gib or 0),
        "Strata's rule": by_reference,
    }
    # Only these predict the speed that a sweep measured, and so have a shape error.
    planners: dict[str, Rule] = {
        "The planner": by_planner(),
        "Its rig left out": lambda case, arm: by_planner(without[case.rig])(case, arm),
    }
    rows = []
    for name, rule in (simple_rules | planners).items():
        regrets = [regret(case, rule) for case in sweeps]
        shape = (
            f"{mean(shape_error(case, rule) for case in sweeps):.1%}" if name in planners else ""
        )
        rows.append([name, f"{mean(regrets):.1%}", f"{max(regrets):.1%}", shape])
    print_table("Sweeps of splits", ["", "Mean regret", "Worst", "Mean shape error"], rows)

    unseen = [ratios(case, without[case.rig]) for case in cases]
    errors = mean_errors(speeds, [ratios(case) for case in speeds])
    errors_out = mean_errors(speeds, unseen[len(sweeps) :])
    print_table(
        f"Absolute speeds, on {len(without)} rigs",
        ["", "Mean error", "Its rig left out", "Measured over predicted, in 8 of 10"],
        (
            [" ".join(key), f"{error:.0%}", f"{errors_out[key]:.0%}", _range(cases, unseen, *key)]
            for key, error in errors.items()
        ),
    )


def _range(cases: list[Case], found: list[dict[str, Floats]], engine: str, rate: str) -> str:
    """Format the 10th and 90th percentiles of measured over predicted, for one engine and rate.

    `found` has each case's ratios of predicted over measured speed, by rate, such as "prompt_tps".
    Cases count alike, however many measurements they have.
    """
    pairs = zip(cases, found, strict=True)
    chosen = [1 / by_rate[rate] for c, by_rate in pairs if c.engine == engine and rate in by_rate]
    weights = np.concatenate([np.full(len(each), 1 / len(each)) for each in chosen])
    ends = np.quantile(np.concatenate(chosen), [0.1, 0.9], weights=weights, method="inverted_cdf")
    return f"{ends[0]:.2f} to {ends[1]:.2f}"


def by_reference(case: Case, arm: Arm) -> float:
    """Score an arm, one measured split, by the rule of Strata: the least sum of stage costs.

    The score is the decode rate under the `reference` cost model, so higher is better.
    """
    options = dataclasses.replace(arm.request.options, cost_model="reference")
    return rank(dataclasses.replace(arm.request, options=options)).plans[0].decode_tps


def by_share(weight: Callable[[Device], float]) -> Rule:
    """Return a rule that prefers splits whose layer counts are in proportion to each card's weight.

    The rule scores an arm, one measured split, by minus its distance in layers from that
    proportion.
    """

    def rule(case: Case, arm: Arm) -> float:
        options = arm.request.options
        cards = arm.request.inventory.devices
        count = len(arm.request.shape.layers)
        held = dict(zip(options.devices, np.diff([0, *(options.split or ()), count]), strict=True))
        weights = np.array([weight(card) for card in cards])
        layers = np.array([held.get(card.id, 0) for card in cards])
        return -float(np.abs(layers - count * weights / weights.sum()).sum())

    return rule
