"""Times each `--split-piece` on two emulated cards: a long prefill, and the requests beside it."""

import contextlib
import sys
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench.client import Stream, alternate, empty_cache, fresh_prompt, print_table
from bench.emulated import Card, worker_commands
from bench.peer import granite_gguf
from bench.scheduler.once import CHUNK, FLAGS
from testbed.scenarios import PREFILL_TOKENS, p95_gap
from testbed.servers import Served, read_until, running, serve, services, wait_for

_CARD = Card(0.45, 0.5)
_WORKERS = worker_commands([_CARD, _CARD])
_SPLIT_PIECES = "0", "1024", "auto"
_SHORT_PROMPT_TOKENS = 32
_SHORT_REPLY_TOKENS = 8  # such a reply ends early in the prefill
_LONG_REPLY_TOKENS = 1536  # such a reply outlasts the prefill


def pieces() -> None:
    """Time each --split-piece, the number of prompt tokens prefilled before other work may run."""
    with empty_cache(), contextlib.ExitStack() as stack:
        urls = {"0, decided once": stack.enter_context(_serve_deciding_once())}
        urls |= {piece: stack.enter_context(_serve(piece)) for piece in _SPLIT_PIECES}
        figures = alternate({name: partial(_measure, url) for name, url in urls.items()})
    print_table(
        f"Emulated. Two cards of {_CARD}. "
        f"Granite Q4_K_M prefills {PREFILL_TOKENS:,} tokens in chunks of {CHUNK}",
        [
            "--split-piece",
            "Alone, tok/s",
            "Begun beside a reply's end",
            "Beside a stream",
            "Its p95 gap, s",
            "Its longest gap, s",
            f"A {_SHORT_PROMPT_TOKENS}-token request's wait, s",
        ],
        (
            [name, *(f"{tps:.1f}" for tps in row[:3]), *(f"{seconds:.2f}" for seconds in row[3:])]
            for name, row in figures.items()
        ),
    )


def _measure(url: str) -> list[float]:
    """Return three rates of a long prefill in tok/s, and three delays that it causes in seconds.

    The prefill runs alone, beside a reply that is ending, and beside a long stream. The delays are
    that stream's p95 and longest gaps, and a short request's time to its first token.
    """
    _warm_up(url)
    alone = _start_prefill(url).finish()
    return [
        alone.prompt_tps,
        _prefill_beside_ending_reply(url),
        *_prefill_beside_stream(url),
        _short_request_wait_s(url, delay_s=alone.first_token_s / 2),
    ]


def _prefill_beside_ending_reply(url: str) -> float:
    """Return the rate of a prefill that begins while another slot decodes its last few tokens."""
    reply = Stream(url, fresh_prompt(_SHORT_PROMPT_TOKENS), _SHORT_REPLY_TOKENS).wait_for_events(1)
    prefill = _start_prefill(url).finish()
    if reply.finish().arrivals[-1] < prefill.sent:
        raise RuntimeError("The short reply ended before the prefill began.")
    return prefill.prompt_tps


def _prefill_beside_stream(url: str) -> tuple[float, float, float]:
    """Return a prefill's rate, and the p95 and longest gaps of a stream that decodes throughout."""
    stream = Stream(url, fresh_prompt(_SHORT_PROMPT_TOKENS), _LONG_REPLY_TOKENS).wait_for_events(4)
    first = len(stream.arrivals) - 1
    prefill = _start_prefill(url).finish()
    if not stream.is_alive():
        raise RuntimeError("The stream ended before the prefill did.")
    # The gaps in which the prefill begins and ends count too.
    end = len(stream.arrivals) + 1
    stream.wait_for_events(end).abandon()
    arrivals = stream.arrivals[first:end]
    return prefill.prompt_tps, p95_gap(arrivals), float(np.diff(arrivals).max())


def _short_request_wait_s(url: str, delay_s: float) -> float:
    """Return the time to the first token of a short request, sent `delay_s` into a prefill."""
    prefill = _start_prefill(url)
    time.sleep(delay_s)
    short = Stream(url, fresh_prompt(_SHORT_PROMPT_TOKENS), 1).finish()
    prefill.abandon()
    _warm_up(url)  # waits out the chunks in flight, which would slow the next server down
    return short.first_token_s


def _start_prefill(url: str) -> Stream:
    return Stream(url, fresh_prompt(PREFILL_TOKENS), 1)


def _warm_up(url: str) -> None:
    Stream(url, fresh_prompt(CHUNK), 8).finish()


@contextlib.contextmanager
def _serve(split_piece: str) -> Iterator[str]:
    with services(*_WORKERS) as workers:
        flags = "--workers", ",".join(workers), "--split-piece", split_piece, *FLAGS
        with serve(granite_gguf(), *flags) as served:
            yield served.url


@contextlib.contextmanager
def _serve_deciding_once() -> Iterator[str]:
    """Start the baseline gateway, a variant of --split-piece 0, and yield its URL.

    It checks whether other slots are decoding only once for each prompt, when the prefill begins.
    """
    with (
        services(("planner",), *_WORKERS) as peers,
        running(sys.executable, "-m", "bench.scheduler.once", granite_gguf(), *peers) as process,
    ):
        served = Served(process, "http://" + read_until(process, r"listening on (\S+)")[1])
        wait_for(served, "/ready")
        yield served.url
