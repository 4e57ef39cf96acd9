"""What a gateway learns from running, and what it does with it."""

import asyncio
import contextlib
import functools
import itertools
import os
import re
import sys
import time

import httpx
import pytest

from evener.pipeline.step import Lane, StepReport
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from evener.rpc.auth import OPEN
from evener.rpc.server import Server
from evener.v1 import worker_pb2, worker_pb2_grpc
from gateway.cluster.calibration import Consensus, hop_ms
from gateway.cluster.planning import device_ids, joint_inventory
from gateway.engine.engine import Engine
from gateway.engine.input_processor import GenerateRequest
from gateway.scheduler.scheduler import Policy
from gateway.settings import Intervals, Settings
from testbed.servers import EVENER, running, serve, services
from testbed.waiting import eventually

CARD = "worker", "--threads", 1, "--memory-gib", 0.0018, "--emulate-link-gbps"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path))


@contextlib.asynccontextmanager
async def serving(model, peers, **options):
    planner, *workers = map(Address.parse, peers)
    sizes = {"slots": 1, "context": 256, "chunk": 32, "prompt_tokens": 200}
    options = PlanOptions(devices=("gpu0", "gpu1"), objective="prompt", **sizes, **options)
    intervals = Intervals(review_s=0.2)
    engine = Engine(
        Settings(model, planner, workers, "none", options, Policy(), intervals=intervals)
    )
    task = asyncio.create_task(engine.run())
    try:
        while not (task.done() or engine.status().ready):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert not task.done(), task.exception()
        yield engine
    finally:
        task.cancel()
        await asyncio.wait([task])


def counted(engine):
    return sum(engine.serving.plan_request().profile.routing_counts)


async def test_timings_and_routing_counts_advise_now_and_shape_the_next_plan(tiny):
    model = str(tiny().path)
    with services(("planner",), (*CARD, 1), (*CARD, 0.002)) as peers:
        async with serving(model, peers, split=(1,)) as engine, asyncio.timeout(60):
            assert not engine.serving.ranking.calibrated
            for first in itertools.count():
                request = GenerateRequest([first % 200, *range(199)], 8, ignore_eos=True)
                await (await engine.generate(request)).whole()
                if engine.status().advice:
                    break
            assert first, "six chunks are too few to advise on"
            await asyncio.to_thread(eventually, lambda: counted(engine) >= 4 * 3 * 200)
            status = engine.status()
        assert re.search("--devices gpu0,gpu1 --layer-split [23] ", status.advice)
        slow = status.stages[1]
        assert slow.name.startswith("emulated")
        assert slow.prompt.predicted_ms > 0 and slow.prompt.measured_ms > 0
        assert any(chunk.link_bytes > 0 and chunk.link_busy_ms > 0 for chunk in slow.chunks)
        assert 0 <= slow.decode_hit_rate < status.stages[0].decode_hit_rate <= 1

        async with serving(model, peers) as engine:
            assert engine.serving.ranking.calibrated == ("gpu0", "gpu1")
            assert engine.serving.ranking.plans[0].split > (1,)
            assert len(engine.serving.plan_request().profile.routing_counts) == 4 * 8


async def test_a_start_is_calibrated_by_a_long_reply_and_not_by_a_short_one(tiny):
    model = str(tiny().path)
    calibrated = []
    with services(("planner",), (*CARD, 1), (*CARD, 1)) as peers:
        for tokens in 12, 200, 1:
            async with serving(model, peers, spec=0) as engine:
                calibrated.append(engine.serving.ranking.calibrated)
                await (await engine.generate(GenerateRequest([1], tokens, ignore_eos=True))).whole()
    assert calibrated == [(), (), ("gpu0", "gpu1")]


def test_advice_needs_several_reviews_in_a_row_and_goes_with_one():
    consensus = Consensus()
    reviews = ["a", "a", "a", "", "a", "b", "a", "b", "a", "", "a"]
    assert [consensus.add(each) for each in reviews] == [""] * 7 + ["b", "a", "", ""]


class Remote(worker_pb2_grpc.WorkerServicer):
    def __init__(self, host, gflops):
        device = Device("cpu", "Some CPU", "cpu", threads=1, prompt_gflops=gflops)
        self.inventory = Inventory((Host(host, 8, (device,)),))

    async def ProbeHop(self, request, context):
        return worker_pb2.ProbeHopResponse(gbps=0.11, round_trip_ms=4)


async def test_the_joint_inventory_times_hops_between_hosts_and_pools_alike_devices():
    async with contextlib.AsyncExitStack() as stack:
        reports = {}
        for remote in (Remote("a", 40), Remote("b", 10), Remote("a", 60)):
            register = functools.partial(worker_pb2_grpc.add_WorkerServicer_to_server, remote)
            server = Server(Address("127.0.0.1", 0), "evener.v1.Worker", register)
            reports[(await stack.enter_async_context(server)).address] = remote.inventory
        addresses = {id: worker for worker, id in device_ids(reports).items()}
        inventory = await joint_inventory(addresses, reports, OPEN)
    assert addresses == dict(zip(("cpu0", "cpu1", "cpu2"), reports, strict=True))
    assert [(d.id, d.prompt_gflops) for d in inventory.hosts[0].devices] == [
        ("cpu0", 50),
        ("cpu2", 50),
    ]
    assert {(host.network_gbps, host.network_delay_ms) for host in inventory.hosts} == {(0.11, 2)}


def test_a_hop_is_a_tokens_time_outside_the_stages_whatever_the_waits_between_requests():
    def steps(compute_ms, *idle_ms):
        return [StepReport(0, Lane.DECODE, 1, 0.5, compute_ms, 0, idle_ms=ms) for ms in idle_ms]

    assert hop_ms([steps(4, 9000, 7.5, 7.5), steps(6, 5.5, 5.5, 5.5)]) == 1
    assert hop_ms([steps(4, 1, 1), steps(6, 0, 0)]) is None  # two tokens under way
    assert hop_ms([steps(4, 1), []]) is None


def test_timings_beside_a_busy_process_are_shown_but_not_stored(tiny, tmp_path):
    on_one_core = "taskset", "--cpu-list", min(os.sched_getaffinity(0))
    flags = "--cpu-workers", 1, "--threads", 2, "--quantize", "none"
    with (
        serve(tiny("mixtral").path, *flags, command=(*on_one_core, *EVENER)) as served,
        running(*on_one_core, sys.executable, "-c", "while True: pass"),
        httpx.Client(base_url=served.url, timeout=None, trust_env=False) as client,
    ):
        body = {"prompt": "Once", "max_tokens": 256, "ignore_eos": True}
        deadline_s = time.monotonic() + 1  # a worker reviews its threads five times a second
        while time.monotonic() < deadline_s:
            client.post("/v1/completions", json=body).raise_for_status()
        (stage,) = client.get("/v1/status").json()["stages"]
        assert stage["decode"]["measured_ms"]
        assert not client.post("/v1/plan", json={}).json()["calibrated"]
    assert not list(tmp_path.glob("profiles/*"))
