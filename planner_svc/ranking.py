"""A plan request in, ranked plans out."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from evener.errors import NoRoomError
from evener.planning.memory import GIB
from evener.planning.plan import Plan, PlanRequest, Ranking, format_split
from planner_svc.calibration import calibrate
from planner_svc.constants import FITTED, Constants
from planner_svc.explain import describe, shortfall
from planner_svc.hardware import Correction, host_estimates
from planner_svc.objectives import Pick, fastest_read, pick, preference, workload_ms
from planner_svc.problem import STRATA_MIN_KV_RESIDENT, Problem, make_problem
from planner_svc.residency import residency
from planner_svc.space import Space
from planner_svc.tables import Placement, Tables, build_tables

# Plans on the same devices are worth showing apart when one is faster by this share.
_NOTICEABLE = 0.05
# A trade is worth a mention if it costs at most this much more decode time than the pick,
_SMALL_LOSS = 0.12
# and gains at least this much prompt speed, and twice what it loses.
_LARGE_GAIN = 0.15


def rank(request: PlanRequest, fit: Constants = FITTED) -> Ranking:
    problem = calibrate(make_problem(request, fit), request.profile.timings)
    options, tables, space = problem.options, build_tables(problem), Space.of(problem)
    best = pick(problem, tables, space, options.objective, options.decode_tolerance)
    if best is None:
        raise NoRoomError(shortfall(problem, space))
    first = describe(problem, tables, best.placement)
    trade = _trade(problem, tables, space, best)

    others = {*_alternatives(problem, tables, space, best)} if options.top > 1 else set()
    others |= {trade} if trade else set()
    ranked = sorted(others, key=lambda other: (preference(problem, tables, best, other), other))
    plans = [first]
    for plan in (describe(problem, tables, placement) for placement in ranked):
        if len(plans) < options.top and all(_adds_to(problem, plan, shown) for shown in plans):
            plans.append(plan)

    named = [d for d in problem.devices if d.id in options.devices or not options.devices]
    return Ranking(
        plans=tuple(plans),
        model=problem.shape.name,
        objective=options.objective,
        cost_model=options.cost_model,
        engine=options.engine,
        context=problem.context,
        slots=problem.slots,
        prompt_tokens=problem.prompt_tokens,
        output_tokens=options.output_tokens,
        exact=best.exact,
        spec=options.spec,
        calibrated=tuple(d.id for d in named if d.correction != Correction()),
        warnings=(*request.inventory.notes, *_warnings(problem, best, first)),
        estimates=(
            *(estimate for device in named for estimate in device.estimates),
            *host_estimates(request.inventory),
        ),
        advice=(_advice(problem, tables, space, best, first, trade),) if trade else (),
    )


def _alternatives(
    problem: Problem, tables: Tables, space: Space, best: Pick
) -> Iterator[Placement]:
    """What a person would try next: the other objectives, fewer or more devices, another order."""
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
    order = best.devices
    orders = {order[::-1]}
    if not problem.options.use_all_devices:
        smallest = min(best.stages(), key=lambda stage: stage[2] - stage[1])[0]
        orders.add(tuple(device for device in order if device != smallest))
        unused = [index for index in range(len(problem.devices)) if index not in order]
        if unused:
            fastest = max(unused, key=lambda index: problem.devices[index].prompt_gflops)
            orders |= {(*order, fastest), (fastest, *order)}
    return orders - {(), order}


def _adds_to(problem: Problem, one: Plan, other: Plan) -> bool:
    """A plan is worth showing beside a better one if it has other devices or wins at something."""
    specs = {device.id: device for device in problem.devices}
    kinds = [Counter(specs[device] for device in plan.devices) for plan in (one, other)]
    ratios = (one.prompt_tps / other.prompt_tps, one.decode_tps / other.decode_tps)
    return kinds[0] != kinds[1] or max(ratios) > 1 + _NOTICEABLE


def _trade(problem: Problem, tables: Tables, space: Space, best: Pick) -> Placement | None:
    """A placement that reads much faster than a pick made for decode, and decodes little slower."""
    if best.baseline is None:
        return None
    decode_ms = tables.decode.total(best.placement)
    wider = fastest_read(tables, space, best.placement, decode_ms * (1 + _SMALL_LOSS), quick=True)
    gain = tables.best_read(best.placement)[1] / tables.best_read(wider.placement)[1] - 1
    loss = 1 - decode_ms / tables.decode.total(wider.placement)
    return wider.placement if loss > 0 and gain >= max(_LARGE_GAIN, 2 * loss) else None


def _advice(
    problem: Problem, tables: Tables, space: Space, best: Pick, first: Plan, trade: Placement
) -> str:
    plan = describe(problem, tables, trade)
    is_default = problem.options.objective == "interactive"
    # The tolerance is counted from interactive's baseline, which `decode` has not looked for.
    default = best if is_default else pick(problem, tables, space, "interactive", quick=True)
    assert default and default.baseline
    extra = tables.decode.total(trade) / tables.decode.total(default.baseline) - 1
    flags = "--layer-split-objective interactive " * (not is_default)
    flags += f"--decode-tolerance {max(0, math.ceil(100 * extra)) / 100:g}"
    where = ",".join(plan.devices) + (f" at split {format_split(plan.split)}" * bool(plan.split))
    return (
        f"{where} reads {plan.prompt_tps / first.prompt_tps - 1:.0%} faster and decodes "
        f"{1 - plan.decode_tps / first.decode_tps:.1%} slower. To allow that, use {flags}."
    )


def _warnings(problem: Problem, best: Pick, plan: Plan) -> Iterator[str]:
    options, trained = problem.options, problem.shape.trained_context
    if problem.context > trained:
        yield f"A context of {problem.context:,} is past the {trained:,} the model was trained on."
    if not best.exact:
        yield "The search was not exhaustive, so a slightly better plan may exist."
    if options.cost_model == "reference":
        yield "The reference model's speeds only rank the plans; they do not predict tok/s."
    if options.kv_resident and options.kv_resident < STRATA_MIN_KV_RESIDENT:
        yield f"Strata wants a --kv-resident of at least {STRATA_MIN_KV_RESIDENT:,}."
    needed: Counter[str] = Counter()
    for (index, first, end), stage in zip(best.placement.stages(), plan.stages, strict=True):
        device = problem.devices[index]
        held = residency(problem, device, np.array(first), np.array(end), plan.chunk)
        uncached = int(held.all_expert_bytes) - stage.memory.expert_bytes
        needed[stage.host] += stage.memory.total_bytes if device.is_cpu else uncached
    for host in dict.fromkeys(device.host for device in problem.devices):
        if needed[host.name] > host.ram_bytes:
            yield (
                f"Host {host.name} needs {needed[host.name] / GIB:.1f} GiB of RAM and has "
                f"{host.ram_bytes / GIB:.1f}. The rest is read from disk as it is used, at "
                f"{host.disk_gbps:g} GB/s unless disk_gbps says otherwise."
            )
