"""Moves to another plan while serving: which is under way, and who waits to hear how it ended."""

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
    """`asked`, at the gateway's context. Raises if only a restart could change what it changes."""
    changed = [x for x in _FIXED_OPTIONS if getattr(asked.options, x) != getattr(own.options, x)]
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
    """One at a time. The supervisor carries it out."""

    def __init__(self) -> None:
        self._move: _Move | None = None
        self._is_asked = asyncio.Event()
        self._advised: set[tuple[object, ...]] = set()

    @property
    def is_under_way(self) -> bool:
        return self._move is not None

    async def ask(self, current: ClusterPlan, ranking: Ranking) -> None:
        """Returns once the best of `ranking` serves. A caller that leaves stops nothing."""
        if self._move:
            raise BusyError("The gateway is already moving to another plan. Try again shortly.")
        if _layout(ranking) != _layout(current.ranking):
            move = self._begin(current, ranking)
            await move.ended.wait()
            if move.error:
                raise type(move.error)(f"The move failed. {move.error}")

    def consider(self, current: ClusterPlan, advised: Ranking) -> None:
        """Take each piece of advice once at most, so that the split cannot swing to and fro."""
        placement = advised.plans[0].devices, advised.plans[0].split
        if not self._move and placement not in self._advised:
            self._advised.add(placement)
            self._begin(current, advised)

    async def wait(self) -> None:
        await self._is_asked.wait()

    def plan_for(self, present: Inventories) -> ClusterPlan | None:
        if self._move and not self._move.plan.suits(present):
            self.fail(UnavailableError("One of the new plan's workers is lost."))
        return self._move.plan if self._move else None

    def finish(self) -> None:
        if move := self._end():
            log.info("moved", pause_s=round(time.monotonic() - move.asked_s, 2))

    def fail(self, error: EvenerError) -> None:
        if move := self._end():
            move.error = error
            log.warning("the move failed", reason=str(error))

    def _begin(self, current: ClusterPlan, ranking: Ranking) -> _Move:
        self._move = _Move(dataclasses.replace(current, ranking=ranking))
        self._is_asked.set()
        return self._move

    def _end(self) -> _Move | None:
        move, self._move = self._move, None
        self._is_asked.clear()
        if move:
            move.ended.set()
        return move


def _layout(ranking: Ranking) -> tuple[object, ...]:
    plan = ranking.plans[0]
    return (
        plan.devices,
        plan.split,
        plan.chunk,
        ranking.slots,
        ranking.kv_tokens,
        ranking.kv_resident,
    )
