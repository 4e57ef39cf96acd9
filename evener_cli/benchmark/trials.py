"""Choose which placements to time and at which depths, and ask the planner to predict each."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evener.errors import InputError, NoRoomError
from evener.planning.plan import Plan, PlanOptions, PlanRequest, Ranking, format_split
from gateway.cluster.planning import keep_default_sizes
from planner_svc.planner import next_best_splits, rank

_MIN_DEPTH = 128
_DEPTH_FACTORS = (16, 4, 1)
_RIVALS = 3  # the splits that a sweep times besides the pick and the even one


@dataclass(frozen=True)
class Trial:
    """A trial is one placement to time. Its predictions are made before anything is timed."""

    labels: tuple[str, ...]
    options: PlanOptions  # they leave the planner no choice
    predicted: Mapping[int, Plan]  # by depth: the tokens of the prompt, which decode follows

    @property
    def placement(self) -> str:
        split = self.options.split
        return " ".join(self.options.devices) + (f", split {format_split(split)}" if split else "")


@dataclass(frozen=True)
class Speeds:
    prompt_tps: float
    decode_tps: float


@dataclass(frozen=True)
class Results:
    request: PlanRequest
    ranking: Ranking
    timed: Sequence[tuple[Trial, Mapping[int, Speeds]]]  # the plan in force first
    notes: Sequence[str]  # on trials that were left out
    was_contended: bool = False  # whether other programs took the workers' cores meanwhile

    def at_typical_depth(self) -> list[tuple[Trial, Plan, Speeds]]:
        """Return each trial with its predicted plan and measured speeds, at `--prompt-tokens`."""
        depth = self.ranking.prompt_tokens
        return [(trial, trial.predicted[depth], speeds[depth]) for trial, speeds in self.timed]


def choose_trials(
    request: PlanRequest, ranking: Ranking, depths: Sequence[int], sweep: bool
) -> tuple[list[Trial], list[str]]:
    """Return the placements to time, each with its predictions, and notes on any left out.

    The ranking's best plan comes first. It is timed at the ranking's typical prompt length and at
    `depths`, which default to fractions of that. `sweep` adds rival splits, at that length alone.
    """
    typical = ranking.prompt_tokens
    depths = depths or [
        typical // divisor for divisor in _DEPTH_FACTORS if typical // divisor >= _MIN_DEPTH
    ]
    depths = sorted({*depths, typical})
    output_tokens = min(ranking.output_tokens, ranking.context - depths[-1])
    if output_tokens < 2:
        raise InputError(
            f"Timing decode takes 2 --output-tokens or more after a prompt of {depths[-1]:,}, "
            f"and --context is {ranking.context:,}."
        )
    options = dataclasses.replace(
        keep_default_sizes(request.options, ranking),
        context=ranking.context,
        slots=ranking.slots,
        prompt_tokens=typical,
    )
    request = dataclasses.replace(request, options=options)

    notes: list[str] = []
    named = [("yours" if options.split else "pick", ranking.plans[0])]
    labels: dict[tuple[object, ...], list[str]] = {}
    plans: dict[tuple[object, ...], Plan] = {}
    for label, plan in [*named, *(_rivals(request, notes) if sweep else ())]:
        plans.setdefault((plan.devices, plan.split), plan)
        labels.setdefault((plan.devices, plan.split), []).append(label)

    trials: list[Trial] = []
    for key, plan in plans.items():
        fixed = dataclasses.replace(
            options,
            devices=plan.devices,
            split=plan.split or None,
            chunk=plan.chunk,
            output_tokens=output_tokens,
        )
        predicted = {
            depth: _best(request, fixed, prompt_tokens=depth)
            for depth in ([typical] if trials else depths)
        }
        trials.append(Trial(tuple(dict.fromkeys(filter(None, labels[key]))), fixed, predicted))
    return trials, notes


def _rivals(request: PlanRequest, notes: list[str]) -> Iterator[tuple[str, Plan]]:
    """Yield the plans that a sweep times, each after its label.

    They are the planner's best ("pick"), a few runners-up (""), and the split with equal layers on
    each device ("even"). If there is no such split, the reason is appended to `notes`.
    """
    options = dataclasses.replace(request.options, split=None, top=2)
    request = dataclasses.replace(request, options=options)
    pick, *others = rank(request).plans
    yield "pick", pick
    rivals = {(x.devices, x.split): x for x in (*others, *next_best_splits(request, _RIVALS))}
    yield from (("", plan) for plan in list(rivals.values())[:_RIVALS])

    layers = len(request.shape.layers)
    ids = [device.id for device in request.inventory.devices]
    devices = pick.devices if pick.split else (options.devices or tuple(ids[:layers]))
    if len(devices) == 1:
        notes.append("With one device there is no split to sweep.")
        return
    even = (layers * at // len(devices) for at in range(1, len(devices)))
    # A stage cannot start at a layer that reads an earlier layer's KV cache.
    split = tuple(min(request.shape.cuts, key=lambda cut: abs(cut - at)) for at in even)
    try:
        yield "even", _best(request, options, devices=devices, split=split)
    except (NoRoomError, InputError):
        notes.append(f"The even split, {format_split(split)}, does not fit.")


def _best(request: PlanRequest, options: PlanOptions, **changes: Any) -> Plan:
    """Return the planner's best plan under the options, with `changes` made to them."""
    options = dataclasses.replace(options, top=1, **changes)
    return rank(dataclasses.replace(request, options=options)).plans[0]
