"""A real worker refuses every malformed frame, and its stage serves on as if none had come."""

import asyncio
import contextlib
import itertools
import random
import threading

import grpc
import numpy as np

from evener.pipeline import wire
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Copy, Free, Lane, Row, Sampling, Step
from evener.planning.conversation_memory import MAX_PARKED
from evener.rpc.address import Address
from evener.rpc.client import connect
from evener.rpc.convert import to_message
from evener.v1 import step_pb2, worker_pb2, worker_pb2_grpc
from worker_svc.model_runner import ModelRunner
from worker_svc.service import worker_server

WIDTH, CHUNK, CONTEXT, VOCABULARY, STEPS = 64, 2048, 4096, 258, 64 + 4 * 3
WITNESS = 2  # the slot that no test's frame is meant for


class Worker:
    """Holds the last stage of a hybrid model."""

    def __init__(self, stub, call):
        self._stub, self._call, self.ids = stub, call, itertools.count(1)

    def frames(self, *rows, commands=(), lane=Lane.LONG):
        step = Step(next(self.ids), lane, rows, commands)
        x = np.random.default_rng(0).random((step.tokens, WIDTH), np.float32)
        return list(wire.frames("test", step, x if step.tokens else None))

    async def refusal(self, frames):
        """Why the frames were refused, if they were."""
        try:
            await self._stub.Feed(iter(frames))
        except grpc.aio.AioRpcError as error:
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT, error
            return error.details()
        return ""

    async def run(self, *rows, **others):
        frames = self.frames(*rows, **others)
        assert not await self.refusal(frames)
        return list((await self.report(frames[0].step_id)).sampled)

    async def report(self, step_id):
        while True:
            for report in (await self._call.read()).reports.reports:
                if report.step_id == step_id:
                    return report

    async def witness(self):
        """Goes back to a snapshot and draws from there."""
        return await self.run(Row(WITNESS, 8, [3], Sampling(top_logprobs=3), snapshots=(8,)))


@contextlib.asynccontextmanager
async def holding(model):
    spec = StageSpec("test", str(model.path), "none", 1, 4, 3, CONTEXT, "f32", "", 0, CHUNK, spec=2)
    async with (
        worker_server(Address("127.0.0.1", 0), 1) as server,
        connect(server.address) as channel,
        asyncio.timeout(120),
    ):
        stub = worker_pb2_grpc.WorkerStub(channel)
        call = stub.RunStage(to_message(spec, worker_pb2.StageSpec))
        assert (await call.read()).HasField("loaded")
        worker = Worker(stub, call)
        await worker.run(Row(0, 0, [1] * 8), Row(WITNESS, 0, [2] * 8, snapshots=(8,)))
        before = await worker.witness()
        yield worker
        assert await worker.witness() == before
        call.cancel()


def malformed(worker):
    """Frames, each with a part of the reason that they must be refused for."""
    of, greedy = worker.frames, Sampling()

    def spoilt(spoil, tokens=1):
        frames = of(Row(0, 8, [1] * tokens, greedy))
        spoil(frames[0])
        return frames

    def merged(tokens=1, **fields):
        return spoilt(lambda frame: frame.MergeFrom(step_pb2.Frame(**fields)), tokens)

    def sampled(**fields):
        sampling = step_pb2.Sampling(**fields)
        return spoilt(lambda frame: frame.step.rows[0].sampling.MergeFrom(sampling))

    def large():
        return of(Row(0, 8, [1] * CHUNK))

    yield merged(pipeline_id="other"), "no stage of pipeline"
    yield spoilt(lambda frame: frame.ClearField("step")), "first frame"
    yield spoilt(lambda frame: frame.step.ClearField("lane")), "no lane"
    yield spoilt(lambda frame: frame.layout.shape.append(2)), "shape [1, 64]"
    yield merged(layout={"dtype": "float64"}), "float32"
    yield merged(data=bytes(4 * WIDTH + 4)), "260 bytes in a frame, and may have 256"
    yield merged(CHUNK, data=bytes(wire.FRAME_BYTES + 4)), "may have 262,144"
    yield merged(data=bytes(3)), "whole"
    yield merged(data=np.full(WIDTH, np.nan, np.float32).tobytes()), "finite"
    yield large()[:1] * 2, "begun already"
    yield [large()[0] for _ in range(STEPS + 1)], "half sent"

    yield of(Row(0, 8, [1] * (CHUNK + 1))), "2,049 tokens"
    yield of(Row(0, 8, [1] * 4), lane=Lane.DECODE), "3 drafts"
    yield of(*(Row(slot, 0, [1]) for slot in range(257))), "257 rows"
    yield of(Row(0, 8, [1]), Row(0, 9, [1])), "two rows"
    yield of(Row(0, 8, [])), "0 tokens"
    yield of(Row(3, 0, [1])), "3 slots"
    yield of(Row(0, CONTEXT, [1])), "4096 tokens"
    yield of(Row(0, 8, [VOCABULARY])), "Token 258"
    yield of(Row(0, 9, [1])), "does not hold 9"
    yield of(Row(0, 5, [1])), "no recurrent state at token 5"
    yield of(Row(0, 8, [1], snapshots=(4,))), "token 4 to keep"
    yield of(Row(0, 8, [1, 2], snapshots=(10,)), lane=Lane.DECODE), "token 10 to keep"
    yield of(Row(0, 8, [1], snapshots=(9,) * 9)), "9 snapshots"

    yield sampled(temperature=np.nan), "temperature"
    yield sampled(repetition_penalty=-1), "repetition_penalty"
    yield sampled(logit_bias=dict.fromkeys(range(2049), 1)), "2,049 logit biases"
    yield of(Row(0, 8, [1], greedy, mask=bytes(32) + b"\xfc")), "allows none"
    yield of(Row(0, 8, [1], greedy, mask=b"\xff" * 2**17)), "bytes in a mask"
    yield of(Row(0, 8, [1, 2], greedy, mask=b"\xff"), lane=Lane.DECODE), "for each draft"
    masked = Row(0, 8, [1, 2], greedy, mask=b"\xff", draft_masks=(b"\0",))
    yield of(masked, lane=Lane.DECODE), "allows none"
    yield of(Row(0, 8, [1], greedy, budget=4)), "belongs on a decode step"
    yield of(Row(0, 8, [1], greedy, budget=CONTEXT), lane=Lane.DECODE), "end within 4096"
    yield of(Row(0, 8, [1], greedy, budget=4), Row(1, 0, [1], greedy), lane=Lane.DECODE), "of 0"

    yield of(commands=(Free(9),) * 513), "513 commands"
    yield of(commands=(Free(9),)), "Nothing is parked"
    yield of(commands=(Free(WITNESS),)), "Nothing is parked"
    yield of(commands=(Copy(9, WITNESS, 1),)), "KV handle 9 does not hold"
    yield of(commands=(Copy(0, 0, 8),)), "two KV handles"
    yield of(commands=(Copy(0, 9, 8), Copy(0, 9, 8))), "taken"
    yield of(commands=[Copy(0, 9 + n, 8) for n in range(MAX_PARKED + 1)]), "parked already"
    # Nothing of a step is done unless all of it can be.
    yield of(Row(0, 9, [1]), commands=(Copy(0, WITNESS, 8),)), "does not hold 9"


