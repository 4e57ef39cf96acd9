"""The vision encoder runs on a card if that costs little, and otherwise on a host's CPU."""

import dataclasses
from collections.abc import Callable

from evener.planning.memory import GIB
from evener.planning.plan import EncoderPlan, Plan, PlanRequest, Reserve
from planner_svc.constants import RUNTIME_GIB

# A CPU takes tens of seconds over a screenshot, so a card is worth this share of the model's speed.
MAX_SLOWDOWN = 0.1
# The encoder's process has a driver's context of its own, but none of a stage's buffers.
_CARD_RUNTIME_BYTES = int(RUNTIME_GIB * GIB) // 2


def with_room_for_encoder(
    request: PlanRequest, best_plan: Callable[[PlanRequest], Plan | None]
) -> tuple[PlanRequest, EncoderPlan | None]:
    """Place the vision encoder, and return the request less its memory, and its placement.

    The encoder goes on the card where it slows the model least, or on the first stage's CPU if
    every card would lose too much. `best_plan` plans a request, or returns None if nothing fits.
    With no encoder to place, the request is unchanged and the placement is None.
    """
    encoder = request.shape.encoder
    if not encoder or request.options.engine != "evener" or not (plain := best_plan(request)):
        return request, None
    nbytes = encoder.weight_bytes + encoder.buffer_bytes
    kinds = {device.id: device.kind for device in request.inventory.devices}
    choices = []
    for card in (id for id in plain.devices if kinds[id] != "cpu"):
        place = EncoderPlan(card, is_on_card=True, memory_bytes=nbytes + _CARD_RUNTIME_BYTES)
        plan = best_plan(_less_card_memory(request, place))
        if plan and card in plan.devices:
            speed = min(plan.speeds_over(plain))
            # Where there is room to spare on several, the one that computes fastest is best.
            stage = plan.stages[plan.devices.index(card)]
            layers_per_ms = (stage.end_layer - stage.first_layer) / stage.prompt_ms
            choices.append((round(speed, 2), layers_per_ms, place))
    if choices:
        speed, _, place = max(choices, key=lambda choice: choice[:2])
        if speed >= 1 - MAX_SLOWDOWN:
            return _less_card_memory(request, place), place
    first = plain.stages[0]
    place = EncoderPlan(first.device, is_on_card=False, memory_bytes=nbytes)
    return _less_ram(request, first.host, nbytes), place


def encoder_in(plan: Plan, place: EncoderPlan | None) -> EncoderPlan | None:
    """Return where the vision encoder runs under this plan, given the `place` chosen for it.

    If the plan does not use that device, the encoder moves to the CPU of the first stage's host.
    """
    if not place or place.device in plan.devices:
        return place
    return dataclasses.replace(place, device=plan.devices[0], is_on_card=False)


def _less_card_memory(request: PlanRequest, place: EncoderPlan) -> PlanRequest:
    """Return the request with the vision encoder's memory added to its card's --reserve-gib."""
    options = request.options
    gib = round(options.reserved_gib(place.device) + place.memory_bytes / GIB, 2)
    others = (reserve for reserve in options.reserve_gib if reserve.device != place.device)
    options = dataclasses.replace(options, reserve_gib=(*others, Reserve(gib, place.device)))
    return dataclasses.replace(request, options=options)


def _less_ram(request: PlanRequest, name: str, nbytes: int) -> PlanRequest:
    """Return the request with `nbytes` less RAM on the host `name`, which keeps at least half."""
    hosts = tuple(
        dataclasses.replace(host, ram_gib=max(host.ram_gib - nbytes / GIB, host.ram_gib / 2))
        if host.name == name and host.ram_gib
        else host
        for host in request.inventory.hosts
    )
    inventory = dataclasses.replace(request.inventory, hosts=hosts)
    return dataclasses.replace(request, inventory=inventory)
