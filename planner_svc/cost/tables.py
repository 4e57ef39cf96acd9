"""The search sees only these tables of costs by device and layer range, and the allowed orders."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from evener.planning.memory import Floats, Ints
from planner_svc.cost import physical, reference
from planner_svc.cost.interface import CostModel, PrefillMode, Problem
from planner_svc.hardware.resolve import ResolvedDevice
from planner_svc.search.goal import TIE, Cost, Placement, Table
from planner_svc.search.space import Space

COST_MODELS: dict[str, CostModel] = {"physical": physical, "reference": reference}

# Multiples of a power of two add without rounding, so equal plans cost the same in any order.
_GRID = 2.0**-32


@dataclass(frozen=True)
class CostTables:
    prefill: dict[PrefillMode, Table]  # ms of one chunk
    decode: Table  # ms of one step of one slot
    # The same, with misses weighted by the scale of the link that they cross in prefill. There is
    # a table for each link that may carry them all, and a placement costs its least.
    weighted_decode: list[Table]
    batch_decode: Table  # ms of one step of every slot

    @functools.cached_property
    def prefill_costs(self) -> dict[PrefillMode, Cost]:
        """Return each mode's cost in milliseconds, for the whole prompt."""
        return {
            mode: Cost(_delayed(table * mode.sum_weight, mode.delay_ms), table * mode.max_weight)
            for mode, table in self.prefill.items()
        }

    def best_prefill(self, placement: Placement) -> tuple[PrefillMode, float]:
        """Return the fastest way to prefill the prompt on this placement, and its milliseconds.

        A tie goes to the smaller chunk.
        """
        times_ms = {mode: cost.of(placement) for mode, cost in self.prefill_costs.items()}
        least_ms = min(times_ms.values())
        return next(mode for mode, ms in times_ms.items() if ms <= least_ms * (1 + TIE)), least_ms

    def prefill_ms(self, placement: Placement) -> float:
        """Return the time of the whole prompt on this placement, with its best chunk size."""
        return self.best_prefill(placement)[1]


def build_tables(problem: Problem) -> CostTables:
    """Price every possible stage in each prefill mode, and in decode for one slot and for all."""
    model = COST_MODELS[problem.options.cost_model]

    def prefill(mode: PrefillMode) -> Table:
        return tabulate(
            problem,
            lambda device, first, end: model.prefill_time(problem, device, first, end, mode).ms,
            hop_costs(problem, model, problem.chunk_tokens(mode.chunk)),
        )

    def decode(rows: int, stream_gbps: float | None = None) -> Table:
        """Tabulate a decode step of `rows` slots, on the stages that can also prefill.

        With `stream_gbps`, only the modes with that link count, and misses are weighted by it.
        """

        def price(device: ResolvedDevice, first: Ints, end: Ints) -> Floats:
            scale = _link_scale(problem, device, stream_gbps) if stream_gbps else 1.0
            return model.decode_time(problem, device, first, end, rows, scale).ms

        table = tabulate(problem, price, hop_costs(problem, model, rows))
        modes = [mode for mode in prefills if stream_gbps in (None, mode.stream_gbps)]
        can_prefill = np.any([prefills[mode].stage < np.inf for mode in modes], axis=0)
        return Table(np.where(can_prefill, table.stage, np.inf), table.hop)

    prefills = {mode: prefill(mode) for mode in model.prefill_modes(problem)}
    alone = decode(1)
    return CostTables(
        prefill=prefills,
        decode=alone,
        weighted_decode=[decode(1, gbps) for gbps in {mode.stream_gbps for mode in prefills}],
        batch_decode=decode(problem.slots) if problem.slots > 1 else alone,
    )


def _delayed(table: Table, delay_ms: float) -> Table:
    """Add a delay to every stage that has another before it."""
    has_predecessor = np.arange(table.stage.shape[1])[:, None] > 0
    return Table(table.stage + _on_grid(np.where(has_predecessor, delay_ms, 0.0)), table.hop)


def _link_scale(problem: Problem, device: ResolvedDevice, stream_gbps: float) -> float:
    """Return how many times more a miss costs than on a wide link, on the link that prefill uses.

    That is the device's own if `stream_gbps` is infinite. Otherwise every stage's experts cross the
    first card's link, which has that speed.
    """
    if stream_gbps == math.inf:
        return device.link_scale
    return min(card.link_scale for card in problem.devices if card.link_gbps == stream_gbps)


def search_space(problem: Problem) -> Space:
    """Return the sequences of devices that the options allow."""
    devices = problem.devices
    options = problem.options
    if options.devices:
        ids = [device.id for device in devices]
        return Space.in_order(tuple(ids.index(wanted) for wanted in options.devices))
    required = (1 << len(devices)) - 1 if options.use_all_devices else 0
    if COST_MODELS[options.cost_model].KEEPS_DEVICE_ORDER:
        return Space(tuple((index, 0) for index in range(len(devices))), required, keep_order=True)
    # Equal devices are used in the inventory's order: any other gives the same costs.
    needs = tuple(
        (index, sum(1 << twin for twin in range(index) if devices[twin] == device))
        for index, device in enumerate(devices)
    )
    return Space(needs, required)


def tabulate(
    problem: Problem, price: Callable[[ResolvedDevice, Ints, Ints], Floats], hop: Floats
) -> Table:
    """Price each range of layers that the options allow, once for each kind of device.

    `price` takes arrays of first and end layers. `hop` is the cost of passing activations from each
    device to each other. A stage that is not allowed costs infinity.
    """
    count = problem.layer_count
    split = problem.options.split
    named = problem.options.devices
    if split is None:
        first, end = np.triu_indices(count + 1, 1)
    else:
        first = np.array([0, *split])
        end = np.array([*split, count])
    if problem.options.engine == "evener":  # llama.cpp copies a shared cache to each card
        cuts = [0, *problem.shape.cuts, count]
        is_allowed = np.isin(first, cuts) & np.isin(end, cuts)
        first = first[is_allowed]
        end = end[is_allowed]
    stage = np.full((len(problem.devices), count + 1, count + 1), np.inf)
    priced: dict[ResolvedDevice, Floats] = {}
    for index, device in enumerate(problem.devices):
        if device.id in named or not named:
            if device not in priced:
                priced[device] = _on_grid(price(device, first, end))
            stage[index, first, end] = priced[device]
    return Table(stage, _on_grid(hop))


def hop_costs(problem: Problem, model: CostModel, tokens: float) -> Floats:
    """Return the time to hand this many tokens from each device to each other one."""
    hosts = [device.host for device in problem.devices]
    return np.array(
        [[0.0 if a == b else model.hop_ms(problem, a, b, tokens) for b in hosts] for a in hosts]
    )


def _on_grid(values: Floats) -> Floats:
    """Round costs to multiples of `_GRID`, so that their sums do not depend on the order."""
    return np.rint(values / _GRID) * _GRID
