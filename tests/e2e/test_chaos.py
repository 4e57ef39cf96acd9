"""Seeded kills, freezes, hangs, aborts, cut links, moves, switches and sleep, under fickle clients.

Every reply that is read to its end must equal the one that its request got alone.
"""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import string
import subprocess
from collections import Counter

import grpc
import httpx
import psutil
import pytest

from evener.v1 import gateway_pb2, gateway_pb2_grpc
from testbed import faults
from testbed.models.tiny import byte_tokenizer, with_draft_layer
from testbed.relay import Relay
from testbed.servers import EVENER, free_port, read_until, running, serve, services

FAULTS = int(os.environ.get("FAULTS", "150"))  # for each model
SEED = int(os.environ.get("SEED", "0"))
WEIGHTS = {"kill": 5, "abort": 2, "hang": 2, "freeze": 2, "cut": 5, "move": 4}
APIS = "chat/completions", "completions", "messages", "responses", "grpc"
CLIENTS, WORKERS, LAYERS, TOKENS = 5, 3, 4, 24
# Three of the longest conversations do not fit the pool, nor all the experts a card.
SIZES = "--slots", 3, "--context", 768, "--kv-tokens", 1280, "--chunk", 64, "--park-gib", 0.001
CARD_GIB = 0.0067
# Only letters are sampled, so that equal text means equal tokens.
BIASES = {
    id: -100
    for token, id in byte_tokenizer().get_vocab().items()
    if token not in string.ascii_letters
}


def conversations(rng):
    """Each turn of a few, so that prompts share their starts."""
    for _ in range(4):
        messages = []
        for role in ("user", "assistant", "user", "assistant", "user"):
            text = "".join(rng.choices(string.ascii_letters, k=rng.randint(40, 120)))
            messages = [*messages, {"role": role, "content": text}]
            if role == "user":
                yield (
                    messages,
                    {"temperature": rng.choice((0, 1)), "top_k": 3, "seed": rng.randrange(99)},
                )


class Worker:
    """It is started again whenever it ends, and is reached through a link that can be cut."""

    def __init__(self, log):
        self._port, self._log = free_port(), log
        self.link = Relay(self._port)
        self.start()

    def start(self):
        flags = "--threads", 1, "--memory-gib", CARD_GIB, "--hang-s", 1, "--exit-on-fault"
        command = *EVENER, "worker", "--listen", f"127.0.0.1:{self._port}", *flags
        self.process = subprocess.Popen(
            [*map(str, command)], stdout=subprocess.PIPE, stderr=self._log, env=faults.environment()
        )

    async def restart_once_ended(self):
        await asyncio.to_thread(self.process.wait, 120)
        self.stop()
        self.start()

    def stop(self):
        with self.process:
            self.process.kill()


