"""Evener beside llama.cpp at its best, on the CPU."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.client import (
    ROUNDS,
    Stream,
    four_streams,
    fresh_prompt,
    print_table,
    random_prompt,
)
from bench.peer import granite_gguf, llama_program, random_gguf, rpc_server
from evener.checkpoint import read_shape
from evener.planning.memory import GIB, stage_memory
from testbed.models.random_gguf import THIN, THIN_FORMATS, WIDE, WIDE_FORMATS
from testbed.servers import llama_server, serve, services
from worker_svc.hardware.host import usable_cores

SLOTS = 4
CONTEXT = 4352
LONG_TOKENS = 4096
_FINALISTS = 2  # of the peer's settings, since one noisy trial may misjudge its best
_FLASH = "-fa on", "-fa off"

Prompts = Callable[[int], list[int]]  # gives a new prompt of this many tokens at each call


class _Work(NamedTuple):
    name: str
    rate: Callable[[str], float]  # from a server's URL, in tokens a second
    rounds: int = 2 * ROUNDS + 1


class _LongPrompts:
    """This keeps each server's latest long prompt, so that `decode` finds it cached."""

    def __init__(self, prompts: Prompts, tokens: int = LONG_TOKENS) -> None:
        self._prompts = prompts
        self._tokens = tokens
        self._latest: dict[str, list[int]] = {}  # by URL

    def prefill(self, url: str) -> float:
        """Send a new long prompt to the server at `url`, and return its prefill rate."""
        self._latest[url] = self._prompts(self._tokens)
        return Stream(url, self._latest[url], 1).finish().prompt_tps

    def decode(self, url: str) -> float:
        """Return the server's decode rate after the prompt that `prefill` last sent to it."""
        return Stream(url, self._latest[url], 64).finish().decode_tps


def _prefill(prompts: Prompts, url: str) -> float:
    """Return the server's prefill rate in tok/s, on a new prompt of 512 tokens."""
    return Stream(url, prompts(512), 1).finish().prompt_tps


def _decode(prompts: Prompts, url: str) -> float:
    """Return the server's decode rate in tok/s, for 64 tokens after a new prompt of 64."""
    return Stream(url, prompts(64), 64).finish().decode_tps


def one_stage() -> None:
    """Time Granite on one CPU stage with all cores, beside llama-server."""
    model = granite_gguf()
    threads = usable_cores()
    long = _LongPrompts(fresh_prompt)
    settings = [*_combinations(_FLASH, ("--repack", "--no-repack")), "-fa on --no-repack -ub 2048"]
    with _evener(model, threads) as ours, _peers(model, threads, settings) as peers:
        _compare(
            f"Granite Q4_K_M, one stage of {threads} threads",
            {"Evener": ours},
            peers,
            _Work("Prefill of 512", partial(_prefill, fresh_prompt), 4 * ROUNDS + 1),
            _Work("Prefill of 4,096", long.prefill, ROUNDS),
            _Work("Decode at 4,096", long.decode),
            _Work("Decode at 128", partial(_decode, fresh_prompt)),
            _Work("Decode of four streams", four_streams),
        )


def two_stages() -> None:
    """Time Granite on two CPU stages, beside llama-server over two of llama.cpp's RPC servers."""
    model = granite_gguf()
    threads = usable_cores() // 2
    settings = _combinations(_FLASH, ("-ub 128", "-ub 512"))  # overlap needs many batches
    with _evener(model, threads, 2) as ours, _peers(model, threads, settings, 2) as peers:
        _compare(
            "Granite Q4_K_M, two stages, beside two RPC servers",
            {"Evener": ours},
            peers,
            _Work("Prefill of 2,048", _LongPrompts(fresh_prompt, 2048).prefill, ROUNDS),
            _Work("Decode of four streams", four_streams, ROUNDS),
        )


def wide() -> None:
    """Time four random layers of Qwen3.8-Flash-Next's full width, beside llama-server."""
    model = random_gguf("wide", WIDE, WIDE_FORMATS)
    threads = usable_cores()
    prompts = partial(random_prompt, vocabulary=WIDE.vocabulary)
    settings = _combinations(_FLASH, ("-ub 512", "-ub 2048"))
    with _evener(model, threads) as ours, _peers(model, threads, settings) as peers:
        _compare(
            f"Four random Qwen3.8-Flash-Next layers, {threads} threads",
            {"Evener": ours},
            peers,
            _Work("Prefill of 512", partial(_prefill, prompts), ROUNDS),
            _Work("Prefill of 2,048", _LongPrompts(prompts, 2048).prefill, ROUNDS),
            _Work("Decode at 128", partial(_decode, prompts)),
        )


