"""Run a gateway's engine over real gRPC services in this process, which come and go."""

import asyncio
import dataclasses

from evener.planning.plan import PlanOptions
from evener.rpc.address import Address
from gateway.engine.engine import Engine
from gateway.engine.input_processor import GenerateRequest
from gateway.scheduler.scheduler import Policy
from gateway.settings import Intervals, Settings
from planner_svc.service import planner_server
from testbed.servers import free_port

# Its draws depend on their positions, and its penalty on where the prompt ends.
LONG = GenerateRequest([5, 6, 7], 80, 1, top_k=4, seed=1, ignore_eos=True, frequency_penalty=0.5)
SHORT = dataclasses.replace(LONG, max_tokens=2)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Site:
    """Services by name, each of which keeps its address when it is started again."""

    def __init__(self, model, workers):
        """Take the model's path, and the `LocalWorkers` that makes each worker's server."""
        self.model, self.workers, self.addresses = str(model), workers, {}
        self.memory_gib = None  # of each worker's emulated card, if they are to have one
        self._servers, self.running = {}, None

    def address(self, name):
        """Return the address of the service of this name, which gets a free port at first use."""
        return self.addresses.setdefault(name, Address("127.0.0.1", free_port()))

    async def start(self, *names):
        """Start the services of these names. Any name but "planner" is a worker's."""
        for name in names:
            if name == "planner":
                server = planner_server(self.address(name))
            else:
                server = self.workers.server(self.address(name), self.memory_gib)
            self._servers[name] = await server.__aenter__()

    async def stop(self, name):
        await self._servers.pop(name).__aexit__()

    async def drain(self, name):
        await self._servers[name].drain()
        await self.stop(name)

    def open(
        self,
        *workers,
        rejoin_s=60,
        drain_s=0,
        backoff_s=Intervals.backoff_s,
        rebalances=False,
        turn_s=Intervals.turn_s,
        **options,
    ):
        """Start a gateway's engine over the workers of these names, and return it at once.

        `rejoin_s`, `drain_s` and `rebalances` are fields of the gateway's `Settings`, `backoff_s`
        and `turn_s` of its `Intervals`, and `options` of its `PlanOptions`.
        """
        sizes = {"slots": 2, "context": 256, "chunk": 32, "kv": "f32", "use_all_devices": True}
        settings = Settings(
            model=self.model,
            planner=self.address("planner"),
            workers=tuple(map(self.address, workers)),
            quantize="none",
            options=PlanOptions(**sizes | options),
            policy=Policy(max_queue=1, max_drafts=options.get("spec", 0)),
            rejoin_s=rejoin_s,
            drain_s=drain_s,
            rebalances=rebalances,
            intervals=Intervals(
                refused_worker_retry_s=0.1,
                replan_s=0.1,
                review_s=0.05 if rebalances else 20,
                backoff_s=backoff_s,
                turn_s=turn_s,
            ),
        )
        self.engine = Engine(settings)
        self.running = asyncio.create_task(self.engine.run())
        return self.engine

    async def serve(self, *workers, **settings):
        """Start the planner, these workers and an engine. Return the engine once it is ready."""
        await self.start("planner", *workers)
        self.open(*workers, **settings)
        await self.until(lambda status: status.ready)
        return self.engine

    async def until(self, condition):
        """Wait until `condition(status)` holds for the engine, and fail if the engine ends."""
        await until(lambda: self.running.done() or condition(self.engine.status()))
        assert not self.running.done(), self.running.exception()

    async def until_serving_on(self, *devices):
        await self.until(lambda status: {stage.device for stage in status.stages} == set(devices))

    async def reply(self, request=LONG):
        """Run a request to its end, and return the reply's text and its number of tokens."""
        async with asyncio.timeout(60):
            parts, finish = await (await self.engine.generate(request)).whole()
        return "".join(part.text for part in parts), finish.completion_tokens

    async def replying(self):
        """Start a long reply, and return its task once a few tokens have been decoded."""
        task = asyncio.create_task(self.reply())
        await self.until(lambda s: any(x.state == "decoding" and x.tokens > 5 for x in s.slots))
        return task

    async def close(self):
        if self.running:
            self.running.cancel()
            await asyncio.wait([self.running])
        for name in list(self._servers):
            await self.stop(name)
