"""What the costliest requests, and a long queue, do to a stream that is already running."""

import contextlib
import itertools
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import httpx
import psutil

from bench.client import ROUNDS, Stream, cpu_seconds, print_table
from evener.checkpoint.locate import locate
from gateway.text.codec import load_codec
from testbed import worst_bodies
from testbed.fakes.dialects import QWEN_XML
from testbed.models.hub import GRANITE
from testbed.models.tiny import make_tiny
from testbed.servers import Served, peak_bytes, serve
from testbed.worst_bodies import Body

_CONTEXT = 400_000
_WAITING = 640
_SHOWN = 6
_CROWD = 68


@contextlib.contextmanager
def _served(*flags: object) -> Iterator[tuple[Served, psutil.Process]]:
    """Serve a tiny random model, and yield the server and its gateway's process.

    The model has Granite's tokenizer, and a template that writes tool calls as XML.
    """
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": 49_155, "max_position_embeddings": _CONTEXT}
        path = make_tiny("granitemoe", Path(folder), **sizes).path  # type: ignore[no-untyped-call]
        shutil.copy(locate(GRANITE, weights=False) / "tokenizer.json", path)
        (path / "chat_template.jinja").write_text(QWEN_XML.template)
        with serve(path, "--cpu-workers", 1, "--threads", 1, "--chunk", 64, *flags) as served:
            children = psutil.Process(served.process.pid).children()
            yield served, next(each for each in children if "gateway" in each.cmdline())


class _Outcome(NamedTuple):
    gap_s: float  # the longest in the other stream
    peak_mib: float
    seconds: float
    answer: str
    request: str


def bodies() -> None:
    """Send each of the costliest requests alone, beside a stream, and print the worst.

    Each is measured by its time, the gateway's peak memory, and the longest gap in that stream.
    """
    results = []
    vocabulary = load_codec(GRANITE).tokenizer.get_vocab()
    with _served("--slots", 2, "--context", _CONTEXT, "--park-gib", 0) as (served, gateway):
        document = httpx.get(f"{served.url}/openapi.json", trust_env=False).json()
        resting_mib = gateway.memory_info().rss / 2**20
        for body in itertools.chain(
            worst_bodies.each_field(document),
            worst_bodies.combinations("<|end_of_text|>", vocabulary[max(vocabulary, key=len)]),
            worst_bodies.grpc_requests(),
        ):
            _reset_peak(gateway)
            stream = Stream(served.url, [5, 6, 7], _CONTEXT).wait_for_events(2)
            start_s = time.perf_counter()
            answer = _send(served, body)
            seconds = time.perf_counter() - start_s
            stream.wait_for_events(len(stream.arrivals) + 2).abandon()
            peak_mib = peak_bytes(gateway.pid) / 2**20
            request = f"{body.route} {body.name}"
            outcome = _Outcome(stream.longest_gap_s, peak_mib, seconds, answer, request)
            results.append(outcome)
            print("{:5.2f} s gap, {:4.0f} MiB, {:5.1f} s, {} {}".format(*outcome), flush=True)
    worst = {
        outcome
        for figure in ("gap_s", "peak_mib", "seconds")
        for outcome in sorted(results, key=attrgetter(figure))[-_SHOWN:]
    }
    print_table(
        f"The worst of {len(results)} requests. At rest the gateway takes {resting_mib:.0f} MiB",
        ["Request", "Answer", "Seconds", "Another stream's gap, s", "Gateway's peak, MiB"],
        (
            [request, answer, f"{seconds:.1f}", f"{gap_s:.2f}", f"{peak_mib:.0f}"]
            for gap_s, peak_mib, seconds, answer, request in sorted(worst, reverse=True)
        ),
    )


def crowd() -> None:
    """Send each of the costliest kinds of request as often at once as the slots and queue hold."""
    costliest = ["a long pattern", "choices times a pattern", "only spaces", "one long word"]
    costliest += ["a prompt that fits", "items of one turn", "references to a long tool"]
    rows = []
    with _served("--slots", 4, "--context", _CONTEXT, "--park-gib", 0) as (served, gateway):
        resting_mib = gateway.memory_info().rss / 2**20
        for body in worst_bodies.combinations("<|end_of_text|>", 0):
            if body.name not in costliest:
                continue
            _reset_peak(gateway)
            with ThreadPoolExecutor(_CROWD) as pool:
                answers = Counter(pool.map(_send, [served] * _CROWD, [body] * _CROWD))
            rows.append([body.name, str(dict(answers)), f"{peak_bytes(gateway.pid) / 2**20:.0f}"])
            print(*rows[-1], "MiB", flush=True)
    print_table(
        f"{_CROWD} requests at once. At rest the gateway takes {resting_mib:.0f} MiB",
        ["Request", "Answers", "Gateway's peak, MiB"],
        rows,
    )


def _reset_peak(process: psutil.Process) -> None:
    """Make Linux forget the most memory that the process has had resident."""
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def _send(served: Served, body: Body) -> str:
    """Send a request, hang up once its reply has begun, and return the status."""
    if body.route.startswith("/"):
        url = served.url + body.route
        with httpx.stream(
            "POST", url, content=body.content, timeout=None, trust_env=False
        ) as reply:
            return str(reply.status_code)
    with grpc.insecure_channel(served.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        call: Any = channel.unary_stream(f"/evener.v1.Gateway/{body.route}")
        try:
            next(call(body.content))
        except grpc.RpcError as error:
            return str(error.code().name)
        return "OK"


def queue() -> None:
    """Measure the gateway's CPU time for a token, with an empty queue and with a full one."""
    flags = "--slots", 1, "--context", 32_768, "--max-queue", _WAITING
    rows = []
    with (
        _served(*flags) as (served, gateway),
        httpx.Client(trust_env=False, limits=httpx.Limits()) as http,
    ):
        for _, waiting in itertools.product(range(ROUNDS), (0, _WAITING)):
            stream = Stream(served.url, [5, 6, 7], 30_000).wait_for_events(2)
            with contextlib.ExitStack() as replies:
                for number in range(waiting):
                    body = {"prompt": [8 + number] * 8, "stream": True}
                    replies.enter_context(
                        http.stream("POST", f"{served.url}/v1/completions", json=body)
                    )
                first_event = len(stream.arrivals)
                start_cpu_s = cpu_seconds(gateway)
                time.sleep(3)
                tokens = len(stream.arrivals) - first_event
                busy_s = cpu_seconds(gateway) - start_cpu_s
            stream.abandon()
            rows.append([waiting, tokens, f"{1e3 * busy_s / tokens:.2f}"])
    print_table("One stream", ["Waiting requests", "Tokens", "Gateway's ms a token"], sorted(rows))