def thin() -> None:
    """Time a token's fixed cost, on a model with next to no arithmetic."""
    model = random_gguf("thin", THIN, THIN_FORMATS)
    shape = read_shape(str(model), "none")
    half = THIN.layers // 2
    held = stage_memory(shape, range(half), slots=SLOTS, context=CONTEXT, chunk=SLOTS, kv="f16")
    fixed_bytes = held.dense_bytes + held.kv_bytes + held.buffer_bytes

    def cards(cached: float) -> Sequence[object]:
        """Return the flags of an emulated card with room for `cached` times its experts."""
        return "--memory-gib", (fixed_bytes + cached * held.expert_bytes) / GIB

    layouts = {
        "One stage": (1, ()),
        "Two CPU stages": (2, ()),
        "Two emulated cards, all cached": (2, cards(2)),
        "Two emulated cards, half cached": (2, cards(0.5)),
    }
    with contextlib.ExitStack() as stack:
        ours = {
            name: stack.enter_context(_evener(model, 1, stages, flags, split=half))
            for name, (stages, flags) in layouts.items()
        }
        prompts = partial(random_prompt, vocabulary=THIN.vocabulary)
        _compare(
            "All 48 layers at a tiny width, one thread a stage: a token's fixed cost",
            ours,
            stack.enter_context(_peers(model, 1, _FLASH)),
            _Work("Decode at 128", partial(_decode, prompts), 4 * ROUNDS + 1),
        )


def _combinations(*choices: Sequence[str]) -> list[str]:
    return [" ".join(flags) for flags in itertools.product(*choices)]


def _compare(title: str, ours: Mapping[str, str], peers: Mapping[str, str], *works: _Work) -> None:
    """Print a table of Evener's servers beside llama.cpp's. Each mapping holds URLs by name."""
    for url in (*ours.values(), *peers.values()):
        Stream(url, random_prompt(128, 8192), 8).finish()  # pages the weights in
    rows = [row for work in works for row in _rows(work, ours, peers)]
    headers = "Work", "", "Evener", "llama.cpp", "Its best settings", "Ratio", "Range"
    print_table(f"{title}, in tok/s", headers, rows)


def _rows(work: _Work, ours: Mapping[str, str], peers: Mapping[str, str]) -> Iterator[list[str]]:
    """Time one kind of work, and yield a table row for each of Evener's servers.

    `ours` and `peers` have the URLs of Evener's and llama.cpp's servers, by name. Each peer is
    tried once, and the fastest few then take turns with Evener.
    """
    trials = {name: round(work.rate(url), 1) for name, url in peers.items()}
    print(f"{work.name}, llama.cpp's trials: {trials}", flush=True)
    finalists = sorted(trials, key=trials.__getitem__)[-_FINALISTS:]
    for url in ours.values():
        work.rate(url)  # so that all have done this work once before they are compared
    arms = {**ours, **{name: peers[name] for name in finalists}}
    rounds = [{name: work.rate(url) for name, url in arms.items()} for _ in range(work.rounds)]
    medians = {name: statistics.median(each[name] for each in rounds) for name in arms}
    best = max(finalists, key=medians.__getitem__)
    for name in ours:
        ratios = [each[name] / each[best] for each in rounds]  # a machine's speed drifts
        spread = f"{statistics.median(ratios):.2f}x", f"{min(ratios):.2f}-{max(ratios):.2f}"
        yield [work.name, name, f"{medians[name]:.1f}", f"{medians[best]:.1f}", best, *spread]


@contextlib.contextmanager
def _evener(
    model: Path, threads: int, stages: int = 1, worker_flags: Sequence[object] = (), split: int = 0
) -> Iterator[str]:
    """Serve the model on `stages` workers of `threads` threads each, and yield the URL.

    `split` is the second stage's first layer, or 0 to let the planner choose.
    """
    flags: list[object] = ["--slots", SLOTS, "--context", CONTEXT, "--park-gib", 0]
    if split and stages > 1:
        flags += "--layer-split", split
    with (
        services(*[("worker", "--threads", threads, *worker_flags)] * stages) as workers,
        serve(model, "--workers", ",".join(workers), *flags) as served,
    ):
        yield served.url


@contextlib.contextmanager
def _peers(
    model: Path, threads: int, settings: Sequence[str], stages: int = 1
) -> Iterator[dict[str, str]]:
    """Start a llama-server for each string of flags in `settings`, and yield their URLs by it.

    With several `stages`, each server splits the model evenly over that many RPC servers.
    """
    program = llama_program("llama-server")
    urls = {}
    with contextlib.ExitStack() as stack:
        for setting in settings:
            flags: list[object] = ["-np", SLOTS, "-c", SLOTS * CONTEXT, "--cache-ram", 0]
            flags += "-t", threads, *setting.split()
            if stages > 1:
                remotes = [stack.enter_context(rpc_server(threads)) for _ in range(stages)]
                flags += "--rpc", ",".join(remotes), "-ngl", "all", "-ts", ",".join("1" * stages)
            urls[setting] = stack.enter_context(llama_server(program, model, *flags)).url
        yield urls
