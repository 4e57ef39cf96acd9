"""Track a move to another plan while serving, and tell whoever asked for it how it ended."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass, field

import structlog

from evener.errors import BusyError, EvenerError, InputError, UnavailableError
from evener.planning.plan import PlanRequest, Ranking
from gateway.cluster.planning import ClusterPlan, Inventories

# Open requests, the scheduler or the stages' specs rely on these, whatever the plan.
_FIXED_OPTIONS = (
    "engine",
    "kv",
    "spec",
    "auto_spec",
    "pcie_frac",
    "reserve_gib",
    "park_gib",
    "snapshot_gib",
)

log = structlog.get_logger()


@dataclass
class _Move:
    plan: ClusterPlan
    asked_s: float = field(default_factory=time.monotonic)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    error: EvenerError | None = None


def movable(asked: PlanRequest, own: PlanRequest, context: int) -> PlanRequest:
    """Return `asked` with the gateway's `context`, or raise if it cannot be met without a restart.

    `asked` requests a plan to move to while serving, and `own` made the plan in force.
    """
    changed = [
        name
        for name in _FIXED_OPTIONS
        if getattr(asked.options, name) != getattr(own.options, name)
    ]
    if asked.options.context not in (own.options.context, context):
        changed.append("context")
    if asked.shape != own.shape:
        changed.append("model")
    if asked.inventory != own.inventory:
        changed.append("inventory")
    if changed:
        raise InputError(
            f"A running gateway cannot change its {', '.join(changed)}. Leave that out, or restart "
            "it with other flags."
        )
    options = dataclasses.replace(asked.options, context=context, max_context=False)
    return dataclasses.replace(asked, options=options)


class Moves:
    """At most one move to another plan is under way. The supervisor carries it out."""

    def __init__(self) -> None:
        self._move: _Move | None = None
        self._is_asked = asyncio.Event()
        self._advised: set[tuple[object, ...]] = set()  # each (devices, split) tried on advice

    @property
    def is_under_way(self) -> bool:
        """Return whether a change of the layer split has been asked for, and has yet to end."""
        return self._move is not None

    async def ask(self, current: ClusterPlan, ranking: Ranking) -> None:
        """Start a move from `current` to the best plan of `ranking`, and wait until that serves.

        Return at once if the two are laid out alike, and raise if the move fails. The move goes on
        if the caller is cancelled.
        """
        if self._move:
            raise BusyError("The gateway is already moving to another plan. Try again shortly.")
        if _layout(ranking) != _layout(current.ranking):
            move = self._begin(current, ranking)
            await move.ended.wait()
            if move.error:
                raise type(move.error)(f"The move failed. {move.error}")

    def consider(self, current: ClusterPlan, advised: Ranking) -> None:
        """Start a move to the best plan of `advised`, unless another move is under way.

        Each advised split is tried only once, so that the gateway cannot swing between two.
        """
        placement = advised.plans[0].devices, advised.plans[0].split
        if not self._move and placement not in self._advised:
            self._advised.add(placement)
            self._begin(current, advised)

    async def wait(self) -> None:
        """Wait until a move to another plan has been asked for."""
        await self._is_asked.wait()

    def plan_for(self, present: Inventories) -> ClusterPlan | None:
        """Return the plan that is being moved to, if any. The move fails if it lacks a worker."""
        if self._move and not self._move.plan.suits(present):
            self.fail(UnavailableError("One of the new plan's workers is lost."))
        return self._move.plan if self._move else None

    def finish(self) -> None:
        """End the move that is under way, if any, as a success."""
        if move := self._end():
            log.info("moved", pause_s=round(time.monotonic() - move.asked_s, 2))

    def fail(self, error: EvenerError) -> None:
        """End the move that is under way, if any, so that whoever asked for it gets `error`."""
        if move := self._end():
            move.error = error
            log.warning("the move failed", reason=str(error))

    def _begin(self, current: ClusterPlan, ranking: Ranking) -> _Move:
        """Record a move to the best plan of `ranking`, and wake the supervisor to carry it out."""
        self._move = _Move(dataclasses.replace(current, ranking=ranking))
        self._is_asked.set()
        return self._move

    def _end(self) -> _Move | None:
        """End the move that is under way, if any, wake whoever waits for it, and return it."""
        move = self._move
        self._move = None
        self._is_asked.clear()
        if move:
            move.ended.set()
        return move


def _layout(ranking: Ranking) -> tuple[object, ...]:
    """Return the parts of a ranking's best plan that only a reload of the stages can change."""
    plan = ranking.plans[0]
    return (
        plan.devices,
        plan.split,
        plan.chunk,
        ranking.slots,
        ranking.kv_tokens,
        ranking.kv_resident,
    )
