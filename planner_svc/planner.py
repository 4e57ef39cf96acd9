"""Turn a plan request into ranked plans."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from evener.errors import NoRoomError
from evener.planning.memory import kv_capacity
from evener.planning.plan import ObjectiveName, Plan, PlanRequest, Ranking
from planner_svc import report
from planner_svc.constants import FITTED, Constants
from planner_svc.context import with_default_context, with_longest_context
from planner_svc.cost.calibration import calibrate
from planner_svc.cost.engines import ENGINES
from planner_svc.cost.interface import Problem
from planner_svc.cost.tables import CostTables, build_tables, search_space
from planner_svc.drafts import with_drafts_that_pay
from planner_svc.encoder import encoder_in, with_room_for_encoder
from planner_svc.hardware.resolve import Correction, host_estimates
from planner_svc.hardware.support import serving_obstacle
from planner_svc.kv_pool import with_default_pool
from planner_svc.left_out import why_left_out
from planner_svc.objectives import Pick, fastest_prefill, pick, preference, workload_ms
from planner_svc.ram import more_ram
from planner_svc.report import describe
from planner_svc.request import make_problem
from planner_svc.search.goal import Placement
from planner_svc.search.space import Space

# Plans on the same devices are worth showing apart when one is faster by this share.
_NOTICEABLE = 0.05
# A trade of decode for prefill is suggested if it adds at most _SMALL_LOSS to the decode time, and
# its gain in prefill speed is at least _LARGE_GAIN and twice its loss.
_SMALL_LOSS = 0.12
_LARGE_GAIN = 0.15
_KV_GAIN = 1.1  # a smaller KV cache is suggested if decode is this many times as fast
_CACHE_STEPS = 8  # llama.cpp's expert cache is tried in these parts of the cards' memory
_CRAMPED = 1.5  # half of the longest context is suggested if it is this many times as fast


def rank(request: PlanRequest, fit: Constants = FITTED) -> Ranking:
    """Return the best plan by the request's objective, and the alternatives worth showing.

    `fit` holds the cost model's fitted constants. If nothing fits, this raises `NoRoomError`.
    """
    request, encoder = with_room_for_encoder(request, partial(_best_plan, fit=fit))
    problem = _problem(request, fit)
    options = problem.options
    tables = build_tables(problem)
    space = search_space(problem)
    best = pick(problem, tables, space, options.objective, options.decode_tolerance)
    if best is None:
        raise NoRoomError(" ".join([report.shortfall(problem, space), *request.inventory.notes]))
    first = describe(problem, tables, best.placement)
    report.check_host_kv(problem, first)
    trade = _trade(problem, tables, space, best)

    others = {*_alternatives(problem, tables, space, best)} if options.top > 1 else set()
    if trade:
        others.add(trade)
    ranked = sorted(others, key=lambda other: (preference(problem, tables, best, other), other))
    plans = [first]
    for plan in (describe(problem, tables, placement) for placement in ranked):
        if len(plans) < options.top and all(_adds_to(problem, plan, shown) for shown in plans):
            plans.append(plan)

    advice = [report.advice(problem, tables, space, best, first, trade)] if trade else []
    named = [d for d in problem.devices if d.id in options.devices or not options.devices]
    return Ranking(
        plans=tuple(plans),
        model=problem.shape.name,
        objective=options.objective,
        cost_model=options.cost_model,
        engine=options.engine,
        context=problem.context,
        slots=problem.slots,
        kv_tokens=problem.kv_tokens,
        kv_resident=problem.kv_resident,
        prompt_tokens=problem.prompt_tokens,
        output_tokens=options.output_tokens,
        exact=best.exact,
        spec=options.spec,
        calibrated=tuple(d.id for d in named if d.correction != Correction()),
        warnings=(
            *_obstacles(request, first),
            *request.inventory.notes,
            *report.warnings(problem, best, first),
        ),
        left_out=tuple(why_left_out(problem, tables, best, first, ranked)),
        estimates=(
            *(estimate for device in named for estimate in device.estimates),
            *host_estimates(request.inventory),
        ),
        advice=(
            *advice,
            *_shorter_context(request, problem, first),
            *_smaller_kv(request, problem, first),
            *more_ram(request, problem, first, partial(_best_variant, problem=problem)),
        ),
        moe_cache_mib=options.moe_cache_mib or 0,
        encoder=encoder_in(first, encoder),
    )


def _problem(request: PlanRequest, fit: Constants) -> Problem:
    """Return the problem to search, with every setting that the request leaves open chosen.

    Those are the context, speculative decoding, the KV pool and llama.cpp's expert cache. `fit`
    holds the cost model's fitted constants.
    """
    best_plan = partial(_best_plan, fit=fit)
    if request.options.context is None and request.options.max_context:
        request = with_longest_context(request, fit)
    elif request.options.context is None:
        request = with_default_context(request, _sized_problem(request, fit), best_plan)
    if request.options.auto_spec:  # this comes last, so that drafts never shorten the context
        ENGINES[request.options.engine].check(request.options)
        request = with_drafts_that_pay(request, best_plan)
    problem = _sized_problem(request, fit)
    options = problem.options
    # Whoever states a split or a chunk is describing a run of their own.
    is_open = options.moe_cache_mib is None and options.split is None and options.chunk is None
    if is_open and ENGINES[options.engine].supports_moe_cache:
        return _with_best_moe_cache(request, problem)
    return problem


def _with_best_moe_cache(request: PlanRequest, problem: Problem) -> Problem:
    """Return the problem with the --moe-cache-mib for llama.cpp that suits the objective best.

    The size is 0 if no cache is best. The problem is unchanged if all experts fit on the cards.
    """
    plain = _best_variant(request, problem)
    if not (plain and any(stage.host_expert_layers for stage in plain.stages)):
        return problem
    cards_mib = [int(device.free_bytes) // 2**20 for device in problem.devices if not device.is_cpu]
    steps = range(1, _CACHE_STEPS)
    sizes = {
        mib * step // _CACHE_STEPS for mib in (max(cards_mib), sum(cards_mib)) for step in steps
    }
    plans = {mib: _best_variant(request, problem, moe_cache_mib=mib) for mib in [0, *sorted(sizes)]}

    def cost(plan: Plan | None) -> float:
        if plan is None:
            return math.inf
        by_objective = {"decode": -plan.decode_tps, "prompt": -plan.prompt_tps}
        return by_objective.get(problem.options.objective, plan.workload_s)

    best_mib = min(plans, key=lambda mib: cost(plans[mib]))
    options = dataclasses.replace(request.options, moe_cache_mib=best_mib)
    return _sized_problem(dataclasses.replace(request, options=options), problem.fit)


def _sized_problem(request: PlanRequest, fit: Constants) -> Problem:
    """Return the request's problem, with its KV pool sized and its devices calibrated."""
    return calibrate(with_default_pool(make_problem(request, fit)), request.profile.timings)


