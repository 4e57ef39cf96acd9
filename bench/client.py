"""Timed requests through the REST route, and the tables that benchmarks print."""

import contextlib
import functools
import itertools
import json
import os
import random
import socket
import ssl
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pydoc_data import topics
from typing import Any, TypeVar
from unittest import mock

import httpx
import psutil
from rich import box
from rich.console import Console
from rich.table import Table

from gateway.text.codec import load_codec
from testbed.models.hub import GRANITE

ROUNDS = int(os.environ.get("ROUNDS", "3"))
PROSE = "\n".join(topics.topics.values())  # Python's own help pages

_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates would delay each stream
_starts = itertools.count(0, 997)  # each prompt takes the next, as its offset or its seed
_Arm = TypeVar("_Arm")


def connect(url: str) -> httpx.Client:
    """Return a client that waits as long as a reply takes, and ignores any proxy."""
    return httpx.Client(base_url=url, timeout=None, trust_env=False, verify=_NO_TLS)


@contextlib.contextmanager
def empty_cache() -> Iterator[None]:
    """Give the servers that start in this block a new cache folder, as at a first start."""
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, EVENER_CACHE_DIR=cache),
    ):
        yield


@functools.cache
def _corpus() -> list[int]:
    return load_codec(GRANITE).encode_text(PROSE)


def fresh_prompt(tokens: int) -> list[int]:
    """Return Granite's tokens of prose, from a new offset each time, so that none are cached."""
    start = next(_starts) % (len(_corpus()) - tokens)
    return _corpus()[start : start + tokens]


def random_prompt(tokens: int, vocabulary: int) -> list[int]:
    return random.Random(next(_starts)).choices(range(vocabulary), k=tokens)


class Stream(threading.Thread):
    """A stream sends one greedy completion at once, and notes when each of its events arrives.

    Each token that adds text has an event. An event without text counts only if it is the first.
    """

    def __init__(self, url: str, prompt: Sequence[int] | str, tokens: int) -> None:
        """Start at once to request `tokens` tokens after `prompt`, from the server at `url`."""
        super().__init__(daemon=True)
        self.prompt = prompt
        self.tokens = tokens
        self.arrivals: list[float] = []
        self._client = connect(url)
        self._done = False
        self._socket: socket.socket | None = None
        self.sent = time.perf_counter()
        self.start()

    def run(self) -> None:
        with contextlib.suppress(httpx.TransportError):  # `finish` reports it
            self._listen()

    def _listen(self) -> None:
        """Send the request, and note the time at which each event with text arrives."""
        body = {"prompt": self.prompt, "max_tokens": self.tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True}
        with self._client, self._client.stream("POST", "/v1/completions", json=body) as response:
            self._socket = response.extensions["network_stream"].get_extra_info("socket")
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    text = json.loads(line.removeprefix("data: "))["choices"][0]["text"]
                    if text or not self.arrivals:
                        self.arrivals.append(time.perf_counter())
        self._done = True

    def wait_for_events(self, count: int) -> "Stream":
        """Wait until `count` events have arrived or the reply has ended, and return self."""
        while len(self.arrivals) < count and self.is_alive():
            time.sleep(0.005)
        return self

    def abandon(self) -> None:
        """Hang up, which cancels the request."""
        if self._socket and self.is_alive():
            self._socket.shutdown(socket.SHUT_RDWR)
        self.join()

    def finish(self) -> "Stream":
        """Wait for the whole reply."""
        self.join()
        if not self._done:
            raise RuntimeError("a request failed")
        return self

    @property
    def first_token_s(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def longest_gap_s(self) -> float:
        return max(later - earlier for earlier, later in itertools.pairwise(self.arrivals))

    @property
    def prompt_tps(self) -> float:
        return len(self.prompt) / self.first_token_s

    @property
    def decode_tps(self) -> float:
        return (self.tokens - 1) / (self.arrivals[-1] - self.arrivals[0])


def four_streams(url: str) -> float:
    """Return the total rate of four streams that decode at once, in tokens a second."""
    streams = [Stream(url, fresh_prompt(4), 96) for _ in range(4)]
    end = max(stream.finish().arrivals[-1] for stream in streams)
    return sum(stream.tokens for stream in streams) / (end - streams[0].sent)


def alternate(
    arms: Mapping[_Arm, Callable[[], Sequence[float]]], rounds: int = ROUNDS
) -> dict[_Arm, list[float]]:
    """Run each of `arms` in turn, `rounds` times over, and return the medians by arm.

    An arm is one of the setups being compared. It returns a list of figures, and each figure gets
    its own median.
    """
    runs: dict[_Arm, list[Sequence[float]]] = {name: [] for name in arms}
    for _ in range(rounds):
        for name, arm in arms.items():
            runs[name].append(arm())
    return {name: column_medians(rows) for name, rows in runs.items()}


def gateway_status(url: str) -> Any:
    return httpx.get(f"{url}/v1/status", trust_env=False).raise_for_status().json()


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def column_medians(rows: Iterable[Sequence[float]]) -> list[float]:
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*headers, title=title, title_justify="left", box=box.MARKDOWN)
    for row in rows:
        table.add_row(*map(str, row))
    Console(width=160).print(table)
