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
# These weigh a case's shape (its arms' errors about their mean) and its scale (that mean).
# The sweeps guess more of their settings, which moves the scale.
_SWEEP_WEIGHTS = 3.0, 0.5
_SPEED_WEIGHTS = 1.0, 1.0
_NUDGE = 0.02  # the step of the finite differences
_DAMPING = 0.01
_MAX_STEP = 0.15


class Fitter:
    def __init__(self, sweeps: list[Case], speeds: list[Case]) -> None:
        """Fit on `sweeps`, cases that time several splits, and `speeds`, other published runs."""
        self._cases = [(c, _SWEEP_WEIGHTS) for c in sweeps] + [(c, _SPEED_WEIGHTS) for c in speeds]
        self._jacobian = np.empty(0)

    def fit(self, start: Constants, rounds: int = 3) -> Constants:
        """Return constants fitted on all cases. Each round takes a new Jacobian, and two steps."""
        for _ in range(rounds):
            logs = _logs(start)
            now = self._errors(logs)
            nudged = [self._errors(logs + _NUDGE * axis) for axis in np.eye(len(logs))]
            self._jacobian = (np.column_stack(nudged) - now[:, None]) / _NUDGE
            start = self._descend(start, np.ones(len(now)), steps=2, max_step=_MAX_STEP)
        return start

    def without(self, rig: str, fitted: Constants) -> Constants:
        """Return the constants refitted without this rig's cases, for cross-validation.

        It starts from `fitted`, and reuses the last Jacobian of `fit`, which must have run.
        """
        # `_errors` has an entry for each arm and one for the scale, for each rate of each case.
        is_used = [
            np.full(sum(rate in arm.measured for arm in case.arms) + 1, case.rig != rig)
            for case, _ in self._cases
            for rate in _SHAPE_WEIGHTS
            if any(rate in arm.measured for arm in case.arms)
        ]
        return self._descend(fitted, np.concatenate([*is_used, np.ones(len(_logs(fitted)))]), 3)

    def _descend(
        self, start: Constants, is_used: Floats, steps: int, max_step: float = np.inf
    ) -> Constants:
        """Return the constants after `steps` damped Gauss-Newton steps from `start`.

        Only the residuals for which `is_used` is 1 count. No step moves a constant's logarithm by
        more than `max_step`.
        """
        logs = _logs(start)
        jacobian = self._jacobian * is_used[:, None]
        curvature = jacobian.T @ jacobian
        curvature += _DAMPING * np.diag(np.diag(curvature))
        for _ in range(steps):
            step = np.linalg.solve(curvature, jacobian.T @ self._errors(logs))
            logs = logs - np.clip(step, -max_step, max_step)
        return Constants(*map(float, np.exp(logs)))

    def _errors(self, logs: Floats) -> Floats:
        """Return the weighted residuals of the constants whose logarithms are `logs`.

        For each case and rate they are each measurement's log error about the mean, and then that
        mean. The distances from the prior come last. Cases count alike, however many measurements
        they have.
        """
        fit = Constants(*map(float, np.exp(logs)))
        parts = []
        for case, (shape_weight, scale_weight) in self._cases:
            for rate, values in ratios(case, fit).items():
                scale = np.log(values).mean(keepdims=True)
                weight = shape_weight * _SHAPE_WEIGHTS[rate] / np.sqrt(len(values))
                parts.append(weight * _softened(np.log(values) - scale, 0.1))
                parts.append(scale_weight * _softened(scale, 0.15))
        return np.concatenate([*parts, _PRIOR_WEIGHT * (logs - _logs(_PRIOR))])


def _softened(errors: Floats, size: float) -> Floats:
    """Shrink errors past `size`, so that an outlier's cost grows linearly and not squared."""
    return np.asarray(errors / (1 + (errors / size) ** 2) ** 0.25)


def _logs(fit: Constants) -> Floats:
    return np.log(dataclasses.astuple(fit))
