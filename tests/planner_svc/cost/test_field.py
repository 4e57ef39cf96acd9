"""The planner against speeds that people measured and published."""

import dataclasses
from statistics import mean

import pytest

from bench.planner.field_cases import scoring
from planner_svc.planner import rank


@pytest.fixture(scope="module")
def speeds():
    return scoring.load_cases(scoring.SPEEDS)


def test_picks_match_the_splits_that_people_measured():
    cases, planner = scoring.load_cases(), scoring.by_planner()
    regrets = [scoring.regret(case, planner) for case in cases]
    assert mean(regrets) <= 0.006
    assert max(regrets) <= 0.06
    assert mean(scoring.shape_error(case, planner) for case in cases) <= 0.10


def test_predicted_speeds_are_near_the_measured_ones(speeds):
    errors = scoring.mean_errors(speeds, [scoring.ratios(case) for case in speeds])
    assert errors["llama.cpp", "prompt_tps"] <= 0.25
    assert errors["llama.cpp", "decode_tps"] <= 0.18
    assert errors["strata", "prompt_tps"] <= 0.35
    assert errors["strata", "decode_tps"] <= 0.25


def test_llama_cpp_is_never_told_a_setting_that_failed_to_load(speeds):
    failed = [arm for case in speeds for arm in case.failed]
    assert failed
    for arm in failed:
        (stage,) = rank(arm.request).plans[0].stages
        assert len(stage.host_expert_layers) > arm.host_layers[0]


def test_most_measured_speeds_lie_in_their_range(speeds):
    inside = []
    for case in speeds:
        request = case.arms[0].request
        one = dataclasses.replace(request, options=dataclasses.replace(request.options, top=1))
        plan = rank(one).plans[0]
        for rate, ratios in scoring.ratios(case).items():
            span = getattr(plan, rate.replace("tps", "range"))
            scaled = getattr(plan, rate) / ratios
            inside.append(mean(span.low <= tps <= span.high for tps in scaled.tolist()))
    assert 0.75 <= mean(inside) < 0.95
