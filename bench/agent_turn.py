"""The CPU time that the gateway spends on one turn of an agent, in a short chat and a long one.

The gateway is a process of its own, with Qwen3.5's tokenizer and published template. Its worker is
scripted and runs in this process, so no model's time is counted.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import httpx
import psutil
from anyio.from_thread import start_blocking_portal
from tokenizers import Tokenizer

from bench.agent_bodies import (
    TOOLS,
    Round,
    agent_round,
    chat_body,
    grpc_request,
    messages_body,
    responses_body,
)
from bench.client import connect, cpu_seconds, print_table
from evener.checkpoint.gguf_file import read_header
from evener.rpc.address import Address
from evener.rpc.server import Server
from evener.v1 import gateway_pb2_grpc, worker_pb2_grpc
from gateway.text.tokenizer import tokenizer_from_gguf
from testbed.fakes.dialects import QWEN_XML
from testbed.fakes.scripted import ScriptedWorker
from testbed.servers import EVENER, Served, read_until, running, services, wait_for
from worker_svc.setup.source import llama_cpp_source

_TURNS = 10  # Linux counts a process's CPU time in steps of 10 ms, so the figure is their mean
_RELEASE_S = 0.2  # the gateway frees a large request's memory just after it, which counts too
_REPLY = (
    "Done.\n</think>\n\n<tool_call>\n<function=tool_0>\n<parameter=path_0>\na.py\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>"
)

# A sender sends one turn under a cache salt, and reads the whole reply.
Send = Callable[[Sequence[Round], str], None]


class _Worker(ScriptedWorker):
    """This scripted worker accepts the token ids of a real vocabulary."""

    async def RunStage(self, spec: Any, context: Any) -> AsyncIterator[Any]:
        """Run the scripted stage, with its limit on token ids raised to the real vocabulary."""
        vocabulary = self.tokenizer.get_vocab_size()
        async for event in super().RunStage(spec, context):  # type: ignore[no-untyped-call]
            self._limits = dataclasses.replace(self._limits, vocabulary=vocabulary)
            yield event


def agent_turn(arguments: Sequence[str]) -> None:
    """Print the gateway's CPU time for an agent's first and later turns, by API and depth."""
    parser = argparse.ArgumentParser(prog="make bench NAME=agent-turn ARGS=")
    parser.add_argument("--depths", nargs="+", type=int, default=[8_000, 200_000], metavar="TOKENS")
    depths = parser.parse_args(arguments).depths
    rows = []
    with _served(context=max(depths) + 32_768) as (served, worker), _senders(served) as senders:
        gateway = psutil.Process(served.process.pid)
        for depth in depths:
            count = _rounds_to_reach(depth, served)
            rounds = [agent_round(number) for number in range(count + _TURNS)]
            for api, send in senders.items():
                salt = f"{api} {depth}"  # so that each starts with nothing cached
                first_ms = _cpu_ms(gateway, functools.partial(send, rounds[:count], salt))
                tokens = len(worker.prompt_tokens)
                later_ms = sum(
                    _cpu_ms(gateway, functools.partial(send, rounds[: count + turn], salt))
                    for turn in range(1, _TURNS + 1)
                )
                new_tokens = (len(worker.prompt_tokens) - tokens) // _TURNS
                turn_ms = later_ms / _TURNS
                rows.append([api, f"{tokens:,}", new_tokens, round(first_ms), round(turn_ms)])
    print_table(
        f"The gateway's CPU time, with {len(TOOLS)} tools and a streamed call as the reply",
        ["API", "Depth, tokens", "New tokens a turn", "First request, ms", "Each later turn, ms"],
        rows,
    )


def _cpu_ms(gateway: psutil.Process, work: Callable[[], None]) -> float:
    """Return the CPU time that the gateway spends while `work` runs."""
    before_s = cpu_seconds(gateway)
    work()
    time.sleep(_RELEASE_S)
    return 1e3 * (cpu_seconds(gateway) - before_s)


def _rounds_to_reach(depth: int, served: Served) -> int:
    """Return the number of rounds that make a prompt of about `depth` tokens."""

    def tokens(count: int) -> int:
        body = messages_body([agent_round(number) for number in range(count)])
        url = f"{served.url}/v1/messages/count_tokens"
        reply = httpx.post(url, json=body, timeout=None, trust_env=False)
        return int(reply.raise_for_status().json()["input_tokens"])

    start = tokens(0)
    count = 1
    for _ in range(2):  # the second estimate averages over nearly all of the rounds
        count = max(1, round(count * (depth - start) / (tokens(count) - start)))
    return count


@contextlib.contextmanager
def _senders(served: Served) -> Iterator[dict[str, Send]]:
    """Yield a function for each API, by name, that sends a conversation and reads the reply.

    Each takes the conversation's rounds and a `cache_salt`, and raises unless the reply calls a
    tool.
    """

    def post(route: str, body: Callable[..., Any], rounds: Sequence[Round], salt: str) -> None:
        reply = http.post(route, json=body(rounds) | {"stream": True, "cache_salt": salt})
        if '"tool_0"' not in reply.text:
            raise RuntimeError(f"{route} answered without the call: {reply.text[:500]}")

    def generate(rounds: Sequence[Round], salt: str) -> None:
        request = grpc_request(rounds)
        request.cache_salt = salt
        *_, last = gateway_pb2_grpc.GatewayStub(channel).Generate(request)
        if last.finish.reason != "tool_calls":
            raise RuntimeError(f"Generate answered without the call: {last}")

    with (
        connect(served.url) as http,
        grpc.insecure_channel(served.grpc, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        yield {
            "Chat Completions": functools.partial(post, "/v1/chat/completions", chat_body),
            "Responses": functools.partial(post, "/v1/responses", responses_body),
            "Messages": functools.partial(post, "/v1/messages", messages_body),
            "gRPC": generate,
        }


@contextlib.contextmanager
def _served(context: int) -> Iterator[tuple[Served, _Worker]]:
    """Start a real gateway and planner before a scripted worker. Yield the gateway and worker."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        worker = _Worker(_write_model(folder))  # type: ignore[no-untyped-call]
        worker.say(_REPLY)  # type: ignore[no-untyped-call]
        portal = stack.enter_context(start_blocking_portal())
        address = stack.enter_context(portal.wrap_async_context_manager(_listening(worker)))
        (planner,) = stack.enter_context(services(["planner"]))
        command = *EVENER, "gateway", folder, "--workers", address, "--planner", planner
        flags = "--listen", "127.0.0.1:0", "--context", context, "--slots", 2, "--chunk", 4096
        process = stack.enter_context(running(*command, *flags, "--log-level", "warning"))
        found = read_until(process, r"listening on (\S+)\n.*listening on (\S+)")
        served = Served(process, f"http://{found[1]}", found[2])
        wait_for(served, "/ready")
        yield served, worker


@contextlib.asynccontextmanager
async def _listening(worker: _Worker) -> AsyncIterator[Address]:
    register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, worker)
    async with Server(Address("127.0.0.1", 0), "evener.v1.Worker", register) as server:
        yield server.address


def _write_model(folder: Path) -> Tokenizer:
    """Write a model without weights, and return its tokenizer."""
    models = llama_cpp_source() / "models"
    metadata = read_header(models / "ggml-vocab-qwen35.gguf").metadata
    tokenizer = tokenizer_from_gguf(metadata, "Qwen3.5")
    template = (models / "templates" / "Qwen3.5-4B.jinja").read_text("utf-8")
    dataclasses.replace(QWEN_XML, template=template).write(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text())
    config["vocab_size"] = tokenizer.get_vocab_size()
    config["eos_token_id"] = tokenizer.token_to_id("<|im_end|>")
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer
