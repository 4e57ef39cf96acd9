"""Evener beside llama.cpp at its best, and two stages beside one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.client import (
    ROUNDS,
    Stream,
    alternate,
    four_streams,
    fresh_prompt,
    print_table,
    random_prompt,
)
from bench.peer import granite_gguf, llama_program, random_gguf, rpc_server
from tests.support.models.random_gguf import THIN, THIN_FORMATS, WIDE, WIDE_FORMATS
from tests.support.servers import llama_server, serve, services
from worker_svc.probe.host import usable_cores

SLOTS, CONTEXT, LONG_TOKENS = 4, 4352, 4096

Prompts = Callable[[int], list[int]]  # of this many tokens, and never the same twice


class _Work(NamedTuple):
    name: str
    rate: Callable[[str], float]  # from a server's URL, in tokens a second
    rounds: int = 2 * ROUNDS + 1


class _Setting(NamedTuple):
    model: Path
    stages: int
    threads: int  # of each stage
    peer_batches: tuple[int, ...]  # values of -ub to try


class _LongPrompts:
    """Keeps each server's latest, which it has cached, so that decoding after it is quick."""

    def __init__(self, prompts: Prompts) -> None:
        self._prompts, self._latest = prompts, dict[str, list[int]]()

    def prefill(self, url: str) -> float:
        self._latest[url] = self._prompts(LONG_TOKENS)
        return Stream(url, self._latest[url], 1).finish().prompt_tps

    def decode(self, url: str) -> float:
        return Stream(url, self._latest[url], 64).finish().decode_tps


def _prefill(prompts: Prompts, url: str) -> float:
    return Stream(url, prompts(512), 1).finish().prompt_tps


def _decode(prompts: Prompts, url: str) -> float:
    return Stream(url, prompts(64), 128).finish().decode_tps


def one_stage() -> None:
    long = _LongPrompts(fresh_prompt)
    _compare(
        f"Granite Q4_K_M, one stage of {usable_cores()} threads",
        _Setting(granite_gguf(), 1, usable_cores(), (128, 512, 2048)),
        _Work("Prefill of 512", partial(_prefill, fresh_prompt)),
        _Work("Prefill of 4,096", long.prefill, ROUNDS),
        _Work("Decode at 4,096", long.decode),
        _Work("Decode at 128", partial(_decode, fresh_prompt)),
        _Work("Decode of four streams", four_streams),
    )


def two_stages() -> None:
    _compare(
        "Granite Q4_K_M, two stages, beside two RPC servers",
        _Setting(granite_gguf(), 2, usable_cores() // 2, (128, 512)),  # overlap needs many batches
        _Work("Prefill of 4,096", _LongPrompts(fresh_prompt).prefill, ROUNDS),
        _Work("Decode of four streams", four_streams),
    )


def wide() -> None:
    prompts = partial(random_prompt, vocabulary=WIDE.vocabulary)
    _compare(
        f"Four random Qwen3.8-Flash-Next layers, {usable_cores()} threads",
        _Setting(random_gguf("wide", WIDE, WIDE_FORMATS), 1, usable_cores(), (512, 2048)),
        _Work("Prefill of 512", partial(_prefill, prompts)),
        _Work("Prefill of 4,096", _LongPrompts(prompts).prefill, ROUNDS),
        _Work("Decode at 128", partial(_decode, prompts)),
    )


def thin() -> None:
    _compare(
        "All 48 layers at a tiny width, one thread: a token's fixed cost",
        _Setting(random_gguf("thin", THIN, THIN_FORMATS), 1, 1, (512,)),
        _Work(
            "Decode at 128", partial(_decode, partial(random_prompt, vocabulary=THIN.vocabulary))
        ),
    )


def _compare(title: str, setting: _Setting, *works: _Work) -> None:
    flags = "--slots", SLOTS, "--context", CONTEXT, "--park-gib", 0  # as the peer's --cache-ram 0
    with contextlib.ExitStack() as stack:
        workers = stack.enter_context(
            services(*[("worker", "--threads", setting.threads)] * setting.stages)
        )
        ours = stack.enter_context(serve(setting.model, "--workers", ",".join(workers), *flags)).url
        peers = {
            f"-fa {flash} -ub {batch}": stack.enter_context(_peer(setting, flash, batch))
            for flash, batch in itertools.product(("on", "off"), setting.peer_batches)
        }
        for url in (ours, *peers.values()):
            Stream(url, random_prompt(512, 8192), 8).finish()  # pages the weights in
        rows = [_row(work, ours, peers) for work in works]
    headers = "Work", "Evener", "llama.cpp", "Its best settings", "Ratio"
    print_table(f"{title}, in tok/s", headers, rows)


def _row(work: _Work, ours: str, peers: Mapping[str, str]) -> Sequence[str]:
    """Try each of the peer's settings, and let the best take turns with Evener."""
    trials = {name: round(work.rate(url), 1) for name, url in peers.items()}
    print(f"{work.name}, llama.cpp's trials: {trials}", flush=True)
    work.rate(ours)  # so that both have done this work once before they are compared
    best = max(trials, key=trials.__getitem__)
    arms = {"ours": lambda: [work.rate(ours)], "theirs": lambda: [work.rate(peers[best])]}
    (mine,), (theirs,) = alternate(arms, work.rounds).values()
    figures = f"{mine:.1f}", f"{theirs:.1f}", best, f"{mine / theirs:.2f}x"
    return work.name, *figures


@contextlib.contextmanager
def _peer(setting: _Setting, flash: str, batch: int) -> Iterator[str]:
    model, stages, threads, _ = setting
    flags: list[object] = ["-np", SLOTS, "-c", SLOTS * CONTEXT, "--cache-ram", 0]
    flags += "-fa", flash, "-ub", batch, "-t", threads
    with contextlib.ExitStack() as stack:
        if stages > 1:
            remotes = [stack.enter_context(rpc_server(threads)) for _ in range(stages)]
            flags += "--rpc", ",".join(remotes), "-ngl", "all", "-ts", ",".join("1" * stages)
        yield stack.enter_context(llama_server(llama_program("llama-server"), model, *flags)).url


def overlap() -> None:
    model, worker = granite_gguf(), ("worker", "--threads", 1)

    def prefill(url: str) -> list[float]:
        return [Stream(url, fresh_prompt(2048), 1).finish().prompt_tps]

    with (
        services(worker, worker, worker) as workers,
        serve(model, "--workers", workers[0], "--chunk", 128) as one,
        serve(model, "--workers", ",".join(workers[1:]), "--chunk", 128) as two,
    ):
        rates = alternate(
            {"One stage": partial(prefill, one.url), "Two stages": partial(prefill, two.url)}
        )
    base = rates["One stage"][0]
    print_table(
        "A 2,048-token prompt in chunks of 128, one thread a stage",
        ["", "tok/s", "Ratio"],
        ([name, f"{rate:.1f}", f"{rate / base:.2f}x"] for name, (rate,) in rates.items()),
    )