def _best_plan(request: PlanRequest, fit: Constants) -> Plan | None:
    """Return the best plan that a quick search finds, or None if nothing fits."""
    problem = _sized_problem(request, fit)
    tables = build_tables(problem)
    best = pick(problem, tables, search_space(problem), problem.options.objective, quick=True)
    if best is None:
        return None
    plan = describe(problem, tables, best.placement)
    try:
        report.check_host_kv(problem, plan)
    except NoRoomError:
        return None
    return plan


def _best_variant(request: PlanRequest, problem: Problem, **changes: Any) -> Plan | None:
    """Return the best plan with `changes` made to the problem's options, or None if none fits.

    The context and the prompt's length stay the problem's, unless `changes` names them.
    """
    sizes: dict[str, Any] = {"context": problem.context, "prompt_tokens": problem.prompt_tokens}
    options = dataclasses.replace(problem.options, **sizes | changes)
    return _best_plan(
        dataclasses.replace(request, shape=problem.shape, options=options), problem.fit
    )


def _smaller_kv(request: PlanRequest, problem: Problem, plan: Plan) -> Iterator[str]:
    """Yield a tip if the KV cache displaces so many experts that decode suffers."""
    if all(stage.hit_rate == 1 for stage in plan.stages):
        return
    changes: dict[str, Any] = {}
    if problem.options.kv != "int8":
        changes["kv"] = "int8"
    if ENGINES[problem.options.engine].pools_kv:
        changes["kv_tokens"] = problem.context
    other = _best_variant(request, problem, **changes) if changes else None
    if other and other.decode_tps > _KV_GAIN * plan.decode_tps:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
        yield (
            f"The KV cache takes room from the experts. With {flags}, decode would be "
            f"{other.decode_tps / plan.decode_tps - 1:.0%} faster, at {other.decode_tps:.1f} "
            f"tok/s, and prefill would run at {other.prompt_tps:,.0f}."
        )


