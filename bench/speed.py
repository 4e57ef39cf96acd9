"""Evener beside llama.cpp at its best, and two stages beside one."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from bench.client import ROUNDS, Stream, alternate, four_streams, fresh_prompt, print_table
from bench.peer import granite_gguf, llama_program, rpc_server
from tests.support.servers import llama_server, serve, services
from worker_svc.probe.host import usable_cores

SLOTS, CONTEXT, LONG_TOKENS = 4, 4352, 4096
_PEER_BATCHES = {1: (128, 512, 2048), 2: (128, 512)}  # by stages; overlap needs several batches


class _Work(NamedTuple):
    name: str
    target: float
    rate: Callable[[str], float]  # from a server's URL, in tokens a second
    rounds: int = 2 * ROUNDS + 1


class _LongPrompts:
    """Keeps each server's latest, which it has cached, so that decoding after it is quick."""

    def __init__(self) -> None:
        self._latest: dict[str, list[int]] = {}

    def read(self, url: str) -> float:
        self._latest[url] = fresh_prompt(LONG_TOKENS)
        return Stream(url, self._latest[url], 1).finish().prompt_tps

    def decode(self, url: str) -> float:
        return Stream(url, self._latest[url], 64).finish().decode_tps


def _read(url: str) -> float:
    return Stream(url, fresh_prompt(512), 1).finish().prompt_tps


def _decode(url: str) -> float:
    return Stream(url, fresh_prompt(64), 128).finish().decode_tps


def one_stage() -> None:
    long = _LongPrompts()
    _compare(
        f"one stage of {usable_cores()} threads",
        1,
        _Work("512-token prompt", 1.0, _read),
        _Work("4,096-token prompt", 1.2, long.read, ROUNDS),
        _Work("Decode at 4,096 tokens", 0.9, long.decode),
        _Work("Decode at 128 tokens", 0.9, _decode),
        _Work("Decode of four streams", 1.0, four_streams),
    )


def two_stages() -> None:
    _compare(
        "two stages, beside two RPC servers",
        2,
        _Work("4,096-token prompt", 1.2, _LongPrompts().read, ROUNDS),
        _Work("Decode of four streams", 1.25, four_streams),
    )


def _compare(title: str, stages: int, *works: _Work) -> None:
    flags: tuple[object, ...] = "--cpu-workers", stages, "--slots", SLOTS, "--context", CONTEXT
    flags += "--park-gib", 0  # as the peer's --cache-ram 0
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(serve(granite_gguf(), *flags)).url
        peers = {
            f"-fa {flash} -ub {batch}": stack.enter_context(_peer(stages, flash, batch))
            for flash, batch in itertools.product(("on", "off"), _PEER_BATCHES[stages])
        }
        for url in (ours, *peers.values()):
            Stream(url, fresh_prompt(128), 8).finish()  # pages the weights in
        rows = [_row(work, ours, peers) for work in works]
    headers = "Work", "Evener", "llama.cpp", "Its best settings", "Ratio", "Target"
    print_table(f"Granite Q4_K_M, {title}, in tok/s", headers, rows)


def _row(work: _Work, ours: str, peers: Mapping[str, str]) -> Sequence[str]:
    """Try each of the peer's settings, and let the best take turns with Evener."""
    trials = {name: round(work.rate(url), 1) for name, url in peers.items()}
    print(f"{work.name}, llama.cpp's trials: {trials}", flush=True)
    work.rate(ours)  # so that both have done this work once before they are compared
    best = max(trials, key=trials.__getitem__)
    arms = {"ours": lambda: [work.rate(ours)], "theirs": lambda: [work.rate(peers[best])]}
    (mine,), (theirs,) = alternate(arms, work.rounds).values()
    figures = f"{mine:.1f}", f"{theirs:.1f}", best, f"{mine / theirs:.2f}x", f"{work.target:g}x"
    return work.name, *figures


@contextlib.contextmanager
def _peer(stages: int, flash: str, batch: int) -> Iterator[str]:
    flags: list[object] = ["-np", SLOTS, "-c", SLOTS * CONTEXT, "--cache-ram", 0]
    flags += "-fa", flash, "-ub", batch, "-t", usable_cores() // stages
    with contextlib.ExitStack() as stack:
        if stages > 1:
            remotes = [
                stack.enter_context(rpc_server(usable_cores() // stages)) for _ in range(stages)
            ]
            flags += "--rpc", ",".join(remotes), "-ngl", "all", "-ts", ",".join("1" * stages)
        yield stack.enter_context(
            llama_server(llama_program("llama-server"), granite_gguf(), *flags)
        ).url


def overlap() -> None:
    model, worker = granite_gguf(), ("worker", "--threads", 1)

    def read(url: str) -> list[float]:
        return [Stream(url, fresh_prompt(2048), 1).finish().prompt_tps]

    with (
        services(worker, worker, worker) as workers,
        serve(model, "--workers", workers[0], "--chunk", 128) as one,
        serve(model, "--workers", ",".join(workers[1:]), "--chunk", 128) as two,
    ):
        rates = alternate(
            {"One stage": partial(read, one.url), "Two stages": partial(read, two.url)}
        )
    base = rates["One stage"][0]
    print_table(
        "A 2,048-token prompt in chunks of 128, one thread a stage",
        ["", "tok/s", "Ratio"],
        ([name, f"{rate:.1f}", f"{rate / base:.2f}x"] for name, (rate,) in rates.items()),
    )
