"""The same request on the rig as it is, to set beside a what-if."""

import dataclasses

from evener.errors import NoRoomError
from evener.planning.inventory import Inventory
from evener.planning.plan import PlanRequest, Ranking, RigOutcome
from planner_svc.cost.engines import ENGINES
from planner_svc.planner import rank


def beside_present(
    request: PlanRequest, ranking: Ranking, present: Inventory
) -> tuple[Ranking, RigOutcome]:
    """The what-if's ranking and the present rig's, both priced on the same prompt."""
    ids, options = {device.id for device in present.devices}, request.options
    if ids != {device.id for device in request.inventory.devices}:
        reserves = tuple(x for x in options.reserve_gib if x.device in ids or not x.device)
        options = dataclasses.replace(options, devices=(), split=None, reserve_gib=reserves)
    as_it_is = dataclasses.replace(request, inventory=present, options=options)
    try:
        before = rank(as_it_is)
    except NoRoomError:
        return ranking, RigOutcome(present, None)
    # Where the planner chooses the context, each has its own, and a prompt to match.
    if before.prompt_tokens < ranking.prompt_tokens:
        ranking = _at_prompt(request, ranking, before.prompt_tokens)
    elif before.prompt_tokens > ranking.prompt_tokens:
        before = _at_prompt(as_it_is, before, ranking.prompt_tokens)
    return ranking, RigOutcome(present, before)


def _at_prompt(request: PlanRequest, ranking: Ranking, tokens: int) -> Ranking:
    options = dataclasses.replace(request.options, context=ranking.context, prompt_tokens=tokens)
    if ENGINES[options.engine].pools_kv:
        options = dataclasses.replace(options, kv_tokens=ranking.kv_tokens)
    return rank(dataclasses.replace(request, options=options))
