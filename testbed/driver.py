"""Drive workers with steps of token ids, which needs no tokenizer, and keep every report."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Sampling, Step, StepReport
from evener.planning.inventory import Inventory
from evener.rpc.address import Address
from evener.rpc.client import connect, remote_errors
from evener.rpc.convert import from_message
from evener.v1 import worker_pb2, worker_pb2_grpc
from gateway.cluster.pipeline import Pipeline


async def describe(worker: str, **served: str) -> Inventory:
    """Return the inventory of the worker at this address. `served` fills the request's fields."""
    request = worker_pb2.DescribeRequest(**served)
    async with connect(Address.parse(worker)) as channel:
        with remote_errors(worker):
            reply = await worker_pb2_grpc.WorkerStub(channel).Describe(request)
    return from_message(reply.inventory, Inventory)


class Driver:
    def __init__(self, stages: Sequence[tuple[Address, StageSpec]]) -> None:
        """Start loading each stage on the worker at its address. `ready` is set once all have."""
        self._pipeline, self._stage_count = Pipeline(stages), len(stages)
        self._ids = itertools.count(1)
        self._reports = defaultdict[int, dict[int, StepReport]](dict)
        self._finished = defaultdict[int, asyncio.Event](asyncio.Event)
        self.ready = asyncio.Event()
        self.holding = asyncio.create_task(self._pipeline.run(self.ready.set, self._on_report))

    async def step(self, slot: int, position: int, tokens: Sequence[int]) -> list[StepReport]:
        """Run these tokens as one step, and return each stage's report in order.

        The last report has the likeliest next token.
        """
        lane = Lane.DECODE if len(tokens) == 1 else Lane.LONG
        step = Step(next(self._ids), lane, (Row(slot, position, tokens, Sampling()),))
        self._pipeline.send(step)
        await self.wait_for(self._finished[step.id])
        return [report for _, report in sorted(self._reports.pop(step.id).items())]

    async def wait_for(self, event: asyncio.Event) -> None:
        """Wait until `event` is set, or raise the pipeline's error if that fails first."""
        waiting = asyncio.create_task(event.wait())
        await asyncio.wait([waiting, self.holding], return_when=asyncio.FIRST_COMPLETED)
        if waiting.cancel():
            self.holding.result()

    def _on_report(self, stage: int, report: StepReport) -> None:
        self._reports[report.step_id][stage] = report
        if len(self._reports[report.step_id]) == self._stage_count:
            self._finished[report.step_id].set()


@contextlib.asynccontextmanager
async def driving(workers: Sequence[str], specs: Sequence[StageSpec]) -> AsyncIterator[Driver]:
    """Load each spec on its worker, chained in order, and yield a driver once all are ready."""
    chain = zip(workers, specs, [*workers[1:], ""], strict=True)
    linked = functools.partial(dataclasses.replace, first_worker=workers[0])
    driver = Driver([(Address.parse(at), linked(spec, next_worker=to)) for at, spec, to in chain])
    try:
        await driver.wait_for(driver.ready)
        yield driver
    finally:
        driver.holding.cancel()
        await asyncio.gather(driver.holding, return_exceptions=True)