async def test_each_kind_of_malformed_frame_is_refused_with_its_reason(tiny):
    async with holding(tiny("qwen3_next")) as worker:
        for frames, reason in malformed(worker):
            assert reason in await worker.refusal(frames)
        assert await worker.run(Row(0, 8, [1], Sampling()))


async def test_a_busy_stage_takes_a_bounded_number_of_steps_and_no_id_twice(tiny, monkeypatch):
    go_on, compute = threading.Event(), ModelRunner.compute

    def held_up(*arguments):
        go_on.wait(60)
        return (yield from compute(*arguments))

    async with holding(tiny("qwen3_next")) as worker:
        monkeypatch.setattr(ModelRunner, "compute", held_up)
        steps = [worker.frames(Row(0, 8 + index, [1]))[0] for index in range(STEPS + 1)]
        assert "has that id" in await worker.refusal([steps[0], steps[0]])
        assert f"{STEPS} steps are unfinished" in await worker.refusal(steps[1:])
        go_on.set()
        await worker.report(steps[-2].step_id)
        assert not await worker.refusal(steps[-1:])


def random_step(worker, rng):
    """Near enough to a good one that many are taken, and later ones meet what those left."""

    def handle():
        return rng.choice([0, 1, 1, 3, 4])

    def row(slot):
        position, count = rng.choice([0, 0, 1, 1, 2, 3]), rng.choice([1, 1, 2, 3])
        sampling = Sampling(1, 0.9, 3, 1, 0.1, 1, 1, 2, ((999, 1),), top_logprobs=2)
        return Row(
            slot,
            position,
            rng.choices(range(VOCABULARY + 2), k=count),
            rng.choice([None, sampling]),
            snapshots=rng.choice([(), (), (position,), (position + count,)]),
            output_start=rng.choice([0, 1, 2**32 - 1]),
            mask=rng.randbytes(rng.choice([0, 0, 0, 0, 1, 40])),
        )

    commands = [Copy(handle(), handle(), rng.randint(0, 3)), Free(handle())]
    frames = worker.frames(
        *map(row, rng.sample([0, 1], k=rng.choice([0, 1, 1, 2]))),
        commands=rng.choice([[], [], commands[:1], commands[:1], commands[1:]]),
        lane=rng.choice([Lane.DECODE, Lane.DECODE, Lane.LONG]),
    )
    if rng.random() < 0.2:  # mostly finite, and often so large that the layers overflow
        frames[0].data = rng.randbytes(len(frames[0].data))
    return frames


async def test_whatever_a_worker_takes_of_random_steps_it_can_run(tiny):
    rng = random.Random(0)
    async with holding(tiny("qwen3_next")) as worker:
        refusals = []
        for index in range(600):
            refusals.append(await worker.refusal(random_step(worker, rng)))
            if index % 50 == 0:
                await worker.witness()
    assert 100 < sum(map(bool, refusals)) < 500
