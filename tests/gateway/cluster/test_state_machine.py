"""The supervisor's decisions, with no clock and no I/O."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.errors import BusyError, InputError, NoRoomError, UnavailableError
from evener.rpc.address import Address
from gateway.cluster.state_machine import (
    BackOff,
    Do,
    Exit,
    Loaded,
    LoadFailed,
    Lost,
    Pause,
    Phase,
    PlanFailed,
    Planned,
    Retired,
    Started,
    State,
    Switch,
    Warn,
    transition,
    when_to_switch,
)
from gateway.settings import Intervals

A, B = Address("a", 1), Address("b", 1)
AWAY, WRONG = UnavailableError("It is away."), InputError("It is wrong.")
FULL = NoRoomError("Nothing fits.")
INTERVALS = Intervals(plan_retry_s=1, replan_s=7, backoff_s=(5, 10, 20))
SERVING = Planned(), Loaded([A, B])
RECOVERING = *SERVING, Lost(AWAY)


def after(*events):
    """The last state, and the last event's actions."""
    state = State()
    for event in (Started(), *events):
        state, actions = transition(state, event, INTERVALS)
    return state, actions


def only(kind, actions):
    return [action for action in actions if isinstance(action, kind)]


def test_it_plans_loads_and_serves_and_takes_requests_only_then():
    steps = [after(*SERVING[:count]) for count in range(3)]
    assert [actions for _, actions in steps] == [[Do.PLAN_FIRST], [Do.LOAD], [Do.SERVE]]
    assert [state.accepts_requests for state, _ in steps] == [False, False, True]


@pytest.mark.parametrize("end", [Lost(AWAY), Retired()])
def test_requests_wait_from_one_pipeline_to_the_next(end):
    events = end, Planned(), LoadFailed(A, AWAY), Planned()
    for count in range(1, len(events) + 1):
        state, actions = after(*SERVING, *events[:count])
        assert state.phase is Phase.RECOVERING and state.accepts_requests
        assert Do.FAIL_REQUESTS not in actions


@pytest.mark.parametrize("events", [[PlanFailed(WRONG)], [Planned(), LoadFailed(A, WRONG)]])
def test_an_error_that_will_last_ends_only_a_gateway_that_has_never_served(events):
    assert after(*events)[1] == [Exit(WRONG)]
    assert after(*RECOVERING, *events)[1][-1] is Do.REPLAN


@pytest.mark.parametrize(("error", "seconds"), [(AWAY, 1), (FULL, 7)])
def test_with_no_plan_requests_end_with_the_reason_and_planning_pauses(error, seconds):
    state, actions = after(*RECOVERING, PlanFailed(error))
    assert state.reason == f"The model cannot be served for now. {error}"
    assert not state.accepts_requests and Do.FAIL_REQUESTS in actions
    assert actions[-2:] == [Pause(seconds), Do.REPLAN]


def test_an_outage_is_logged_once_and_requests_are_refused_until_a_pipeline_has_loaded():
    assert only(Warn, after(*RECOVERING, PlanFailed(AWAY))[1])
    assert not only(Warn, after(*RECOVERING, PlanFailed(AWAY), PlanFailed(AWAY))[1])
    state, _ = after(*RECOVERING, PlanFailed(AWAY), Planned())
    assert "loading" in state.reason and not state.accepts_requests


def test_a_first_plan_gets_three_tries_to_load():
    attempt = Planned(), LoadFailed(A, AWAY)
    assert after(*attempt * 2)[1][-1] is Do.PLAN_FIRST
    assert after(*attempt * 3)[1] == [Exit(AWAY)]


def test_a_worker_is_backed_off_from_its_second_failed_load_for_ever_longer():
    attempt = Planned(), LoadFailed(A, AWAY)
    backoffs = [only(BackOff, after(*RECOVERING, *attempt * n)[1]) for n in range(1, 6)]
    assert backoffs == [[], *([BackOff(A, seconds, AWAY)] for seconds in (5, 10, 20, 20))]


def test_a_load_clears_the_failures_of_its_own_workers_alone():
    failures = Planned(), LoadFailed(A, AWAY), Planned(), LoadFailed(B, AWAY)
    state, _ = after(*RECOVERING, *failures, Planned(), Loaded([B]))
    assert state.failed_loads == {A: 1}


@pytest.mark.parametrize(
    ("error", "times", "is_forgotten"), [(AWAY, 1, False), (AWAY, 2, True), (FULL, 1, True)]
)
def test_a_plan_is_forgotten_if_it_no_longer_fits_or_fails_twice(error, times, is_forgotten):
    _, actions = after(*RECOVERING, *(Planned(), LoadFailed(A, error)) * times)
    assert (Do.FORGET_PLAN in actions) == is_forgotten


def test_only_a_new_worker_is_worth_a_switch_and_one_that_failed_twice_waits_for_idleness():
    state, _ = after(*SERVING)
    assert when_to_switch(state, [A, B], [B]) is Switch.NO
    assert when_to_switch(state, [B], [A, B]) is Switch.AFTER_DRAIN
    for failures, switch in ((1, Switch.AFTER_DRAIN), (2, Switch.WHEN_IDLE)):
        tries = [Planned(), LoadFailed(A, AWAY)] * failures
        state, _ = after(*RECOVERING, *tries, Planned(), Loaded([B]))
        assert when_to_switch(state, [B], [A, B]) is switch


errors = st.sampled_from([AWAY, AWAY, BusyError("It is busy."), WRONG, FULL])
workers = st.sampled_from([A, B])
plans = st.just(Planned()) | st.builds(PlanFailed, errors)
OUTCOMES = {
    Do.PLAN_FIRST: plans,
    Do.REPLAN: plans,
    Do.LOAD: st.builds(Loaded, st.sets(workers, min_size=1))
    | st.builds(LoadFailed, workers, errors),
    Do.SERVE: st.just(Retired()) | st.builds(Lost, errors),
}


@given(st.data())
def test_whatever_happens_one_pipeline_is_held_at_most_and_no_request_is_stranded(data):
    state, event, is_loaded = State(), Started(), False
    for _ in range(30):
        before = state
        state, actions = transition(state, event, INTERVALS)
        if only(Exit, actions):
            assert not before.has_served and state.phase is Phase.STOPPED
            return
        assert [action in OUTCOMES for action in actions].index(True) == len(actions) - 1
        is_loaded = is_loaded and Do.UNLOAD not in actions
        assert is_loaded == (actions[-1] is Do.SERVE) == (state.phase is Phase.SERVING)
        assert bool(state.reason) == (state.phase is not Phase.SERVING)
        assert actions[-1] is not (Do.PLAN_FIRST if state.has_served else Do.REPLAN)
        if before.accepts_requests and not state.accepts_requests:
            assert Do.FAIL_REQUESTS in actions
        if isinstance(event, PlanFailed):
            assert only(Pause, actions), "it would spin"
        is_loaded = is_loaded or actions[-1] is Do.LOAD
        event = data.draw(OUTCOMES[actions[-1]])
