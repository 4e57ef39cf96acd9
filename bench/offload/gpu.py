"""Evener beside llama.cpp's best on this host's first card, with all and half of the experts."""

import argparse
import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.client import Stream, column_medians, connect, print_table, random_prompt
from bench.offload import card
from bench.offload.card import WORKLOADS, Workload
from bench.offload.sizes import card_gib, expert_bytes
from worker_svc.hardware.found_card import Route

Flags = tuple[object, ...]

_AGENT_TURNS = 5
_CPU_SHARE = 0.5  # of llama.cpp's misses, as an alternative to its default of none


def compare(workload: str, arguments: Sequence[str]) -> None:
    """Time Evener and llama.cpp on the first card, with the model of this key of `WORKLOADS`."""
    work = WORKLOADS[workload]
    parts: dict[str, Callable[[Workload, Route], None]] = {
        "all": partial(_prefill_and_decode, share=1),
        "half": partial(_prefill_and_decode, share=0.5),
        "agent": _agent,
        "long": _long_prompt,
    }
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args(arguments).parts
    found, route = card.first_card()
    card.llama_server_program()  # so that its absence shows before the model is written
    print(f"{work.config.layers} random layers on {found} through {route.name}", flush=True)
    for name in names:
        parts[name](work, route)


gpu = partial(compare, "wide")
full = partial(compare, "full")
tiny = partial(compare, "tiny")


def _prefill_and_decode(work: Workload, route: Route, share: float) -> None:
    """Compare the engines' rates, each with `share` of the experts on the card."""
    context = work.context(work.prompt_tokens)
    theirs = {}
    for flags in _peer_settings(work, share):
        name = _peer_name(flags)
        with card.peer(work, route, context, *flags) as url:
            theirs[name] = card.rates(work, name, url, work.prompt_tokens)
    best = [max(column) for column in zip(*theirs.values(), strict=True)]

    rows = [[name, *rates, "", ""] for name, rates in theirs.items()]
    for chunk in work.chunks:
        name = f"Evener --chunk {chunk}"
        with _evener(work, route, context, chunk, share) as url:
            ours = card.rates(work, name, url, work.prompt_tokens)
            ratios = [f"{mine / other:.2f}x" for mine, other in zip(ours, best, strict=True)]
            rows.append([f"{name}, {_cache_summary(url)}", *ours, *ratios])
    print_table(
        f"With {share:.0%} of the experts, in tok/s: {work.prompt_tokens} tokens read, then "
        f"{work.output_tokens} decoded",
        ["Engine", "Prefill", "Decode", "Of llama.cpp's best prefill", "Of its best decode"],
        rows,
    )


def _long_prompt(work: Workload, route: Route) -> None:
    """Prefill one long prompt with all of the experts, where the largest chunk is best for both."""
    tokens = work.long_prompt_tokens
    context = work.context(tokens)
    chunk = max(work.chunks)

    def rates(url: str) -> tuple[float, float]:
        Stream(url, random_prompt(chunk, work.config.vocabulary), 2).finish()
        prompt = random_prompt(tokens, work.config.vocabulary)
        run = Stream(url, prompt, work.output_tokens).finish()
        return run.prompt_tps, run.decode_tps

    with card.peer(work, route, context, "-ub", chunk) as url:
        theirs = rates(url)
    with _evener(work, route, context, chunk, 1) as url:
        ours = rates(url)
    print_table(
        f"With all of the experts, in tok/s: one prompt of {tokens} tokens, in chunks of {chunk}",
        ["", "Evener", "llama.cpp", "Ratio"],
        (
            [name, f"{mine:.1f}", f"{other:.1f}", f"{mine / other:.2f}x"]
            for name, mine, other in zip(("Prefill", "Decode"), ours, theirs, strict=True)
        ),
    )


