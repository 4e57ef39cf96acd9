"""Decode with one constructed draft layer in Evener and in llama.cpp, on this host's first card."""

import argparse
import contextlib
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from bench.client import ROUNDS, connect, gateway_status, print_table, random_prompt
from bench.drafts.constructed import ACCEPTANCE, restore, with_draft_layer
from bench.offload import card
from bench.offload.card import WORKLOADS, Workload
from bench.offload.sizes import card_gib, expert_bytes
from bench.peer import BENCH_FOLDER
from evener.checkpoint import read_shape
from evener.planning.memory import GIB, stage_memory
from evener.planning.plan import AUTO_DRAFTS
from worker_svc.hardware.found_card import Route

_SHARES = {"all": 1.0, "half": 0.5}
_PEER_DEFAULT_DRAFTS = 3


@dataclass(frozen=True)
class _Constructed(Workload):
    """This workload runs the edited model, with the draft layer in a side file."""

    edited: Path = Path()
    draft: Path = Path()

    @cached_property
    def model(self) -> Path:
        return self.edited

    @property
    def whole_context(self) -> int:
        """Return a context that holds the prompt and the replies of all the timed turns."""
        return self.context(self.prompt_tokens + (ROUNDS + 1) * (self.output_tokens + 1))


class _Result(NamedTuple):
    tps: float
    drafted: int
    accepted: int


def compare(workload: str, arguments: Sequence[str]) -> None:
    """Time both engines' decode with a draft layer, on the model of this key of `WORKLOADS`."""
    parser = argparse.ArgumentParser(prog="make bench-gpu ARGS=", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_SHARES, default=list(_SHARES))
    parser.add_argument(
        "--peer-drafts",
        nargs="*",
        type=int,
        default=[_PEER_DEFAULT_DRAFTS],
        help="llama.cpp's --spec-draft-n-max, or 0 for no drafts. Each value takes a start",
    )
    parser.add_argument("--spec", nargs="*", default=[str(AUTO_DRAFTS)], help="Evener's, likewise")
    options = parser.parse_args(arguments)
    found, route = card.first_card()
    card.llama_server_program()  # so that its absence shows before the model is written
    plain = WORKLOADS[workload]
    print(f"{plain.config.layers} random layers on {found} through {route.name}", flush=True)
    restore(BENCH_FOLDER / f"{plain.name}.gguf")
    with with_draft_layer(plain.model) as (edited, draft):
        settings = {name: getattr(plain, name) for name in plain.__dataclass_fields__}
        work = _Constructed(**settings, edited=edited, draft=draft)
        for part in options.parts:
            _compare(work, route, _SHARES[part], options.peer_drafts, options.spec)


full = partial(compare, "full")
tiny = partial(compare, "tiny")


def _compare(
    work: _Constructed, route: Route, share: float, peer_drafts: list[int], specs: list[str]
) -> None:
    """Print both engines' decode rates, with `share` of the experts on the card.

    llama.cpp runs once for each --spec-draft-n-max in `peer_drafts`, and Evener once for each
    --spec in `specs`.
    """
    results = {}
    for drafts in peer_drafts:
        name = f"llama.cpp --spec-draft-n-max {drafts}"
        with _peer(work, route, share, drafts) as url:
            results[name] = _decode(work, name, url)
    best_tps = max((result.tps for result in results.values()), default=math.nan)
    for spec in specs:
        name = f"Evener --spec {spec}"
        with _evener(work, route, share, spec) as url:
            tps = _decode(work, name, url).tps
            status = gateway_status(url)
            results[name] = _Result(tps, status["drafted_tokens"], status["accepted_tokens"])
            plan = card.running_plan(url)
        keys = "decode_tps", "drafted_tps", "draft_cost", "draft_layer_cost"
        print(f"{name} planned", ", ".join(f"{key} {plan[key]:.3g}" for key in keys), flush=True)
    print_table(
        f"With {share:.0%} of the experts and a draft layer that is right {ACCEPTANCE:.0%} of the "
        f"time: {work.output_tokens} greedy tokens from a depth of {work.prompt_tokens}",
        ["Engine", "Decode, tok/s", "Drafts accepted", "Of llama.cpp's best"],
        (
            [name, f"{tps:.1f}", f"{accepted} of {drafted}", f"{tps / best_tps:.2f}x"]
            for name, (tps, drafted, accepted) in results.items()
        ),
    )


def _decode(work: _Constructed, name: str, url: str) -> _Result:
    """Return the median decode rate of a conversation's turns, and its totals of draft tokens.

    The first turn only warms the engine, so its rate is left out. `name` labels the printed rates.
    """
    conversation = random_prompt(work.prompt_tokens, work.config.vocabulary)
    options = {"n_predict": work.output_tokens, "temperature": 0, "ignore_eos": True}
    turns = []
    start_s = time.perf_counter()
    with connect(url) as client:
        for _ in range(ROUNDS + 1):
            body = options | {"prompt": conversation, "return_tokens": True}
            reply = client.post("/completion", json=body).raise_for_status().json()
            turns.append(reply["timings"])
            conversation += reply["tokens"]
    # Both engines time a reply from its first token, which the prefill gave.
    rates = [1e3 * (turn["predicted_n"] - 1) / turn["predicted_ms"] for turn in turns]
    shown = ", ".join(f"{rate:.1f}" for rate in rates)
    print(f"{name}: {shown} tok/s, in {time.perf_counter() - start_s:.1f} s", flush=True)
    return _Result(
        statistics.median(rates[1:]),
        sum(turn.get("draft_n", 0) for turn in turns),
        sum(turn.get("draft_n_accepted", 0) for turn in turns),
    )


def _peer(
    work: _Constructed, route: Route, share: float, drafts: int
) -> contextlib.AbstractContextManager[str]:
    """Start llama-server with `share` of the experts on the card, and up to `drafts` drafts.

    The context manager gives its URL. It uses the expert cache, which is its fastest way to decode
    with misses.
    """
    flags: list[object] = ["-ub", min(work.chunks)]
    if share < 1:
        cache_mib = math.ceil(share * expert_bytes(work.shape) / 2**20)
        flags += "--cpu-moe", "--moe-cache-mib", cache_mib
    if drafts:
        flags += "--spec-type", "draft-mtp", "-md", work.draft, "-ngld", "all"
        flags += "--spec-draft-n-max", drafts
    return card.peer(work, route, work.whole_context, *flags)


@contextlib.contextmanager
def _evener(work: _Constructed, route: Route, share: float, spec: str) -> Iterator[str]:
    """Start Evener with `share` of the experts on the card and this --spec, and yield its URL.

    The draft layer's memory comes on top of the experts', as it does in llama.cpp.
    """
    context = work.whole_context
    chunk = min(work.chunks)
    gib = card_gib(work.shape, range(work.config.layers), context, chunk, share)
    flags: list[object] = ["--chunk", chunk, "--spec", spec]
    if spec != "0":
        gib += _draft_bytes(work) / GIB
        flags += "--draft", work.draft
    with (
        card.workers(route, ("--memory-gib", gib) if share < 1 else ()) as addresses,
        card.gateway(work, addresses, context, *flags) as url,
    ):
        yield url


def _draft_bytes(work: _Constructed) -> int:
    """Return the card's memory that drafting adds to the plan."""
    shape = read_shape(str(work.model), "none", str(work.draft))
    memory = partial(
        stage_memory, shape, range(len(shape.layers)), slots=1, context=work.whole_context, chunk=1
    )
    return memory(kv="f16", spec=AUTO_DRAFTS).total_bytes - memory(kv="f16").total_bytes
