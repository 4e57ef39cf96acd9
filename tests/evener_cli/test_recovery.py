"""Real processes are killed, frozen and asked to stop, while their clients read on."""

import asyncio
import contextlib
import json
import random
import signal
import time

import httpx
import psutil
import pytest

from testbed import faults
from testbed.servers import EVENER, free_port, read_until, running, serve, services

EXACT = "--quantize", "none", "--kv", "f32", "--slots", 3, "--chunk", 16, "--park-gib", 0
GREEDY = {"prompt": "Once upon", "max_tokens": 150, "temperature": 0}
# Each draw depends on its position, so a slip of one token changes all that follows.
DRAWN = {"prompt": "In a while", "max_tokens": 150, "temperature": 1, "top_k": 4, "seed": 1}
LONG_PROMPT = {
    "prompt": random.Random(0).choices(range(2, 258), k=1200),
    "max_tokens": 8,
    "temperature": 0,
}
ENDLESS = GREEDY | {"max_tokens": 8000}


class Client:
    def __init__(self, url):
        limits = httpx.Limits(max_keepalive_connections=0)  # so that no event loop owns it
        self.http = httpx.AsyncClient(base_url=url, timeout=120, trust_env=False, limits=limits)

    async def stream(self, body, **headers):
        """The text, and the usage or the error that ended it."""
        body = body | {
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self.http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
            lines = [line async for line in reply.raise_for_status().aiter_lines()]
        *chunks, last = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        text = "".join(chunk["choices"][0]["text"] for chunk in chunks)
        return text, last.get("usage") or last["error"]

    async def status(self):
        return (await self.http.get("/v1/status")).json()

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition(await self.status()):  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    async def until_unready(self):
        """Returns the seconds that it took."""
        started_s = time.monotonic()
        async with asyncio.timeout(60):
            while (await self.http.get("/ready")).status_code != 503:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        return time.monotonic() - started_s

    async def begin(self, *bodies):
        """Tasks for the replies, once the workers hold some of each. Nothing is cached for them."""
        for first in range(3):
            await self.stream({"prompt": [first + 250] * 4, "max_tokens": 1})
        replies = [asyncio.create_task(self.stream(body)) for body in bodies]
        await self.until(lambda status: len(at_work(status)) == len(bodies))
        return replies


def at_work(status):
    return sorted(x["state"] for x in status["slots"] if x["state"] != "free" and x["tokens"] > 20)


def devices(status):
    return [stage["device"] for stage in status["stages"]]


class Cluster:
    """A gateway and three workers, started one by one as on several hosts."""

    def __init__(self, stack, model, planner):
        self._stack, self.expected = stack, None
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]
        self.gateway = self._start(
            *("gateway", model, *EXACT, "--listen", "127.0.0.1:0", "--planner", planner),
            *("--workers", ",".join(self.addresses), "--devices", "cpu0,cpu1,cpu2"),
            *("--rejoin-s", 2, "--drain-s", 1),
        )
        self.workers = [self.start_worker(stage) for stage in range(3)]
        self.client = Client("http://" + read_until(self.gateway, r"listening on (\S+)")[1])

    def start_worker(self, stage):
        return self._start("worker", "--listen", self.addresses[stage], "--threads", 1)

    async def until_whole(self):
        await self.client.until(lambda status: status["ready"] and len(devices(status)) == 3)

    async def frozen_at_work(self, stage):
        """Freeze a stage during a prefill and two decodes. Returns their replies' tasks."""
        await self.until_whole()
        if not self.expected:
            self.expected = [
                await self.client.stream(body) for body in (GREEDY, DRAWN, LONG_PROMPT)
            ]
            assert len(set(self.expected[0][0])) > 5
        replies = await self.client.begin(GREEDY, DRAWN, LONG_PROMPT)
        self.workers[stage].send_signal(signal.SIGSTOP)
        assert at_work(await self.client.status()) == ["decoding", "decoding", "reading"]
        return replies

    def _start(self, *arguments):
        process = self._stack.enter_context(running(*EVENER, *arguments, "--log-level", "warning"))
        self._stack.callback(process.kill)
        return process


