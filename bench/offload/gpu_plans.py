"""The planner's predictions beside what this host's first card does, with half of the experts."""

import argparse
import math
import time
from collections.abc import Sequence
from typing import Any

from bench.client import Stream, print_table, random_prompt
from bench.offload import card
from bench.offload.card import WORKLOADS
from bench.offload.sizes import card_gib
from evener.planning.memory import GIB

_SHARE = 0.5
_SLOW_LINK_GBPS = 6.0  # PCIe 4.0 x4
_MEMORY_SAMPLE_S = 1.0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=", description=__doc__)
    parser.add_argument("--model", choices=WORKLOADS, default="full")
    return parser


def split(arguments: Sequence[str]) -> None:
    """Print measured and predicted speeds at the even split and at the planner's.

    Two workers share the one card, and the second one's copies are slowed to emulate a narrow link.
    """
    work = WORKLOADS[_parser().parse_args(arguments).model]
    found, route = card.first_card()
    prompt_tokens = work.agent_depth  # several chunks, so that the stages overlap
    context = work.context(prompt_tokens)
    middle = work.config.layers // 2
    last_half = range(middle, work.config.layers)  # it is the larger, since it has the head
    memory = "--memory-gib", card_gib(work.shape, last_half, context, max(work.chunks), _SHARE)
    goal = "--layer-split-objective", "prompt", "--prompt-tokens", prompt_tokens

    rows = []
    with card.workers(route, memory, (*memory, "--emulate-link-gbps", _SLOW_LINK_GBPS)) as both:
        for name, layer_split in (("Even", middle), ("The planner's", "auto")):
            flags = "--devices", "gpu0,gpu1", "--layer-split", layer_split, *goal
            with card.gateway(work, both, context, *flags) as url:
                plan = card.running_plan(url)
                prefill_tps, decode_tps = card.rates(work, name, url, prompt_tokens)
            rows.append([name, *plan["split"], *_speed_cells(plan, prefill_tps, decode_tps)])
    print_table(
        f"Emulated: two workers share {found}, one behind {_SLOW_LINK_GBPS:g} GB/s, and read "
        f"{prompt_tokens} tokens. The planner takes each to have a card to itself",
        ["Split", "At", *_SPEED_HEADERS],
        rows,
    )


def deep(arguments: Sequence[str]) -> None:
    """Prefill one very long prompt for each depth, and decode at its end."""
    parser = _parser()
    parser.add_argument("--depths", nargs="+", type=int, help="default: 128000 400000")
    options = parser.parse_args(arguments)
    work = WORKLOADS[options.model]
    found, route = card.first_card()

    rows = []
    for depth in options.depths or work.depths:
        context = work.context(depth)
        gib = card_gib(work.shape, range(work.config.layers), context, max(work.chunks), _SHARE)
        stretch = ("--rope-scaling", "yarn") if context > work.config.trained_context else ()
        idle_gib = _free_gib()
        with (
            card.workers(route, ("--memory-gib", gib)) as addresses,
            card.gateway(work, addresses, context, "--prompt-tokens", depth, *stretch) as url,
        ):
            plan = card.running_plan(url)
            stream = Stream(url, random_prompt(depth, work.config.vocabulary), work.output_tokens)
            min_free_gib = _free_gib()
            while stream.is_alive():
                time.sleep(_MEMORY_SAMPLE_S)
                min_free_gib = min(min_free_gib, _free_gib())
            stream.finish()
        memory = f"{idle_gib - min_free_gib:.2f}", f"{plan['stages'][0]['free_bytes'] / GIB:.2f}"
        rows.append([depth, *_speed_cells(plan, stream.prompt_tps, stream.decode_tps), *memory])
    print_table(
        f"{work.config.layers} random layers on {found} through {route.name}, in one run",
        ["Depth", *_SPEED_HEADERS, "Peak GiB, sampled", "GiB that the plan had"],
        rows,
    )


_SPEED_HEADERS = "Chunk", "Prefill tok/s", "Predicted", "Decode tok/s", "Predicted"


def _speed_cells(plan: Any, prefill_tps: float, decode_tps: float) -> list[object]:
    """Return a table's cells: the plan's chunk, then each measured rate and its prediction."""
    speeds = prefill_tps, plan["prompt_tps"], decode_tps, plan["decode_tps"]
    return [plan["chunk"], *(f"{speed:.1f}" for speed in speeds)]


def _free_gib() -> float:
    """Return the first card's free memory at this moment, or NaN if its driver does not tell."""
    found, _ = card.first_card()
    free_gib = found.listed.free_gib
    return math.nan if free_gib is None else free_gib
