"""Plan the same request on the rig as it is, to set beside a what-if."""

import dataclasses
from typing import Any

from evener.errors import NoRoomError
from evener.planning.inventory import Inventory
from evener.planning.plan import PlanRequest, Ranking, RigOutcome
from planner_svc.cost.engines import ENGINES
from planner_svc.planner import rank


def beside_present(
    request: PlanRequest, ranking: Ranking, present: Inventory
) -> tuple[Ranking, RigOutcome]:
    """Plan on the present hardware too, so that a hypothetical rig can be compared with it.

    `request` and `ranking` are for the hypothetical rig. Return its ranking, planned again if need
    be, and the outcome on `present`. Both get the smaller of their prompts, contexts and KV pools,
    since a larger one costs speed. Under `--context max` the sizes are what is asked about, so only
    the prompt is the same.
    """
    ids = {device.id for device in present.devices}
    options = request.options
    if ids != {device.id for device in request.inventory.devices}:
        reserves = tuple(x for x in options.reserve_gib if x.device in ids or not x.device)
        options = dataclasses.replace(options, devices=(), split=None, reserve_gib=reserves)
    as_it_is = dataclasses.replace(request, inventory=present, options=options)
    try:
        before = rank(as_it_is)
    except NoRoomError:
        return ranking, RigOutcome(present, None)
    shared = {"prompt_tokens": min(before.prompt_tokens, ranking.prompt_tokens)}
    if not options.max_context:
        shared["context"] = min(before.context, ranking.context)
        shared["kv_tokens"] = min(before.kv_tokens, ranking.kv_tokens)
    outcome = RigOutcome(present, _resized(as_it_is, before, shared))
    return _resized(request, ranking, shared), outcome


def _resized(request: PlanRequest, ranking: Ranking, shared: dict[str, int]) -> Ranking:
    """Return the request's ranking at the `shared` sizes, planning again if `ranking`'s differ.

    `shared` has some of `prompt_tokens`, `context` and `kv_tokens`.
    """
    own = {name: getattr(ranking, name) for name in ("prompt_tokens", "context", "kv_tokens")}
    sizes: dict[str, Any] = own | shared
    if sizes == own:
        return ranking
    if not ENGINES[ranking.engine].pools_kv:
        del sizes["kv_tokens"]
    return rank(dataclasses.replace(request, options=dataclasses.replace(request.options, **sizes)))