def _agent(work: Workload, route: Route) -> None:
    """Compare the engines on an agent's turns, each with half of the experts on the card."""
    turn_tokens = work.agent_read_tokens + work.agent_output_tokens
    context = work.context(work.agent_depth + (_AGENT_TURNS + 1) * turn_tokens)
    chunk = min(work.chunks)  # a turn's new tokens fit even the smallest chunk
    medians = {}
    for experts in _peer_experts(work, 0.5):
        flags = "-ub", chunk, *experts
        with card.peer(work, route, context, *flags) as url:
            medians[_peer_name(flags)] = _median_turn(work, url)
    best_s = min(turn_s for turn_s, *_ in medians.values())
    with _evener(work, route, context, chunk, 0.5) as url:
        medians["Evener"] = _median_turn(work, url)
    print_table(
        f"An agent's turn with 50% of the experts: at a depth of {work.agent_depth}, "
        f"{work.agent_read_tokens} tokens read and {work.agent_output_tokens} decoded",
        ["Engine", "Turn, s", "Read, s", "Tokens not reused", "Speed, of llama.cpp's best"],
        (
            [name, f"{turn_s:.2f}", f"{read_s:.2f}", tokens, f"{best_s / turn_s:.2f}x"]
            for name, (turn_s, read_s, tokens) in medians.items()
        ),
    )


def _median_turn(work: Workload, url: str) -> list[float]:
    """Run an agent's turns on the server at `url`, and return three medians.

    They are a turn's seconds at the client, and the seconds and the tokens of its prefill as the
    server reports them.
    """
    vocabulary = work.config.vocabulary
    conversation = random_prompt(work.agent_depth, vocabulary)
    options = {"n_predict": work.agent_output_tokens, "temperature": 0, "ignore_eos": True}
    turns = []
    with connect(url) as client:
        for _ in range(_AGENT_TURNS + 1):  # the first also prefills up to the depth
            conversation += random_prompt(work.agent_read_tokens, vocabulary)
            body = options | {"prompt": conversation, "return_tokens": True}
            start_s = time.perf_counter()
            reply = client.post("/completion", json=body).raise_for_status().json()
            turn_s = time.perf_counter() - start_s
            timings = reply["timings"]
            turns.append((turn_s, timings["prompt_ms"] / 1e3, timings["prompt_n"]))
            conversation += reply["tokens"]
    return column_medians(turns[1:])


def _peer_experts(work: Workload, share: float) -> list[Flags]:
    """Return llama.cpp's flags for three ways to keep `share` of the experts on the card.

    They are whole layers, its expert cache, and that cache with some misses computed on the CPU.
    """
    whole_layers = "--n-cpu-moe", round((1 - share) * work.config.layers)
    cache = "--cpu-moe", "--moe-cache-mib", math.ceil(share * expert_bytes(work.shape) / 2**20)
    return [whole_layers, cache, (*cache, "--moe-cache-cpu-share", _CPU_SHARE)]


def _peer_settings(work: Workload, share: float) -> list[Flags]:
    """Return the flags of each llama-server to time, with `share` of the experts on the card."""
    if share == 1:
        return [("-ub", chunk) for chunk in work.chunks]
    whole_layers, cache, sharing_cache = _peer_experts(work, share)
    small, large = work.chunks
    # -ub bears only on prefill and the CPU's share only on decode, so one start tries both.
    return [
        ("-ub", small, *whole_layers),
        ("-ub", large, *whole_layers),
        ("-ub", small, *cache),
        ("-ub", large, *sharing_cache),
    ]


def _peer_name(flags: Flags) -> str:
    return " ".join(map(str, ("llama.cpp", *flags)))


@contextlib.contextmanager
def _evener(work: Workload, route: Route, context: int, chunk: int, share: float) -> Iterator[str]:
    """Start Evener with room on the card for `share` of the experts, and yield its URL."""
    gib = card_gib(work.shape, range(work.config.layers), context, chunk, share)
    with (
        card.workers(route, ("--memory-gib", gib) if share < 1 else ()) as addresses,
        card.gateway(work, addresses, context, "--chunk", chunk) as url,
    ):
        yield url


def _cache_summary(url: str) -> str:
    """Say what share of its experts a one-stage server caches, and its hit rate in decode."""
    (stage,) = card.running_plan(url)["stages"]
    families = text_string_to_metric_families(httpx.get(f"{url}/metrics", trust_env=False).text)
    samples = (sample for family in families for sample in family.samples)
    totals = {x.name: x.value for x in samples if x.labels.get("phase") == "decode"}
    hits = totals["evener_stage_expert_hits_total"] / totals["evener_stage_expert_lookups_total"]
    return f"{stage['cached_experts'] / stage['experts']:.0%} cached and {hits:.0%} hits"
