"""A pure state machine makes the supervisor's decisions, and `supervisor.py` carries them out.

    LOADING ----------loaded----------> SERVING
     |   ^                               |   ^
  no plan planned           lost, retired|   |loaded
     v   |                               v   |
    UNAVAILABLE <-------no plan------- RECOVERING

`transition` takes the state and an event, and returns the next state and the actions to take, in
order. The last action always ends in the next event.
"""

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from evener.errors import BusyError, EvenerError, NoRoomError, UnavailableError
from evener.rpc.address import Address
from gateway.settings import Intervals

MAX_FIRST_LOADS = 3  # failures of one worker that end a gateway which has never served

_STILL_LOADING = "The model is still loading."


class Phase(enum.Enum):
    LOADING = enum.auto()  # requests are refused
    SERVING = enum.auto()
    RECOVERING = enum.auto()  # between two pipelines; requests wait
    UNAVAILABLE = enum.auto()  # there is no plan; requests are refused
    STOPPED = enum.auto()


@dataclass(frozen=True)
class State:
    phase: Phase = Phase.LOADING
    reason: str = _STILL_LOADING  # why it is not serving, for clients
    has_served: bool = False
    failed_loads: Mapping[Address, int] = field(default_factory=dict)  # in a row, by worker

    @property
    def accepts_requests(self) -> bool:
        return self.phase in (Phase.SERVING, Phase.RECOVERING)


STOPPED = State(Phase.STOPPED, "The gateway is stopping.")


@dataclass(frozen=True)
class Started:
    pass


@dataclass(frozen=True)
class Planned:
    pass


@dataclass(frozen=True)
class PlanFailed:
    error: EvenerError


@dataclass(frozen=True)
class Loaded:
    workers: Collection[Address]


@dataclass(frozen=True)
class LoadFailed:
    worker: Address
    error: EvenerError


@dataclass(frozen=True)
class Lost:
    """A stage or a link of the serving pipeline failed."""

    error: EvenerError


@dataclass(frozen=True)
class Retired:
    """The serving pipeline was ended on purpose: for a move, or as a worker leaves or returns."""


Event = Started | Planned | PlanFailed | Loaded | LoadFailed | Lost | Retired


class Do(enum.Enum):
    """These actions take no argument."""

    PLAN_FIRST = enum.auto()  # once every worker is there; ends in Planned or PlanFailed
    REPLAN = enum.auto()  # over the workers that still answer; ends likewise
    LOAD = enum.auto()  # ends in Loaded or LoadFailed
    SERVE = enum.auto()  # ends in Lost or Retired
    UNLOAD = enum.auto()
    FORGET_PLAN = enum.auto()  # so that it is not tried again without asking the planner
    FAIL_REQUESTS = enum.auto()
    SHORTEN_BACKOFFS = enum.auto()


@dataclass(frozen=True)
class Warn:
    message: str
    error: EvenerError


@dataclass(frozen=True)
class BackOff:
    """This action plans without a worker for a time."""

    worker: Address
    seconds: float
    error: EvenerError


@dataclass(frozen=True)
class Pause:
    """This action waits that long, or until one more worker is present."""

    seconds: float


@dataclass(frozen=True)
class Exit:
    error: EvenerError


Action = Do | Warn | BackOff | Pause | Exit


