import asyncio

import numpy as np
import pytest

from evener.pipeline import wire
from evener.pipeline.step import Copy, Free, Lane, Row, Sampling, Step, StepLimits
from evener.pipeline.step_sender import StepSender
from evener.rpc.address import Address
from evener.rpc.client import connect
from evener.rpc.server import Server
from evener.rpc.transport import KEEPALIVE_MS, MAX_MESSAGE_BYTES
from evener.v1 import worker_pb2, worker_pb2_grpc

WIDTH = 1024


def step(id, lane, slot, tokens):
    sampling = Sampling(0.5, 0.9, 4, 2**63, 0.1, 1.5, -1, 1.2, ((3, -100), (9, 0.5)), 0)
    return Step(id, lane, (Row(slot, 3, [5] * tokens, sampling, "r", (3,), 2, b"\x81"),))


def activations(step):
    return np.random.default_rng(step.id).random((step.tokens, WIDTH), np.float32)


class Sink(worker_pb2_grpc.WorkerServicer):
    def __init__(self):
        self.arrived = asyncio.Queue()
        self.first_frame = asyncio.Event()

    async def Feed(self, frames, context):
        assembler = wire.Assembler(StepLimits(4, 2**15, 2**14, 8, width=WIDTH))
        async for frame in frames:
            self.first_frame.set()
            if complete := assembler.add(frame):
                self.arrived.put_nowait(complete)


@pytest.fixture
async def link_and_sink():
    sink = Sink()

    def register(server):
        worker_pb2_grpc.add_WorkerServicer_to_server(sink, server)

    async with Server(Address("127.0.0.1", 0), "evener.v1.Worker", register) as server:
        link = StepSender(server.address, "pipeline", slots=4)
        carrying = asyncio.create_task(link.run())
        yield link, sink
        carrying.cancel()


async def test_steps_arrive_whole_even_past_the_message_limit(link_and_sink):
    link, sink = link_and_sink
    large = step(1, Lane.LONG, 0, MAX_MESSAGE_BYTES // (4 * WIDTH) + 1)
    commands = Step(2, Lane.SHORT, commands=(Free(9), Copy(0, 2**40, 7)))
    link.send(large, activations(large))
    link.send(commands)
    arrived, x = await sink.arrived.get()
    assert arrived == large
    assert np.array_equal(x, activations(large))
    assert await sink.arrived.get() == (commands, None)


async def test_a_small_step_passes_a_large_one_on_the_wire_unless_they_share_a_slot(link_and_sink):
    link, sink = link_and_sink
    large = step(1, Lane.LONG, 0, 16384)
    link.send(large, activations(large))
    await sink.first_frame.wait()
    for small in (step(2, Lane.DECODE, 0, 1), step(3, Lane.DECODE, 1, 1)):
        link.send(small, activations(small))
    assert [(await sink.arrived.get())[0].id for _ in range(3)] == [3, 1, 2]


async def test_keepalive_pings_do_not_end_a_long_silent_call():
    class Silent(worker_pb2_grpc.WorkerServicer):
        async def Describe(self, request, context):
            await asyncio.sleep(4.5 * KEEPALIVE_MS / 1e3)  # the third unwelcome ping ends a call
            return worker_pb2.DescribeResponse(inventory={"version": 1})

    def register(server):
        worker_pb2_grpc.add_WorkerServicer_to_server(Silent(), server)

    async with (
        Server(Address("127.0.0.1", 0), "evener.v1.Worker", register) as server,
        connect(server.address) as channel,
    ):
        reply = await worker_pb2_grpc.WorkerStub(channel).Describe(worker_pb2.DescribeRequest())
    assert reply.inventory.version == 1
