"""What the costliest requests, and a long queue, do to a stream that is already running."""

import contextlib
import itertools
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from pathlib import Path
from typing import Any

import grpc
import httpx
import psutil

from bench.client import ROUNDS, Stream, print_table
from evener.checkpoint.locate import locate
from gateway.text.codec import load_codec
from tests.support import worst_bodies
from tests.support.fakes.dialects import QWEN_XML
from tests.support.models.hub import GRANITE
from tests.support.models.tiny import make_tiny
from tests.support.servers import Served, peak_bytes, serve
from tests.support.worst_bodies import Body

_CONTEXT = 400_000
_WAITING = 640
_SHOWN = 6
_CROWD = 68


@contextlib.contextmanager
def _served(*flags: object) -> Iterator[tuple[Served, psutil.Process]]:
    """A tiny random model, with Granite's tokenizer and a template that writes calls as XML."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"vocab_size": 49_155, "max_position_embeddings": _CONTEXT}
        path = make_tiny("granitemoe", Path(folder), **sizes).path  # type: ignore[no-untyped-call]
        shutil.copy(locate(GRANITE, weights=False) / "tokenizer.json", path)
        (path / "chat_template.jinja").write_text(QWEN_XML.template)
        with serve(path, "--cpu-workers", 1, "--threads", 1, "--chunk", 64, *flags) as served:
            children = psutil.Process(served.process.pid).children()
            yield served, next(each for each in children if "gateway" in each.cmdline())


def bodies() -> None:
    results, vocabulary = [], load_codec(GRANITE).tokenizer.get_vocab()
    with _served("--slots", 2, "--context", _CONTEXT, "--park-gib", 0) as (served, gateway):
        document = httpx.get(f"{served.url}/openapi.json", trust_env=False).json()
        resting_mib = gateway.memory_info().rss / 2**20
        for body in itertools.chain(
            worst_bodies.each_field(document),
            worst_bodies.combinations("<|end_of_text|>", vocabulary[max(vocabulary, key=len)]),
            worst_bodies.grpc_requests(),
        ):
            Path(f"/proc/{gateway.pid}/clear_refs").write_text("5")  # resets its peak
            stream = Stream(served.url, [5, 6, 7], _CONTEXT).wait_for_events(2)
            start_s = time.perf_counter()
            answer = _send(served, body)
            seconds = time.perf_counter() - start_s
            stream.wait_for_events(len(stream.arrivals) + 2).abandon()
            gap_s = max(b - a for a, b in itertools.pairwise(stream.arrivals))
            results.append(
                (gap_s, peak_bytes(gateway.pid) / 2**20, seconds, answer, body.route, body.name)
            )
            print(
                "{:5.2f} s gap, {:4.0f} MiB, {:5.1f} s, {} {} {}".format(*results[-1]), flush=True
            )
    worst = {each for n in range(3) for each in sorted(results, key=itemgetter(n))[-_SHOWN:]}
    print_table(
        f"The worst of {len(results)} requests. At rest the gateway takes {resting_mib:.0f} MiB",
        ["Request", "Answer", "Seconds", "Another stream's gap, s", "Gateway's peak, MiB"],
        (
            [f"{route} {name}", answer, f"{seconds:.1f}", f"{gap_s:.2f}", f"{peak_mib:.0f}"]
            for gap_s, peak_mib, seconds, answer, route, name in sorted(worst, reverse=True)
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
            Path(f"/proc/{gateway.pid}/clear_refs").write_text("5")  # resets its peak
            with ThreadPoolExecutor(_CROWD) as pool:
                answers = Counter(pool.map(_send, [served] * _CROWD, [body] * _CROWD))
            rows.append([body.name, str(dict(answers)), f"{peak_bytes(gateway.pid) / 2**20:.0f}"])
            print(*rows[-1], "MiB", flush=True)
    print_table(
        f"{_CROWD} requests at once. At rest the gateway takes {resting_mib:.0f} MiB",
        ["Request", "Answers", "Gateway's peak, MiB"],
        rows,
    )


def _send(served: Served, body: Body) -> str:
    """It hangs up once a reply has begun."""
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
                tokens, busy_s = len(stream.arrivals), sum(gateway.cpu_times()[:2])
                time.sleep(3)
                tokens, busy_s = (
                    len(stream.arrivals) - tokens,
                    sum(gateway.cpu_times()[:2]) - busy_s,
                )
            stream.abandon()
            rows.append([waiting, tokens, f"{1e3 * busy_s / tokens:.2f}"])
    print_table("One stream", ["Waiting requests", "Tokens", "Gateway's ms a token"], sorted(rows))