def transition(state: State, event: Event, intervals: Intervals) -> tuple[State, list[Action]]:
    """Return the gateway's state after an event in its pipeline's life, and the actions to take.

    The actions are in order. `intervals` has the lengths of the pauses between tries.
    """
    match event:
        case Started():
            return state, [Do.PLAN_FIRST]
        case Planned():
            if state.phase is Phase.UNAVAILABLE:
                state = replace(state, phase=Phase.LOADING, reason=_STILL_LOADING)
            return state, [Do.LOAD]
        case PlanFailed(error):
            return _after_failed_plan(state, error, intervals)
        case Loaded(workers):
            failed_loads = {
                worker: count
                for worker, count in state.failed_loads.items()
                if worker not in workers
            }
            return State(Phase.SERVING, "", has_served=True, failed_loads=failed_loads), [Do.SERVE]
        case LoadFailed(worker, error):
            return _after_failed_load(state, worker, error, intervals)
        case Lost(error):
            reason = "The pipeline was lost, and is being rebuilt."
            state = replace(state, phase=Phase.RECOVERING, reason=reason)
            return state, [Warn("pipeline lost", error), Do.UNLOAD, Do.REPLAN]
        case Retired():
            reason = "The pipeline is changing to another plan."
            return replace(state, phase=Phase.RECOVERING, reason=reason), [Do.UNLOAD, Do.REPLAN]


def _after_failed_plan(
    state: State, error: EvenerError, intervals: Intervals
) -> tuple[State, list[Action]]:
    """Return the next state and actions after planning has failed with `error`.

    The open requests fail, and planning is tried again after a pause. A gateway that has never
    served exits instead, unless waiting may cure the error.
    """
    if not state.has_served and not is_transient(error):
        return STOPPED, [Exit(error)]
    actions: list[Action] = []
    if state.phase is not Phase.UNAVAILABLE:
        actions.append(Warn("not serving", error))
    actions += [
        Do.FAIL_REQUESTS,
        Do.SHORTEN_BACKOFFS,  # there is no pipeline for a worker's next try to disturb
        Pause(intervals.plan_retry_s if is_transient(error) else intervals.replan_s),
        _next_plan(state),
    ]
    for_now = " for now" if state.has_served else ""
    reason = f"The model cannot be served{for_now}. {error}"
    return replace(state, phase=Phase.UNAVAILABLE, reason=reason), actions


def _after_failed_load(
    state: State, worker: Address, error: EvenerError, intervals: Intervals
) -> tuple[State, list[Action]]:
    """Return the next state and actions after `worker` has failed to load its stage.

    The gateway plans again, and from the worker's second failure in a row, leaves it out for ever
    longer times. One that has never served exits on a lasting error, or after a few tries.
    """
    failures = state.failed_loads.get(worker, 0) + 1
    if not state.has_served and (failures == MAX_FIRST_LOADS or not is_transient(error)):
        return STOPPED, [Exit(error)]
    actions: list[Action] = [Warn("the pipeline did not load", error), Do.UNLOAD]
    if failures > 1:
        seconds = intervals.backoff_s[min(failures - 2, len(intervals.backoff_s) - 1)]
        actions.append(BackOff(worker, seconds, error))
    if failures > 1 or isinstance(error, NoRoomError):
        actions.append(Do.FORGET_PLAN)
    actions.append(_next_plan(state))
    return replace(state, failed_loads={**state.failed_loads, worker: failures}), actions


def _next_plan(state: State) -> Do:
    """Return the action with which to try planning after a failure.

    A gateway that has never served waits for every worker, and plans over them all (`PLAN_FIRST`).
    One that has served plans over whichever workers still answer (`REPLAN`).
    """
    return Do.REPLAN if state.has_served else Do.PLAN_FIRST


class Switch(enum.Enum):
    NO = enum.auto()
    AFTER_DRAIN = enum.auto()  # once no request is open, or after --drain-s at the latest
    WHEN_IDLE = enum.auto()  # only once no request is open


def when_to_switch(
    state: State, current: Collection[Address], candidate: Collection[Address]
) -> Switch:
    """Decide when to retire the pipeline on the workers `current`, for a plan on `candidate`."""
    if set(candidate) <= set(current):
        return Switch.NO
    # Such a worker's load may fail again and again, and each try would restart every prefill.
    if any(state.failed_loads.get(worker, 0) > 1 for worker in candidate):
        return Switch.WHEN_IDLE
    return Switch.AFTER_DRAIN


def is_transient(error: EvenerError) -> bool:
    """Return whether waiting alone may cure the error."""
    return isinstance(error, UnavailableError | BusyError)
