"""Define what a cost model is given, and what it answers."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from evener.planning.memory import Floats, Ints, resident_tokens
from evener.planning.model_shape import ModelShape
from evener.planning.plan import PlanOptions
from planner_svc.constants import Constants
from planner_svc.hardware.resolve import ResolvedDevice, ResolvedHost

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A problem is a plan request that has been checked, with its defaults resolved."""

    shape: ModelShape
    options: PlanOptions
    fit: Constants
    devices: tuple[ResolvedDevice, ...]
    slots: int
    context: int
    kv_tokens: int  # of all slots together
    prompt_tokens: int
    chunks: tuple[int, ...]  # the sizes to choose from, rising
    hit_curve: tuple[float, ...] = ()  # the measured hit rate at even steps of the cached share
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False, repr=False)

    @property
    def layer_count(self) -> int:
        return len(self.shape.layers)

    @property
    def kv_resident(self) -> int:
        """Return the tokens of each slot whose KV stays on a card, or 0 if all do."""
        return resident_tokens(self.context, self.options.kv_resident or 0)

    @functools.cached_property
    def layer_bytes(self) -> list[int]:
        """Return the size of each layer's weights, experts included."""
        return [x.dense_bytes + x.experts * x.expert_bytes for x in self.shape.layers]

    def chunk_count(self, chunk: int) -> int:
        return math.ceil(self.prompt_tokens / chunk)

    def chunk_tokens(self, chunk: int) -> float:
        """Return the size of the prompt's chunks, which the scheduler makes even."""
        return self.prompt_tokens / self.chunk_count(chunk)


@dataclass(frozen=True)
class PrefillMode:
    """A mode is one way to prefill the prompt.

    It takes `sum_weight` x the sum of the stages' times for a chunk, plus `max_weight` x the
    longest of them, plus `delay_ms` for each stage but the first. Hops between hosts count as
    stages.
    """

    chunk: int
    sum_weight: float
    max_weight: float
    # If every stage's uncached experts stream through the first card: the speed of its link.
    stream_gbps: float = math.inf
    delay_ms: float = 0.0  # of a chunk between two stages, both of which work on meanwhile


@dataclass(frozen=True)
class TimeByCause:
    ms: Floats  # infinite where the stage cannot run
    parts: dict[str, Floats]  # they may overlap in time, and so add up to more than `ms`


class CostModel(Protocol):
    """The modules `physical` and `reference` each implement this protocol."""

    FIXED_CHUNK: int | None  # None if the model can choose among the engine's chunk sizes
    KEEPS_DEVICE_ORDER: bool  # the search may leave devices out, but not reorder them
    DECODE_RECLAIMS_BUFFERS: bool  # between prefills, the expert cache gets the chunk buffers' room
    WARNINGS: tuple[str, ...]  # shown with every ranking

    def prefill_modes(self, problem: Problem) -> list[PrefillMode]:
        """Return the ways of prefilling the prompt that the search may choose among."""
        ...

    def prefill_time(
        self, problem: Problem, device: ResolvedDevice, first: Ints, end: Ints, mode: PrefillMode
    ) -> TimeByCause:
        """Return the time of one chunk on one stage."""

    def decode_time(
        self,
        problem: Problem,
        device: ResolvedDevice,
        first: Ints,
        end: Ints,
        rows: int = 1,
        link_scale: float = 1.0,
    ) -> TimeByCause:
        """Return a stage's time for a step of `rows` slots. `link_scale` weights its misses."""

    def hop_ms(
        self, problem: Problem, source: ResolvedHost, target: ResolvedHost, tokens: float
    ) -> float:
        """Return the time of a hand-off between two different hosts."""

    def hit_rate(self, problem: Problem, cached_share: Floats) -> Floats:
        """Return the share of routed experts that are found on the device."""


def memoised(
    function: Callable[Concatenate[Problem, Ints, Ints, Arguments], Result],
) -> Callable[Concatenate[Problem, Ints, Ints, Arguments], Result]:
    """Cache a function of the layers from `first` up to `end`, for each problem.

    Such functions loop over the layers in Python, so they are worked out once for all ranges and
    then looked up. The result must be an array, or a dataclass of arrays.
    """

    @functools.wraps(function)
    def cached(
        problem: Problem,
        first: Ints,
        end: Ints,
        /,
        *args: Arguments.args,
        **named: Arguments.kwargs,
    ) -> Result:
        memo = problem.memo
        of_all = (function, *args, *named.items())
        key = of_all, first.shape, first.tobytes(), end.tobytes()
        if of_all not in memo:
            cuts = np.arange(problem.layer_count + 1)
            memo[of_all] = function(problem, cuts[:, None], cuts, *args, **named)
        if key not in memo:
            memo[key] = _of_ranges(memo[of_all], first, end)
        result: Result = memo[key]
        return result

    return cached


def _of_ranges(of_all: Any, first: Ints, end: Ints) -> Any:
    """Pick these ranges of layers out of a result for all of them."""
    if isinstance(of_all, np.ndarray):
        # One that does not depend on `first`, or on either, has fewer axes.
        return of_all[(first, end)[2 - of_all.ndim :]]
    return type(of_all)(**{name: _of_ranges(x, first, end) for name, x in vars(of_all).items()})


def duration_ms(amount: Floats, giga_per_second: float) -> Floats:
    """Return the time for so many bytes at GB/s, or so many operations at GFLOP/s."""
    return amount / (giga_per_second * 1e6)