class Chaos:
    def __init__(self, workers, http, stub, rng):
        self._workers, self._http, self._stub, self._rng = workers, http, stub, rng
        self._requests, self._expected = list(conversations(rng)), {}
        self.counts, self._has_replied, self._may_ask = Counter(), asyncio.Event(), asyncio.Event()

    async def status(self):
        return (await self._http.get("/v1/status")).json()

    async def until(self, condition):
        async with asyncio.timeout(180):
            while not condition(status := await self.status()):  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return status

    async def until_whole(self):
        """A worker that has failed to load twice is taken back only once no request is open."""
        lull = asyncio.get_running_loop().call_later(30, self._may_ask.clear)
        await self.until(lambda status: status["ready"] and len(status["stages"]) == WORKERS)
        lull.cancel()
        self._may_ask.set()

    async def ask_each_alone(self):
        for number, api in itertools.product(range(len(self._requests)), APIS[:2]):
            self._expected[number, api == "completions"] = await self._ask(number, api)
        assert len(set(self._expected.values())) > len(self._requests)

    async def keep_asking(self, rng):
        while True:
            await asyncio.sleep(rng.random())
            await self._may_ask.wait()
            number, api = rng.randrange(len(self._requests)), rng.choice(APIS)
            try:
                async with asyncio.timeout(rng.expovariate(4) if rng.random() < 0.2 else None):
                    text = await self._ask(number, api)
            except TimeoutError:
                self.counts["disconnects"] += 1
            else:
                assert text == self._expected[number, api == "completions"], (number, api)
                self.counts["replies"] += 1
                self._has_replied.set()

    async def inject(self, count):
        """One fault at a time, or two on different workers, with a reply between such rounds."""
        rng = self._rng
        while count > 0:
            await self.until_whole()
            self._has_replied.clear()
            await asyncio.wait_for(self._has_replied.wait(), 180)
            victims = rng.sample(self._workers, 2 if rng.random() < 0.3 else 1)
            kinds = rng.choices([*WEIGHTS], [*WEIGHTS.values()], k=len(victims))
            await asyncio.gather(
                *(self._fault(*each, rng.random()) for each in zip(kinds, victims, strict=True))
            )
            self.counts.update(kinds)
            count -= len(kinds)

    async def _fault(self, kind, worker, share):
        await asyncio.sleep(share / 2)
        if kind == "move":
            splits = [*itertools.combinations(range(1, LAYERS), WORKERS - 1)]
            body = {"split": splits[int(share * len(splits))]}
            reply = await self._http.post("/v1/plan/apply", json=body)
            assert reply.status_code in (200, 400, 429, 503), reply.text
            self.counts["moves made"] += reply.is_success
        elif kind == "cut":
            await worker.link.cut(seconds=4 * share**2)
        elif kind == "freeze":  # for too short a time to be noticed, or for long enough
            worker.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(12 * share**2)
            worker.process.send_signal(signal.SIGCONT)
        else:
            worker.process.send_signal(
                {"kill": signal.SIGKILL, "abort": faults.ABORT, "hang": faults.HANG}[kind]
            )
            await worker.restart_once_ended()
            await asyncio.to_thread(worker.process.stdout.readline)

    async def _ask(self, number, api, **others):
        messages, sampling = self._requests[number]
        sampling = sampling | others
        if api == "grpc":
            request = gateway_pb2.GenerateRequest(
                chat={"messages": messages}, max_tokens=TOKENS, logit_bias=BIASES, **sampling
            )
            with contextlib.ExitStack() as stack:
                stack.callback((call := self._stub.Generate(request)).cancel)
                return "".join([event.text async for event in call])
        prompts = {
            "responses": {"input": messages},
            "completions": {"prompt": json.dumps(messages)},
        }
        body = prompts.get(api, {"messages": messages}) | sampling
        body |= {"n_predict": TOKENS, "logit_bias": BIASES, "stream": True}
        async with self._http.stream("POST", f"/v1/{api}", json=body) as reply:
            lines = [line async for line in reply.aiter_lines()]
        assert reply.status_code == 200, lines
        return "".join(
            text_of(json.loads(line[6:])) for line in lines if line.startswith("data: {")
        )


def text_of(event):
    assert "error" not in event and event.get("type") != "response.failed", event
    match event:
        case {"choices": [{"text": text} | {"delta": {"content": text}}]}:
            return text
        case {"delta": {"text": text}} | {"type": "response.output_text.delta", "delta": text}:
            return text
    return ""


def resident_mib(*processes):
    return [round(psutil.Process(each.pid).memory_info().rss / 2**20) for each in processes]


