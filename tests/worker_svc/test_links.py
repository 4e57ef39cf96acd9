"""Two real workers: steps that loop between them, over a local socket and over gRPC."""

import asyncio
import dataclasses
import queue
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from evener.errors import InputError
from evener.pipeline.step import Lane, Row, Sampling, Step, StepLimits
from evener.rpc.address import Address
from evener.rpc.auth import OPEN
from evener.rpc.client import connect, remote_errors
from evener.rpc.tasks import first_of
from evener.v1 import worker_pb2, worker_pb2_grpc
from gateway.cluster.pipeline import Pipeline
from testbed.servers import free_port
from testbed.stages import Stages, small_model, spec_for
from worker_svc import links, service
from worker_svc.probe.speeds import Speeds

ANY_PORT = Address("127.0.0.1", 0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(params=["one host", "two hosts"])
async def workers(request, monkeypatch):
    monkeypatch.setattr(service, "measure", lambda *_: Speeds(50, 10, 1, 10))
    if request.param == "two hosts":

        async def elsewhere(_):
            yield worker_pb2.LocalFeedOffer(address=b"\0on another host")

        monkeypatch.setattr(service, "serve_local_feed", elsewhere)
    async with service.worker_server(ANY_PORT, 1) as a, service.worker_server(ANY_PORT, 1) as b:
        yield a.address, b.address


async def last_reports(workers, model, step, stop=False, first_worker=None):
    """Those of the last stage, up to the step's last pass."""
    first, last = workers
    specs = (
        spec_for(model, 0, 2, next_worker=str(last)),
        spec_for(model, 2, first_worker=str(first_worker or first)),
    )
    pipeline, reports = Pipeline(list(zip(workers, specs, strict=True))), []
    ended = asyncio.Event()

    def on_report(stage, report):
        if stage and report.step_id == step.id:
            reports.append(report)
            if stop and len(reports) == 1:
                pipeline.send(Step(step.id + 1, Lane.DECODE, stops_loops=True))
            if not report.continues:
                ended.set()

    async with asyncio.timeout(60):
        await first_of(pipeline.run(lambda: pipeline.send(step), on_report), ended.wait())
    return reports


def looping(budget, stop_tokens=()):
    row = Row(0, 0, [3], Sampling(), output_start=1, budget=budget)
    return Step(1, Lane.DECODE, (dataclasses.replace(row, stop_tokens=frozenset(stop_tokens)),))


def greedy(model, count):
    reference, tokens = Stages.reference(model), [3]
    for position in range(count):
        tokens.append(int(reference.logits((0, position, tokens[-1:])).argmax()))
    return tokens[1:]


async def test_one_step_decodes_its_whole_budget(workers, model):
    reports = await last_reports(workers, model, looping(30))
    assert [report.sampled[0].token for report in reports] == greedy(model, 30)
    assert [report.position for report in reports] == list(range(30))


async def test_a_stop_token_ends_the_loop(workers, model):
    expected = greedy(model, 6)
    reports = await last_reports(workers, model, looping(30, expected[-1:]))
    assert len(reports) == expected.index(expected[-1]) + 1


async def test_a_stop_ends_the_loop(workers, model):
    assert 1 < len(await last_reports(workers, model, looping(256), stop=True)) < 256


async def test_a_last_stage_that_cannot_reach_the_first_makes_one_pass(workers, model):
    nowhere = Address("127.0.0.1", free_port())
    assert len(await last_reports(workers, model, looping(30), first_worker=nowhere)) == 1


async def test_a_local_feed_takes_steps_only_after_its_secret_and_says_why_it_refuses_one():
    async with service.worker_server(ANY_PORT, 1) as server, connect(server.address) as channel:
        call = worker_pb2_grpc.WorkerStub(channel).LocalFeed(worker_pb2.LocalFeedRequest())
        offer = await call.read()
        for secret in (bytes(32), offer.secret):
            with socket.socket(socket.AF_UNIX) as local:
                local.connect(offer.address)
                local.sendall(secret + (bytes(8) if any(secret) else b""))
                assert not await asyncio.to_thread(local.recv, 1)
        with pytest.raises(InputError, match="no stage of pipeline"), remote_errors("It"):
            await call.read()


async def test_a_large_hand_off_holds_up_neither_its_sender_nor_a_decode_step(model, monkeypatch):
    arrived, may_read = queue.SimpleQueue(), threading.Event()
    limits = StepLimits(slots=4, context=2**16, chunk=2**15, vocabulary=8, width=256)
    stage = SimpleNamespace(runner=SimpleNamespace(limits=limits), submit=lambda *x: arrived.put(x))

    def stalled_stage(_):
        may_read.wait(60)
        return stage

    monkeypatch.setattr(
        service, "serve_local_feed", lambda _: links.serve_local_feed(stalled_stage)
    )
    steps = [
        Step(1, Lane.LONG, (Row(0, 0, [1] * limits.chunk),)),
        Step(2, Lane.DECODE, (Row(0, limits.chunk, [1]),)),
        Step(3, Lane.DECODE, (Row(1, 0, [1]),)),
    ]
    random = np.random.default_rng(0)
    sent = {step.id: random.random((step.tokens, limits.width), np.float32) for step in steps}
    async with (
        service.worker_server(ANY_PORT, 1) as server,
        links.open_link(server.address, spec_for(model), OPEN) as link,
    ):
        for step in steps:
            link.send(step, sent[step.id])
        may_read.set()
        received = [await asyncio.to_thread(arrived.get, timeout=60) for _ in steps]
    assert [step.id for step, _ in received] == [3, 1, 2]
    assert all(np.array_equal(x, sent[step.id]) for step, x in received)