@pytest.fixture(scope="module")
def clusters(tiny):
    """For a model with attention alone and for a hybrid. Tests use both at once, to share waits."""
    models = [tiny(variant).path for variant in ("mixtral", "qwen3_next")]
    with services(("planner",)) as (planner,), contextlib.ExitStack() as stack:
        yield [Cluster(stack, model, planner) for model in models]


@pytest.mark.recovery
@pytest.mark.parametrize("stage", range(3))
async def test_streams_outlive_a_killed_stage_which_is_taken_back_later(clusters, stage):
    async def check(cluster):
        replies = await cluster.frozen_at_work(stage)
        cluster.workers[stage].kill()
        noticed_s = await cluster.client.until_unready()
        print(f"a death was noticed in {noticed_s:.2f} s")
        assert noticed_s < 2
        assert await asyncio.gather(*replies) == cluster.expected
        assert f"cpu{stage}" not in devices(await cluster.client.status())
        cluster.workers[stage] = cluster.start_worker(stage)
        await cluster.until_whole()

    await asyncio.gather(*map(check, clusters))


@pytest.mark.recovery
@pytest.mark.parametrize("stage", range(3))
async def test_streams_outlive_a_frozen_stage_whether_it_thaws_soon_or_late(clusters, stage):
    async def check(cluster, thaws_soon):
        replies = await cluster.frozen_at_work(stage)
        noticed_s = await cluster.client.until_unready()
        print(f"a freeze was noticed in {noticed_s:.2f} s")
        assert noticed_s < 15
        if not thaws_soon:
            await cluster.client.until(lambda status: len(devices(status)) == 2)
        cluster.workers[stage].send_signal(signal.SIGCONT)
        assert await asyncio.gather(*replies) == cluster.expected
        await cluster.until_whole()

    await asyncio.gather(*(check(each, (n + stage) % 2) for n, each in enumerate(clusters)))


@pytest.mark.recovery
async def test_sigterm_on_a_worker_hands_its_requests_over_and_on_a_gateway_is_bounded(clusters):
    cluster = clusters.pop()  # this ends it
    await cluster.until_whole()
    (reply,) = await cluster.client.begin(ENDLESS)
    cluster.workers[1].terminate()
    assert await asyncio.to_thread(cluster.workers[1].wait, 60) == 0
    await cluster.client.until(lambda status: len(devices(status)) == 2 and at_work(status))
    cluster.gateway.terminate()
    assert "stopped before the reply ended" in (await reply)[1]["message"]
    assert await asyncio.to_thread(cluster.gateway.wait, 60) == 0


@pytest.mark.recovery
@pytest.mark.parametrize("last", [signal.SIGTERM, signal.SIGINT])
async def test_a_second_signal_ends_a_drain_at_once(tiny, last):
    with serve(tiny("mixtral").path, *EXACT, "--cpu-workers", 1, "--drain-s", 600) as served:
        client = Client(served.url)
        (reply,) = await client.begin(ENDLESS)
        served.process.terminate()
        await client.until_unready()
        served.process.send_signal(last)
        assert "stopped before the reply ended" in (await reply)[1]["message"]
        assert served.process.wait(30) == 0


def child(served, service):
    children = psutil.Process(served.process.pid).children()
    return next(each for each in children if service in each.cmdline())


@pytest.mark.recovery
async def test_serve_restarts_a_worker_that_hangs_or_aborts_and_reports_its_last_words(
    tiny, tmp_path
):
    flags = *EXACT, "--threads", 1, "--rejoin-s", 120, "--hang-s", 1
    with (
        (tmp_path / "log").open("w") as log,
        serve(
            tiny("qwen3_next").path, *flags, stderr=log, environment=faults.environment()
        ) as served,
    ):
        client = Client(served.url)
        expected = await client.stream(DRAWN)
        for fault, words in (
            (faults.HANG, "Its device is hung"),
            (faults.ABORT, f"CUDA error: {faults.LAST_WORDS}; ggml-cuda.cu:1: CUDA error"),
            (faults.THROW, f"{faults.LAST_WORDS}; an uncaught C++ exception"),
        ):
            (reply,) = await client.begin(DRAWN)
            worker = child(served, "worker")
            worker.send_signal(fault)
            assert await reply == expected
            status = await client.status()
            assert len(devices(status)) == 2 and not worker.is_running()
            assert any(words in each["reason"] for each in status["lost_workers"])
            assert words in (tmp_path / "log").read_text()
    assert "ErrorDeviceLost" in (tmp_path / "log").read_text()


