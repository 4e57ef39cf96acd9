"""Define placements, the tables of their stages' costs, and what a search minimises."""

import functools
import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from evener.planning.memory import Floats

TIE = 1e-6  # costs this close, as a fraction, are equal


@dataclass(frozen=True, order=True)
class Placement:
    """A placement is some devices in pipeline order, and the layers that bound their stages."""

    devices: tuple[int, ...]  # indexes into the problem's devices
    cuts: tuple[int, ...]  # 0, the split, and the layer count

    def stages(self) -> list[tuple[int, int, int]]:
        """Return each stage's device, first layer and end layer."""
        return list(zip(self.devices, self.cuts, self.cuts[1:], strict=False))


@dataclass(frozen=True, eq=False)
class Table:
    """A table has a cost for every possible stage, and for every hop between two devices."""

    stage: Floats  # [device, first, end]; infinite where that stage is impossible
    hop: Floats  # [device, next device]; 0 within a host

    def terms(self, placement: Placement) -> list[float]:
        """Return the costs of the placement's stages, and then those of its hops."""
        hops = [self.hop[pair] for pair in itertools.pairwise(placement.devices)]
        return [float(term) for term in [*(self.stage[s] for s in placement.stages()), *hops]]

    def total(self, placement: Placement) -> float:
        return sum(self.terms(placement))

    def __mul__(self, weight: float) -> "Table":
        """Scale every cost. An impossible stage stays infinite, even when `weight` is 0."""
        if weight == 0:
            return Table(np.where(np.isinf(self.stage), np.inf, 0.0), 0 * self.hop)
        return Table(self.stage * weight, self.hop * weight)

    def __add__(self, other: "Table") -> "Table":
        return Table(self.stage + other.stage, self.hop + other.hop)


@dataclass(frozen=True)
class Cost:
    """A placement costs the sum of its `summed` terms, plus the largest of its `peaked` terms."""

    summed: Table
    peaked: Table

    @classmethod
    def sum_of(cls, table: Table) -> "Cost":
        """Return the cost that adds up a placement's stages and hops, with no peak term."""
        return cls(table, table * 0)

    @functools.cached_property
    def has_peak(self) -> bool:
        """Return whether any possible stage has a `peaked` cost above zero."""
        return bool(self.peaked.stage.any(where=self.peaked.stage < np.inf))

    def of(self, placement: Placement) -> float:
        """Return the placement's cost: the sum of its `summed` terms, plus its largest `peaked`."""
        return self.summed.total(placement) + max(self.peaked.terms(placement))


@dataclass(frozen=True)
class Goal:
    """Minimise the least of `costs`, subject to the sum of `guard` being at most `cap`.

    Without a cap, the guard only breaks ties.
    """

    costs: Sequence[Cost]
    guard: Table
    cap: float = math.inf


class Leaders:
    """This collects the placements that a search offers, and picks the best by the goal."""

    def __init__(self, goal: Goal) -> None:
        self._goal = goal
        self._costs: dict[Placement, float] = {}  # each one offered, at its least cost
        self.limit = sys.float_info.max  # what a placement may cost and still tie

    def offer(self, placement: Placement) -> None:
        """Record a candidate at its least cost, and lower `limit` if it is the best so far."""
        self._costs[placement] = min(cost.of(placement) for cost in self._goal.costs)
        self.limit = min(self.limit, self._costs[placement] * (1 + TIE))

    def winner(self) -> Placement | None:
        """Return the cheapest placement offered, or None if there is none.

        A tie goes to the lower total of the goal's guard table, then to fewer stages, and then to
        the inventory's order.
        """
        return min(
            (placement for placement, cost in self._costs.items() if cost <= self.limit),
            key=lambda one: (self._goal.guard.total(one), len(one.devices), one),
            default=None,
        )
