"""Recognise by name the cards that workers cannot use, or can use only with more installed."""

import re

from evener.planning.inventory import Device
from planner_svc.hardware.catalog import find_card

_APPLE = re.compile(r"\bapple\b|\bm[1-9] (pro|max|ultra)\b", re.I)
# Kepler and what came before it: Tesla K80, Quadro K4000, GeForce GTX 680, GT 710.
_BEFORE_MAXWELL = re.compile(r"\bk([248]0|[456]\d00)[a-z]?\b|\bgtx? ?(?!7(45|50))[4-7]\d\d\b", re.I)
_NEED_CUDA_12 = ("maxwell", "pascal", "volta")


def serving_obstacle(device: Device) -> str | None:
    """Return a sentence on what keeps `evener serve` from using this card, or None.

    The check goes by the card's name. A CPU passes, and so does a card that a worker has timed.
    """
    if device.kind == "cpu" or device.prompt_gflops:
        return None
    card = f"{device.id} ({device.name})"
    listed = find_card(device.name)
    if _APPLE.search(device.name):
        return f"Evener cannot serve on {card}: it runs on Linux, and has no Metal back end."
    if _BEFORE_MAXWELL.search(device.name):
        return (
            f"Evener cannot serve on {card} with CUDA, since ggml's kernels need Maxwell or later. "
            "It works only if its driver offers Vulkan 1.2."
        )
    if listed and listed.architecture in _NEED_CUDA_12:
        return (
            f"To serve on {card}, first install a CUDA 12 toolkit or Vulkan's build tools: "
            f"CUDA 13, which `evener setup` can fetch, dropped {listed.architecture.title()}."
        )
    return None