@pytest.mark.recovery
async def test_a_second_signal_ends_a_worker_that_is_hung(tiny):
    command = *EVENER, "worker", "--listen", "127.0.0.1:0", "--threads", 1, "--hang-s", 0
    with running(*command, environment=faults.environment()) as worker:
        address = read_until(worker, r"listening on (\S+)")[1]
        with serve(tiny("mixtral").path, *EXACT, "--workers", address, "--drain-s", 600) as served:
            client = Client(served.url)
            (reply,) = await client.begin(ENDLESS)
            for number in (faults.HANG, signal.SIGTERM):
                worker.send_signal(number)
                await asyncio.sleep(1)
            assert worker.poll() is None
            worker.terminate()
            assert await asyncio.to_thread(worker.wait, 30) == 0
            reply.cancel()
            await asyncio.wait([reply])


@pytest.mark.recovery
@pytest.mark.parametrize("reads_within_the_drain", [True, False])
async def test_a_slow_reader_gets_the_whole_drain_and_then_an_error(tiny, reads_within_the_drain):
    flags = *EXACT, "--cpu-workers", 1, "--drain-s", 600 if reads_within_the_drain else 3
    body = GREEDY | {"max_tokens": 3000, "logprobs": 20, "ignore_eos": True, "stream": True}
    with serve(tiny("mixtral").path, *flags) as served:
        client = Client(served.url)
        async with client.http.stream("POST", "/v1/completions", json=body) as reply:
            await client.until(lambda status: any(x["tokens"] > 3000 for x in status["slots"]))
            served.process.terminate()
            await asyncio.sleep(3)
            if not reads_within_the_drain:
                assert await asyncio.to_thread(served.process.wait, 30) == 0
            *_, last = [line async for line in reply.aiter_lines() if line]
        assert ("[DONE]" if reads_within_the_drain else "stopped before the reply ended") in last
        assert served.process.wait(30) == 0


async def test_serve_restarts_what_dies_and_drains_on_sigterm(tiny, tmp_path):
    flags = *EXACT, "--rejoin-s", 120, "--drain-s", 120, "--log-level", "debug"
    with (
        (tmp_path / "log").open("w") as log,
        serve(tiny("qwen3_next").path, *flags, stderr=log) as served,
    ):
        client = Client(served.url)
        expected = await client.stream(DRAWN, **{"x-request-id": "undisturbed"})

        (reply,) = await client.begin(DRAWN)
        for service in ("worker", "planner"):
            child(served, service).kill()
        assert await client.until_unready() < 2
        assert await reply == expected
        assert len(devices(await client.status())) == 2
        async with asyncio.timeout(60):
            while not (await client.http.post("/v1/plan", json={})).is_success:  # noqa: ASYNC110
                await asyncio.sleep(0.1)

        (reply,) = await client.begin(DRAWN)
        worker = child(served, "worker")
        worker.suspend()  # so that the reply is still open while the drain is looked at
        served.process.terminate()
        await client.until_unready()
        assert (await client.http.post("/v1/completions", json=GREEDY)).status_code == 503
        worker.resume()
        assert await reply == expected
        assert served.process.wait(30) == 0
    logged = (tmp_path / "log").read_text().splitlines()
    lines = [json.loads(line) for line in logged if line.startswith("{")]
    named = {line["service"] for line in lines if line.get("request_id") == "undisturbed"}
    assert named == {"gateway", "worker"}
    assert sum(line["event"] == "restarting a service" for line in lines) == 2