async def survive(model, planner, folder, seed):
    async with contextlib.AsyncExitStack() as stack:
        log = stack.enter_context((folder / f"{model.name}.log").open("w"))
        workers = [Worker(log) for _ in range(WORKERS)]
        for worker in workers:
            stack.callback(worker.stop)
            await stack.enter_async_context(worker.link)
        flags = "--quantize", "none", "--kv", "f32", *SIZES, "--spec", 2, "--disk-cache-gib", 0.01
        flags += "--rejoin-s", 3, "--drain-s", 1, "--listen", "127.0.0.1:0", "--planner", planner
        flags += "--workers", ",".join(worker.link.address for worker in workers)
        gateway = stack.enter_context(running(*EVENER, "gateway", model, *flags, stderr=log))
        bound = await asyncio.to_thread(read_until, gateway, r"on (\S+)\n.* on (\S+)")
        http = httpx.AsyncClient(base_url=f"http://{bound[1]}", timeout=300, trust_env=False)
        channel = grpc.aio.insecure_channel(bound[2], [("grpc.enable_http_proxy", 0)])
        for client in (http, channel):
            await stack.enter_async_context(client)
        chaos = Chaos(workers, http, gateway_pb2_grpc.GatewayStub(channel), random.Random(seed))

        await chaos.until_whole()
        stages = (await http.get("/v1/plan")).json()["plans"][0]["stages"]
        assert any(stage["cached_experts"] < stage["experts"] for stage in stages)
        await chaos.ask_each_alone()
        assert (await chaos.status())["drafted_tokens"]
        memory = []
        async with asyncio.TaskGroup() as tasks:
            askers = [
                tasks.create_task(chaos.keep_asking(random.Random(f"{seed} {n}")))
                for n in range(CLIENTS)
            ]
            for count in (FAULTS // 3, FAULTS - FAULTS // 3):
                await chaos.inject(count)
                await chaos.until_whole()
                memory.append(resident_mib(gateway, *(worker.process for worker in workers)))
            for asker in askers:
                asker.cancel()
        status = await chaos.until(lambda s: {slot["state"] for slot in s["slots"]} == {"free"})
        metrics = (await http.get("/metrics")).text

    print(f"\n{model.name}: {dict(sorted(chaos.counts.items()))}")
    print(f"MiB of the gateway and the workers, after a third and at the end: {memory}")
    assert (
        not status["queue"] and not status["kv_pool_used_tokens"] and status["stored_conversations"]
    )
    assert chaos.counts["moves made"] >= chaos.counts["move"] // 4
    assert 'evener_requests_total{outcome="failed"} 0.0' in metrics
    (gateway_before, *before), (gateway_after, *after) = memory
    assert gateway_after < 1.1 * gateway_before and max(after) < 1.25 * max(before)


@pytest.mark.chaos
async def test_replies_are_unchanged_by_faults_and_nothing_leaks(tiny, tmp_path):
    """On a hybrid with a draft layer, and on a model with windows."""
    hybrid = shutil.copytree(tiny("qwen3_next", num_experts=128).path, tmp_path / "hybrid")
    windowed = shutil.copytree(tiny("gpt_oss", num_local_experts=64).path, tmp_path / "windowed")
    with_draft_layer(hybrid)
    with services(("planner",)) as (planner,):
        async with asyncio.TaskGroup() as tasks:
            for model in (hybrid, windowed):
                tasks.create_task(survive(model, planner, tmp_path, f"{SEED} {model.name}"))


class SwitchingChaos(Chaos):
    """Its clients ask for either model. Its faults are kills, unloads and sleep."""

    def __init__(self, server, models, http, stub, rng):
        super().__init__((), http, stub, rng)
        self._server = server
        # A request's number says which model it is for.
        self._models = [name for name in models for _ in self._requests]
        self._requests *= len(models)

    async def _ask(self, number, api):
        while True:
            try:
                return await super()._ask(number, api, model=self._models[number])
            except (AssertionError, grpc.aio.AioRpcError) as error:
                # A load fails if one of its processes is killed, and its clients are told to retry.
                if not re.search("failed to load.*SIGKILL", str(error)):
                    raise
                self.counts["retries"] += 1

    async def fall_asleep(self):
        self._may_ask.clear()
        await self._ask(0, "completions")  # after an unload, there would be nothing to put to sleep
        await self.until(lambda status: status["sleeping"])
        assert not self._server.children(recursive=True)
        return round(self._server.memory_info().rss / 2**20)

    async def inject(self, count):
        kinds = (["kill", "kill", "unload", "sleep"] * count)[:count]
        self._rng.shuffle(kinds)
        for kind in kinds:
            self._may_ask.set()
            self._has_replied.clear()
            await asyncio.wait_for(self._has_replied.wait(), 180)
            if self._rng.random() < 0.5:  # else while replies flow, and not in the next load
                await asyncio.sleep(3 * self._rng.random())
            if kind == "sleep":
                await self.fall_asleep()
            elif kind == "unload":
                for model in dict.fromkeys(self._models):
                    reply = await self._http.post("/models/unload", json={"model": model})
                    assert reply.status_code in (200, 400), reply.text
            elif children := self._server.children():
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._rng.choice(children).kill()
            self.counts[kind] += 1


@pytest.mark.chaos
async def test_replies_are_unchanged_by_switches_and_sleep_and_nothing_leaks(tiny, tmp_path):
    models = {"hybrid": tiny("qwen3_next"), "windowed": tiny("gpt_oss")}
    for name, model in models.items():
        shutil.copytree(model.path, tmp_path / name)
    flags = "--quantize", "none", "--kv", "f32", *SIZES, "--disk-cache-gib", 0.01, "--threads", 1
    async with contextlib.AsyncExitStack() as stack:
        served = stack.enter_context(
            serve(f"--models-dir={tmp_path}", "--sleep-idle-seconds", 1, *flags)
        )
        http = httpx.AsyncClient(base_url=served.url, timeout=300, trust_env=False)
        channel = grpc.aio.insecure_channel(served.grpc, [("grpc.enable_http_proxy", 0)])
        for client in (http, channel):
            await stack.enter_async_context(client)
        server = psutil.Process(served.process.pid)
        stub = gateway_pb2_grpc.GatewayStub(channel)
        chaos = SwitchingChaos(server, models, http, stub, random.Random(SEED))

        await chaos.ask_each_alone()
        asleep_mib = []
        async with asyncio.TaskGroup() as tasks:
            askers = [
                tasks.create_task(chaos.keep_asking(random.Random(f"{SEED} {n}")))
                for n in range(CLIENTS)
            ]
            for _ in range(2):
                await chaos.inject(max(4, FAULTS // 10))
                asleep_mib.append(await chaos.fall_asleep())
            for asker in askers:
                asker.cancel()

    print(
        f"\n{dict(sorted(chaos.counts.items()))}\nMiB asleep, halfway and at the end: {asleep_mib}"
    )
    assert asleep_mib[1] < 1.1 * asleep_mib[0]