def _shorter_context(request: PlanRequest, problem: Problem, plan: Plan) -> Iterator[str]:
    """Yield a tip if `--context max` leaves too little room for experts or a larger chunk."""
    half = kv_capacity(problem.context // 2)
    if request.options.context or not request.options.max_context or half < problem.prompt_tokens:
        return
    other = _best_variant(request, problem, context=half)
    if other and max(other.speeds_over(plan)) > _CRAMPED:
        yield (
            f"The longest context leaves little room for the rest. With --context {half}, the same "
            f"prompt would prefill at {other.prompt_tps:,.0f} tok/s, and decode at "
            f"{other.decode_tps:.1f}."
        )


def _obstacles(request: PlanRequest, plan: Plan) -> Iterator[str]:
    """Yield whatever would keep `evener serve` from running this plan."""
    if request.options.engine == "evener":
        used = (device for device in request.inventory.devices if device.id in plan.devices)
        yield from filter(None, map(serving_obstacle, used))


def _alternatives(
    problem: Problem, tables: CostTables, space: Space, best: Pick
) -> Iterator[Placement]:
    """Yield placements to show beside `best`, such as a person would try next.

    They are the choices of the decode and prompt objectives, those on other devices or in another
    order, and the best single device.
    """
    options = problem.options
    picks = [
        pick(problem, tables, space, objective, quick=True)
        for objective in ("decode", "prompt")
        if objective != options.objective
    ]
    if not options.devices:
        picks += [
            pick(problem, tables, Space.in_order(order), options.objective, quick=True)
            for order in _other_orders(problem, best.placement)
            if not space.keep_order or order == tuple(sorted(order))
        ]
    yield from (found.placement for found in picks if found)
    if not options.devices and not options.use_all_devices:
        alone = [Placement((d,), (0, problem.layer_count)) for d in range(len(problem.devices))]
        alone = [placement for placement in alone if tables.decode.total(placement) < math.inf]
        yield from sorted(alone, key=lambda one: workload_ms(problem, tables, one))[:1]


def _other_orders(problem: Problem, best: Placement) -> set[tuple[int, ...]]:
    """Return orders of device indexes that differ a little from that of `best`.

    They are its reverse, the order without the stage of fewest layers, and the order with the
    fastest unused device at either end.
    """
    order = best.devices
    orders = {order[::-1]}
    if not problem.options.use_all_devices:
        smallest = min(best.stages(), key=lambda stage: stage[2] - stage[1])[0]
        orders.add(tuple(device for device in order if device != smallest))
        unused = [index for index in range(len(problem.devices)) if index not in order]
        if unused:
            fastest = max(unused, key=lambda index: problem.devices[index].speeds.prompt_gflops)
            orders |= {(*order, fastest), (fastest, *order)}
    return orders - {(), order}


def _adds_to(problem: Problem, one: Plan, other: Plan) -> bool:
    """Return whether the plan `one` is worth listing beside `other`.

    It is if it uses different hardware, or is over 5% faster in prefill or decode. Another order of
    the devices, or an identical card in place of one, does not count as different.
    """
    by_id = {device.id: device for device in problem.devices}
    kinds = [Counter(by_id[device] for device in plan.devices) for plan in (one, other)]
    return kinds[0] != kinds[1] or max(one.speeds_over(other)) > 1 + _NOTICEABLE


def _trade(problem: Problem, tables: CostTables, space: Space, best: Pick) -> Placement | None:
    """Return a placement that prefills much faster than `best` and decodes a little slower.

    The result is None if there is none, or if the objective sets no limit on decode time.
    """
    if best.baseline is None:
        return None
    decode_ms = tables.decode.total(best.placement)
    cap_ms = decode_ms * (1 + _SMALL_LOSS)
    wider = fastest_prefill(tables, space, best.placement, cap_ms, quick=True)
    gain = tables.prefill_ms(best.placement) / tables.prefill_ms(wider.placement) - 1
    loss = 1 - decode_ms / tables.decode.total(wider.placement)
    return wider.placement if loss > 0 and gain >= max(_LARGE_GAIN, 2 * loss) else None


def next_best_splits(request: PlanRequest, count: int) -> list[Plan]:
    """Return up to `count` runners-up to the request's best plan, best first.

    Each keeps that plan's devices, and moves one boundary between two of its stages.
    """
    request, _ = with_room_for_encoder(request, partial(_best_plan, fit=FITTED))
    problem = _problem(request, FITTED)
    options = problem.options
    tables = build_tables(problem)
    best = pick(problem, tables, search_space(problem), options.objective, options.decode_tolerance)
    if best is None:
        return []
    cuts = range(1, len(best.placement.devices))
    moved = {one for at in cuts for one in _moved(tables, best.placement, at)} - {best.placement}
    ranked = sorted(moved, key=lambda one: (preference(problem, tables, best, one), one))
    return [describe(problem, tables, placement) for placement in ranked[:count]]


def _moved(tables: CostTables, placement: Placement, at: int) -> list[Placement]:
    """Return each placement that moves only the stage boundary `cuts[at]`, and still fits."""
    cuts = placement.cuts
    moved = (
        Placement(placement.devices, (*cuts[:at], cut, *cuts[at + 1 :]))
        for cut in range(cuts[at - 1] + 1, cuts[at + 1])
    )
    return [one for one in moved if tables.decode.total(one) < math.inf]


@dataclass(frozen=True)
class Sweep:
    """A sweep holds the predicted speeds against the split, for plotting."""

    curves: tuple[tuple[Plan, ...], ...]  # for each cut, the plans that move it and no other
    picks: dict[ObjectiveName, Plan]


def sweep(request: PlanRequest, around: Plan) -> Sweep:
    """Predict the speeds as each stage boundary of the plan `around` moves, one at a time.

    Positions that do not fit are left out. The result also has each objective's best plan.
    """
    request, _ = with_room_for_encoder(request, partial(_best_plan, fit=FITTED))
    problem = _problem(request, FITTED)
    tables = build_tables(problem)
    space = search_space(problem)
    ids = [device.id for device in problem.devices]
    order = tuple(ids.index(device) for device in around.devices)
    cuts = (0, *around.split, problem.layer_count)

    def curve(at: int) -> tuple[Plan, ...]:
        moved = _moved(tables, Placement(order, cuts), at)
        return tuple(describe(problem, tables, one) for one in moved)

    picks = {
        objective: describe(problem, tables, found.placement)
        for objective in get_args(ObjectiveName)
        if (found := pick(problem, tables, space, objective, problem.options.decode_tolerance))
    }
    return Sweep(tuple(curve(at) for at in range(1, len(cuts) - 1)), picks)
