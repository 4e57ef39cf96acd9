"""Thousands of small requests over every API, from clients that often hang up."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter

import grpc
import httpx
import psutil
import pytest

from evener.v1 import gateway_pb2, gateway_pb2_grpc
from testbed.servers import serve
from testbed.waiting import eventually

CLIENTS, REQUESTS = 32, 2000
# Words recur, as in a language. The tokenizer's cache of them would otherwise look like a leak.
WORDS = ["".join(letters) for letters in itertools.product("aeinost", repeat=3)]
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


class Client:
    """It holds a conversation, so that prefixes are reused and parked."""

    def __init__(self, seed, http, stub, outcomes):
        self._random, self._http, self._stub = random.Random(seed), http, stub
        self._outcomes, self._messages = outcomes, []

    async def ask(self):
        choose = self._random.choice
        if len(self._messages) > 4 or self._random.random() < 0.3:
            self._messages = []
        if self._messages:
            self._messages.append({"role": "assistant", "content": self._words(8)})
        self._messages.append({"role": "user", "content": self._words(choose((8, 24, 100)))})
        api = choose(("chat/completions", "completions", "messages", "responses", "grpc"))
        tokens = choose((1, 4, 16))
        # Under this load a reply takes about a second, so clients leave at every stage of it.
        patience_s = self._random.expovariate(2) if self._random.random() < 0.25 else None
        try:
            async with asyncio.timeout(patience_s):
                outcome = await (self._grpc(tokens) if api == "grpc" else self._rest(api, tokens))
        except TimeoutError:
            outcome = "left"
        self._outcomes[api, outcome] += 1

    async def _rest(self, api, tokens):
        choose = self._random.choice
        body = {"model": "any", "stream": choose((True, False)), "temperature": choose((0, 1))}
        if api == "responses":
            body |= {"input": self._messages, "max_output_tokens": tokens}
        elif api == "completions":
            body |= {"prompt": self._messages[-1]["content"], "max_tokens": tokens, "stop": "e"}
        else:
            body |= {"messages": self._messages, "max_tokens": tokens}
        if api == "chat/completions":
            schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
            extras = {"response_format": schema}, {"logprobs": True}, {"presence_penalty": 1}
            body |= choose(({}, *extras))
        async with self._http.stream("POST", f"/v1/{api}", json=body) as reply:
            async for line in reply.aiter_lines():
                if '"error":{' in line:
                    return line
                if line.startswith("data:") and self._random.random() < 0.02:
                    return "left"
            return reply.status_code

    async def _grpc(self, tokens):
        request = gateway_pb2.GenerateRequest(chat={"messages": self._messages}, max_tokens=tokens)
        call = self._stub.Generate(request)
        with contextlib.ExitStack() as stack:
            stack.callback(call.cancel)
            *_, last = [event async for event in call]
        return 200 if last.HasField("finish") else "cut short"

    def _words(self, length):
        return " ".join(self._random.choices(WORDS, k=length // 4))


def resident_mib(served):
    children = psutil.Process(served.process.pid).children()
    return {(c.cmdline()[4], c.pid): c.memory_info().rss / 2**20 for c in children}


@pytest.mark.soak
async def test_thousands_of_requests_leave_no_error_no_held_slot_and_no_growth(tiny):
    flags = "--slots", 4, "--context", 512, "--chunk", 64, "--park-gib", 0.004, "--spec", 2
    outcomes, memory = Counter(), []
    with serve(tiny("qwen3_next").path, *flags) as served:

        def status():
            return httpx.get(f"{served.url}/v1/status", trust_env=False).json()

        async def keep_asking(client, turns):
            for _ in turns:
                await client.ask()

        async with (
            httpx.AsyncClient(base_url=served.url, timeout=120, trust_env=False) as http,
            grpc.aio.insecure_channel(served.grpc, [("grpc.enable_http_proxy", 0)]) as channel,
        ):
            stub = gateway_pb2_grpc.GatewayStub(channel)
            clients = [Client(seed, http, stub, outcomes) for seed in range(CLIENTS)]
            for _ in range(2):
                turns = iter(range(REQUESTS // 2))
                await asyncio.gather(*(keep_asking(client, turns) for client in clients))
                await asyncio.to_thread(
                    eventually, lambda: {slot["state"] for slot in status()["slots"]} == {"free"}
                )
                now = status()
                assert not now["queue"]
                assert now["parked_tokens"] > 0.75 * now["park_budget_tokens"]
                memory.append(resident_mib(served))
            metrics = (await http.get("/metrics")).text

    print(dict(sorted(outcomes.items(), key=str)))
    for process, before in memory[0].items():
        print(f"{process[0]}: {before:.1f} MiB, then {memory[1][process]:.1f}")
    assert {outcome for _, outcome in outcomes} == {200, "left"}
    assert "evener_pipeline_losses_total 0.0" in metrics
    assert 'evener_requests_total{outcome="failed"} 0.0' in metrics
    assert all(memory[1][process] < 1.05 * before for process, before in memory[0].items())
