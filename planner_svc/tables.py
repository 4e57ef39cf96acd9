"""A cost model's answers for every device and range of layers, which is all the search sees."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evener.planning.memory import Floats, Ints
from planner_svc import physical, reference
from planner_svc.cost import CostModel, Read
from planner_svc.hardware import DeviceSpec
from planner_svc.problem import Problem

COST_MODELS: dict[str, CostModel] = {"physical": physical, "reference": reference}

# Multiples of a power of two add without rounding, so equal plans cost the same in any order.
_GRID = 2.0**-32


@dataclass(frozen=True, order=True)
class Placement:
    devices: tuple[int, ...]  # indexes into the problem's devices
    cuts: tuple[int, ...]  # 0, the split, and the layer count

    def stages(self) -> list[tuple[int, int, int]]:
        """Each stage's device, first layer and end layer."""
        return list(zip(self.devices, self.cuts, self.cuts[1:], strict=False))


@dataclass(frozen=True, eq=False)
class Table:
    stage: Floats  # [device, first, end]; infinite where that stage is impossible
    hop: Floats  # [device, next device]; 0 within a host

    def terms(self, placement: Placement) -> list[float]:
        """The placement's stages, and then its hops."""
        hops = [self.hop[pair] for pair in itertools.pairwise(placement.devices)]
        return [float(term) for term in [*(self.stage[s] for s in placement.stages()), *hops]]

    def total(self, placement: Placement) -> float:
        return sum(self.terms(placement))

    def __mul__(self, weight: float) -> "Table":
        if weight == 0:
            return Table(np.where(np.isinf(self.stage), np.inf, 0.0), 0 * self.hop)
        return Table(self.stage * weight, self.hop * weight)

    def __add__(self, other: "Table") -> "Table":
        return Table(self.stage + other.stage, self.hop + other.hop)


@dataclass(frozen=True)
class Cost:
    """The sum of a placement's `summed` terms plus the largest of its `peaked` terms."""

    summed: Table
    peaked: Table

    @classmethod
    def sum_of(cls, table: Table) -> "Cost":
        return cls(table, table * 0)

    def of(self, placement: Placement) -> float:
        return self.summed.total(placement) + max(self.peaked.terms(placement))


@dataclass(frozen=True)
class Tables:
    prompt: dict[Read, Table]  # ms of one chunk
    decode: Table  # ms of one step of one slot
    weighted_decode: Table  # the same with misses weighted by each link's scale
    batch_decode: Table  # ms of one step of every slot

    @functools.cached_property
    def read_costs(self) -> dict[Read, Cost]:
        """Milliseconds for the whole prompt."""
        return {
            read: Cost(table * read.sum_weight, table * read.max_weight)
            for read, table in self.prompt.items()
        }

    def best_read(self, placement: Placement) -> tuple[Read, float]:
        """The fastest way to read the prompt on this placement, and its milliseconds."""
        times = ((read, cost.of(placement)) for read, cost in self.read_costs.items())
        return min(times, key=lambda pair: pair[1])


def build_tables(problem: Problem) -> Tables:
    model = COST_MODELS[problem.options.cost_model]

    def prompt(read: Read) -> Table:
        return tabulate(
            problem,
            lambda device, first, end: model.prompt_time(problem, device, first, end, read).ms,
            _hops(problem, model, problem.prompt_tokens / problem.chunk_count(read.chunk)),
        )

    def decode(rows: int, weigh: bool) -> Table:
        table = tabulate(
            problem,
            lambda device, a, b: model.decode_time(problem, device, a, b, rows, weigh).ms,
            _hops(problem, model, rows),
        )
        return Table(np.where(can_read, table.stage, np.inf), table.hop)

    prompts = {read: prompt(read) for read in model.reads(problem)}
    can_read = np.any([table.stage < np.inf for table in prompts.values()], axis=0)
    return Tables(prompts, decode(1, False), decode(1, True), decode(problem.slots, False))


def tabulate(
    problem: Problem, price: Callable[[DeviceSpec, Ints, Ints], Floats], hop: Floats
) -> Table:
    """Price each range of layers that the options allow, once for each kind of device."""
    count, split, named = problem.layer_count, problem.options.split, problem.options.devices
    if split is None:
        first, end = np.triu_indices(count + 1, 1)
    else:
        first, end = np.array([0, *split]), np.array([*split, count])
    stage = np.full((len(problem.devices), count + 1, count + 1), np.inf)
    priced: dict[DeviceSpec, Floats] = {}
    for index, device in enumerate(problem.devices):
        if device.id in named or not named:
            if device not in priced:
                priced[device] = _on_grid(price(device, first, end))
            stage[index, first, end] = priced[device]
    return Table(stage, _on_grid(hop))


def _hops(problem: Problem, model: CostModel, tokens: float) -> Floats:
    hosts = [device.host for device in problem.devices]
    return np.array(
        [[0.0 if a == b else model.hop_ms(problem, a, b, tokens) for b in hosts] for a in hosts]
    )


def _on_grid(values: Floats) -> Floats:
    return np.rint(values / _GRID) * _GRID
