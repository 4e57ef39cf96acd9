"""Say which sequences of devices a search may use, and bound the cost of finishing one."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from evener.planning.memory import Floats, Ints
from planner_svc.search.goal import Table

# Eight unequal devices make this many sets. Equal devices and fixed orders make far fewer.
MAX_SETS = 256
_LENGTHS_AT_ONCE = 32


@dataclass(frozen=True)
class Space:
    """A space says which devices a placement may use, in what order. Sets are bit masks."""

    needs: tuple[tuple[int, int], ...]  # (device, the set that must come before it)
    required: int = 0  # the set that every placement holds
    keep_order: bool = False  # a device may be skipped, but not come after a later one
    max_sets: int = MAX_SETS
    beam_work: int = 2048  # past max_sets: the beam's width x the number of devices squared
    _cache: dict[tuple[Table, np.ufunc], Floats] = field(default_factory=dict, init=False)

    @classmethod
    def in_order(cls, devices: tuple[int, ...]) -> "Space":
        """Return the space whose placements use all of these devices, in just this order."""
        before = [0, *(1 << device for device in devices)]
        return cls(tuple(zip(devices, before, strict=False)), sum(before))

    def only(self, devices: tuple[int, ...]) -> "Space":
        """Return the part of this space that uses no devices but these."""
        needs = tuple((device, needed) for device, needed in self.needs if device in devices)
        return Space(needs, self.required, self.keep_order)

    def orders(self, start: tuple[int, ...] = ()) -> Iterator[tuple[int, ...]]:
        """Yield every sequence of devices that a placement may use and that begins with `start`."""
        used = np.array(sum(1 << device for device in start))
        earlier = (1 << start[-1]) - 1 if start else 0  # every device numbered below the last
        if self.keep_order and self.required & earlier & ~used:
            return  # it has skipped a device that is required
        if start and self.may_finish(used):
            yield start
        for device, needed in self.needs:
            if self.may_add(used, device, needed):
                yield from self.orders((*start, device))

    def allows(self, order: tuple[int, ...]) -> bool:
        """Return whether a placement may use just these devices, in this order."""
        needs = dict(self.needs)
        used = list(itertools.accumulate((1 << device for device in order), initial=0))
        steps = zip(used, order, strict=False)
        may_grow = all(self.may_add(np.array(before), at, needs[at]) for before, at in steps)
        return bool(order and may_grow and self.may_finish(np.array(used[-1])))

    def may_add(self, used: Ints, device: int, needed: int) -> NDArray[np.bool_]:
        """Return, for each set of devices in `used`, whether `device` may come next.

        Sets are bit masks. `needed` is the set that must come before `device`.
        """
        # The device may not be in use already, and with `keep_order` nor may any later one.
        barred = (-1 if self.keep_order else 1) << device
        may: NDArray[np.bool_] = used & (needed | barred) == needed
        return may

    def may_finish(self, used: Ints) -> NDArray[np.bool_]:
        """Return, for each bit mask of devices in `used`, whether it has all required ones."""
        may: NDArray[np.bool_] = used & self.required == self.required
        return may

    @functools.cached_property
    def sets(self) -> Ints | None:
        """Return the bit mask of every set of devices that a placement can start with.

        They are in rising order. The result is None if there are more than `max_sets`.
        """
        found = level = np.zeros(1, np.int64)
        while len(level):
            grown = [level[self.may_add(level, d, needed)] | 1 << d for d, needed in self.needs]
            level = np.unique(np.concatenate(grown))
            found = np.union1d(found, level)
            if len(found) > self.max_sets:
                return None
        return found

    def rows(self, used: Ints) -> Ints:
        """Return the row of `least_to_finish`'s result for each bit mask of devices in `used`."""
        return np.zeros_like(used) if self.sets is None else np.searchsorted(self.sets, used)

    def least_of(self, table: Table, combine: np.ufunc) -> Floats:
        """Return the least cost of finishing a placement, by [devices used, layers placed].

        This is `least_to_finish` on the table's stages, cached because one request's searches share
        most tables. `combine` is `np.add` for a sum of stages, or `np.maximum` for the slowest.
        """
        if (table, combine) not in self._cache:
            self._cache[table, combine] = self.least_to_finish(table.stage, combine)
        return self._cache[table, combine]

    def least_to_finish(self, stage: Floats, combine: np.ufunc) -> Floats:
        """Return the least cost of the stages still to come, by [devices used, layers placed].

        `stage` has costs by [device, first layer, end layer], and `combine` is `np.add` or
        `np.maximum`. The result has a row for each of `sets`. With too many sets there is one row,
        in which a device may be used again. That is still a lower bound, but a loose one.
        """
        count = stage.shape[-1] - 1
        if self.sets is None:
            cheapest = stage[[device for device, _ in self.needs]].min(axis=0)
            least = np.zeros((1, count + 1))
            for layer in reversed(range(count)):
                least[0, layer] = combine(cheapest[layer], least[0]).min()
            return least
        # Indexing by a stage's length, not its end, skips the lengths that never fit.
        first = np.arange(count + 1)
        ends = first + first[:, None]
        by_length = np.ascontiguousarray(stage[:, first, np.minimum(ends, count)])
        by_length[:, ends > count] = np.inf
        spans = ((by_length < np.inf).any(axis=2) * first).max(axis=1) + 1
        padded = np.full((len(self.sets), 2 * count + 1), np.inf)
        least = padded[:, : count + 1]
        least[self.may_finish(self.sets), count] = 0
        following = np.empty_like(padded)
        after = sliding_window_view(following, count + 1, axis=1)  # [set, length, first]
        for device, rows, next_rows in self._steps:
            following[: len(rows)] = padded[next_rows]
            best = least[rows]
            for shortest in range(1, spans[device], _LENGTHS_AT_ONCE):
                lengths = slice(shortest, min(shortest + _LENGTHS_AT_ONCE, spans[device]))
                firsts = slice(count + 1 - shortest)  # any later stage would pass the last layer
                through = combine(
                    after[: len(rows), lengths, firsts], by_length[device, lengths, firsts]
                )
                np.minimum(best[:, firsts], through.min(axis=1), out=best[:, firsts])
            least[rows] = best
        return least

    @functools.cached_property
    def _steps(self) -> list[tuple[int, Ints, Ints]]:
        """Return each way to add a device to the sets of one size, from the largest size down.

        An entry is the device, the indexes in `sets` of those that may take it, and the indexes of
        the sets that result.
        """
        assert self.sets is not None
        sizes = np.bitwise_count(self.sets)
        steps = []
        for size in reversed(range(len(self.needs))):
            for device, needed in self.needs:
                rows = np.flatnonzero((sizes == size) & self.may_add(self.sets, device, needed))
                if len(rows):
                    steps.append((device, rows, self.rows(self.sets[rows] | 1 << device)))
        return steps
