"""Fits the planner's constants: Gauss-Newton on their logarithms, which keeps them positive."""

import dataclasses

import numpy as np

from bench.planner.field_cases.scoring import Case, ratios
from evener.planning.memory import Floats
from planner_svc.constants import Constants

# Round guesses, to which a constant returns if no case says otherwise. Every ratio is neutral.
_PRIOR = Constants(
    gflops_per_sm_ghz=300,
    flops_per_byte=50,
    unpack_gbps_per_sm_ghz=8,
    expert_mb=10,
    layer_ms=0.1,
    radeon_launches=1,
    strata_prefill=1,
    strata_other_cards=1,
    strata_split_work=1,
    strata_decode=1,
    draft_layers=2,
    thrashing_share=1,
)
_PRIOR_WEIGHT = 0.04
# Decode rates repeat within about 10% and prefill rates within a few, so their shape weighs less.
_SHAPE_WEIGHTS = {"prompt_tps": 1.0, "decode_tps": 0.5}
# Of a case's shape and its scale. The sweeps guess more of their settings, which moves the scale.
_SWEEP_WEIGHTS, _SPEED_WEIGHTS = (3.0, 0.5), (1.0, 1.0)
_NUDGE, _DAMPING, _LONGEST_STEP = 0.02, 0.01, 0.15


class Fitter:
    def __init__(self, sweeps: list[Case], speeds: list[Case]) -> None:
        self._cases = [(c, _SWEEP_WEIGHTS) for c in sweeps] + [(c, _SPEED_WEIGHTS) for c in speeds]
        self._slopes = np.empty(0)

    def fit(self, start: Constants, rounds: int = 3) -> Constants:
        for _ in range(rounds):
            logs = _logs(start)
            now = self._errors(logs)
            nudged = [self._errors(logs + _NUDGE * axis) for axis in np.eye(len(logs))]
            self._slopes = (np.column_stack(nudged) - now[:, None]) / _NUDGE
            start = self._descend(start, np.ones(len(now)), steps=2, longest=_LONGEST_STEP)
        return start

    def without(self, rig: str, fitted: Constants) -> Constants:
        """Fitted on the other rigs, by the last slopes that `fit` found."""
        counts = [
            np.full(sum(rate in arm.measured for arm in case.arms) + 1, case.rig != rig)
            for case, _ in self._cases
            for rate in _SHAPE_WEIGHTS
            if any(rate in arm.measured for arm in case.arms)
        ]
        return self._descend(fitted, np.concatenate([*counts, np.ones(len(_logs(fitted)))]), 3)

    def _descend(
        self, start: Constants, counts: Floats, steps: int, longest: float = np.inf
    ) -> Constants:
        logs, slopes = _logs(start), self._slopes * counts[:, None]
        curvature = slopes.T @ slopes
        curvature += _DAMPING * np.diag(np.diag(curvature))
        for _ in range(steps):
            step = np.linalg.solve(curvature, slopes.T @ self._errors(logs))
            logs = logs - np.clip(step, -longest, longest)
        return Constants(*map(float, np.exp(logs)))

    def _errors(self, logs: Floats) -> Floats:
        """Log errors, weighted so that each case counts alike whatever its number of arms."""
        fit, parts = Constants(*map(float, np.exp(logs))), []
        for case, (shape_weight, scale_weight) in self._cases:
            for rate, values in ratios(case, fit).items():
                scale = np.log(values).mean(keepdims=True)
                weight = shape_weight * _SHAPE_WEIGHTS[rate] / np.sqrt(len(values))
                parts.append(weight * _softened(np.log(values) - scale, 0.1))
                parts.append(scale_weight * _softened(scale, 0.15))
        return np.concatenate([*parts, _PRIOR_WEIGHT * (logs - _logs(_PRIOR))])


def _softened(errors: Floats, size: float) -> Floats:
    """Past this size an error counts in proportion, not squared: some runs are outliers."""
    return np.asarray(errors / (1 + (errors / size) ** 2) ** 0.25)


def _logs(fit: Constants) -> Floats:
    return np.log(dataclasses.astuple(fit))
