"""Scheduling policies side by side, on Granite with two one-thread stages."""

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import partial

from bench.client import Stream, alternate, four_streams, fresh_prompt, print_table
from bench.peer import granite_gguf
from tests.support.scenarios import PREFILL_TOKENS, p95_gap
from tests.support.servers import Served, read_until, running, serve, services, wait_for

_WORKER = "worker", "--threads", 1
_SLOTS = 4


@contextlib.contextmanager
def _two_stages(*flags: object, chunk: int = 128) -> Iterator[str]:
    with services(_WORKER, _WORKER) as workers:
        layout = "--workers", ",".join(workers), "--layer-split", 12, "--slots", _SLOTS
        with serve(granite_gguf(), *layout, "--chunk", chunk, *flags) as served:
            yield _warmed(served.url)


@contextlib.contextmanager
def _deciding_once() -> Iterator[str]:
    with (
        services(("planner",), _WORKER, _WORKER) as peers,
        running(sys.executable, "-m", "bench.scheduler.once", granite_gguf(), *peers) as process,
    ):
        served = Served(process, "http://" + read_until(process, r"listening on (\S+)")[1])
        wait_for(served, "/ready")
        yield _warmed(served.url)


def _warmed(url: str) -> str:
    Stream(url, fresh_prompt(128), 4).finish()
    return url


def _prefill(url: str) -> Stream:
    return Stream(url, fresh_prompt(PREFILL_TOKENS), 1)


def pieces() -> None:
    def measure(url: str) -> tuple[float, float, float]:
        idle = _prefill(url).finish()
        other = Stream(url, fresh_prompt(16), 12).wait_for_pieces(4)
        beside = _prefill(url).finish()
        other.finish()

        prefill = Stream(url, fresh_prompt(PREFILL_TOKENS), 1)
        time.sleep(idle.first_token_s / 2)
        short = Stream(url, fresh_prompt(32), 1).finish()
        prefill.abandon()
        _warmed(url)  # waits out the chunks in flight
        return idle.prompt_tps, beside.prompt_tps, short.first_token_s

    with contextlib.ExitStack() as stack:
        urls = {"Once per prompt": stack.enter_context(_deciding_once())}
        for piece in ("512", "0", "auto"):
            urls[piece] = stack.enter_context(_two_stages("--split-piece", piece))
        figures = alternate({name: partial(measure, url) for name, url in urls.items()})
    print_table(
        f"A {PREFILL_TOKENS:,}-token prefill in chunks of 128",
        ["--split-piece", "Idle, tok/s", "Beside a slot, tok/s", "Ratio", "32-token wait, s"],
        (
            [name, f"{idle:.1f}", f"{beside:.1f}", f"{beside / idle:.2f}x", f"{wait:.1f}"]
            for name, (idle, beside, wait) in figures.items()
        ),
    )


def gaps() -> None:
    def measure(url: str) -> tuple[float, float]:
        stream = Stream(url, fresh_prompt(16), 4000).wait_for_pieces(4)
        prefill = _prefill(url).finish()
        stream.abandon()
        during = [at for at in stream.arrivals if prefill.sent <= at <= prefill.arrivals[0]]
        return p95_gap(during), prefill.prompt_tps

    rows = []
    for chunk in (128, 1024):
        with (
            _two_stages("--split-piece", chunk, chunk=chunk) as fixed,
            _two_stages(chunk=chunk) as auto,
        ):
            figures = alternate(
                {"one chunk": partial(measure, fixed), "auto": partial(measure, auto)}
            )
        rows += [[chunk, name, f"{gap:.2f}", f"{tps:.1f}"] for name, (gap, tps) in figures.items()]
    print_table(
        f"A decoding stream beside a {PREFILL_TOKENS:,}-token prefill",
        ["--chunk", "Pieces", "p95 gap, s", "Prefill, tok/s"],
        rows,
    )


def groups() -> None:
    def measure(url: str) -> list[float]:
        return [four_streams(url)]

    with _two_stages("--batch-groups", 1) as one, _two_stages("--batch-groups", 2) as two:
        rates = alternate({"1": partial(measure, one), "2": partial(measure, two)})
    print_table(
        "Four decoding streams",
        ["--batch-groups", "Total, tok/s", "Ratio"],
        ([name, f"{tps:.1f}", f"{tps / rates['1'][0]:.2f}x"] for name, (tps,) in rates.items()),
    )


def reuse() -> None:
    def measure(url: str) -> tuple[float, float]:
        first = Stream(url, fresh_prompt(4000), 8).finish()
        for _ in range(_SLOTS + 2):
            Stream(url, fresh_prompt(32), 4).finish()
        second = Stream(url, [*first.prompt, *fresh_prompt(64)], 8).finish()
        return first.first_token_s, second.first_token_s

    with _two_stages() as url:
        first, second = alternate({"": partial(measure, url)})[""]
    print_table(
        f"A 4,000-token conversation, then {_SLOTS + 2} side requests on {_SLOTS} slots",
        ["First turn, s", "Second turn, 64 new tokens, s", "Ratio"],
        [[f"{first:.1f}", f"{second:.2f}", f"{first / second:.0f}x"]],
    )
