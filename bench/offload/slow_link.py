"""A long prefill behind an emulated link, beside the larger of its compute and its copies.

The card is a CPU worker that runs the real expert path over real, paced copies. Its compute is
timed on the same worker with a link too fast to matter. Its copies are the bytes that it reports,
at the link's speed. Compute and copies are hardest to overlap when they take as long as each other.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import httpx

from bench.client import ROUNDS, Stream, column_medians, connect, fresh_prompt, print_table
from bench.emulated import Card, worker_commands
from testbed.models.hub import GRANITE
from testbed.servers import serve, services

_MEMORY_GIB = 0.9
_CHUNK = 192
_PROMPT_TOKENS = 3 * _CHUNK + 1  # the last token is a decode step
_FAST_GBPS = 100
_COPIES_OVER_COMPUTE = 0.7, 1.0, 1.5


class _Prefill(NamedTuple):
    seconds: float  # to the first token, at the client
    link_bytes: int


def slow_link() -> None:
    """Print how well a prefill overlaps its compute with its copies, at three link speeds."""
    rows = []
    with _server(_FAST_GBPS) as fast:
        _prefill(fast, _CHUNK + 1)  # warms the server up
        sample = _prefill(fast, _PROMPT_TOKENS)
        for ratio in _COPIES_OVER_COMPUTE:
            link_gbps = round(sample.link_bytes / (ratio * sample.seconds) / 1e9, 4)
            rows.append(_compare(fast, link_gbps))
        (stage,) = fast.get("/v1/plan").json()["plans"][0]["stages"]
    print_table(
        f"Emulated: Granite prefills {_PROMPT_TOKENS:,} tokens in chunks of {_CHUNK}, on a card "
        f"that caches {stage['cached_experts'] / stage['experts']:.0%} of its experts",
        ["Link, GB/s", "Streamed, MB", "Compute, s", "Copies, s", "Prefill, s", "Over the larger"],
        rows,
    )


def _compare(fast: httpx.Client, link_gbps: float) -> list[str]:
    """Return a table's row that sets a prefill behind a link of `link_gbps` beside its parts.

    `fast` is the client of a server whose link is too fast to matter, which gives the time of the
    compute alone. The two servers take turns, since the machine's speed drifts.
    """
    with _server(link_gbps) as slow:
        _prefill(slow, _CHUNK + 1)
        rounds = [[_prefill(each, _PROMPT_TOKENS) for each in (fast, slow)] for _ in range(ROUNDS)]
    figures = []
    for unpaced, paced in rounds:
        copies_s = paced.link_bytes / link_gbps / 1e9
        excess = paced.seconds / max(unpaced.seconds, copies_s) - 1
        figures.append((paced.link_bytes / 1e6, unpaced.seconds, copies_s, paced.seconds, excess))
    megabytes, *seconds, excess = column_medians(figures)
    return [f"{link_gbps:g}", f"{megabytes:,.0f}", *(f"{s:.2f}" for s in seconds), f"{excess:+.0%}"]


@contextlib.contextmanager
def _server(link_gbps: float) -> Iterator[httpx.Client]:
    """Serve Granite on an emulated card with a link of this speed, and yield a client of it."""
    sizes = "--chunk", _CHUNK, "--slots", 1, "--context", _PROMPT_TOKENS + 1
    with (
        services(*worker_commands([Card(_MEMORY_GIB, link_gbps)])) as (worker,),
        serve(GRANITE, "--quantize", "q8_0", "--workers", worker, *sizes) as served,
        connect(served.url) as client,
    ):
        yield client


def _prefill(client: httpx.Client, tokens: int) -> _Prefill:
    """Prefill a new prompt, and return its time and the bytes that it sent over the card's link."""
    stream = Stream(str(client.base_url), fresh_prompt(tokens), 1).finish()
    (stage,) = client.get("/v1/status").json()["stages"]
    request_id = stage["chunks"][-1]["request_id"]
    chunks = [chunk for chunk in stage["chunks"] if chunk["request_id"] == request_id]
    return _Prefill(stream.first_token_s, sum(chunk["link_bytes"] for chunk in chunks))
