"""In a router's gRPC API, each call waits for its model, and then goes to that engine."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from evener.rpc.convert import to_message
from evener.rpc.server import Context
from evener.v1 import gateway_pb2, planner_pb2, status_pb2
from gateway.api.grpc import Servicer, status_interval_s
from gateway.router.router import Router


class RouterServicer:
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(
        self, request: gateway_pb2.GenerateRequest, context: Context
    ) -> AsyncIterator[gateway_pb2.GenerateResponse]:
        """Wait until the model that the request names is loaded, and stream its engine's reply."""
        async with (
            self._router.use(self._router.find(request.model)) as instance,
            contextlib.aclosing(Servicer(instance.engine).Generate(request, context)) as replies,
        ):
            async for reply in replies:
                yield reply

    async def WatchStatus(
        self, request: gateway_pb2.WatchStatusRequest, context: Context
    ) -> AsyncIterator[status_pb2.Status]:
        while True:
            yield to_message(self._router.status(), status_pb2.Status)
            await asyncio.sleep(status_interval_s(request))

    async def Plan(
        self, request: planner_pb2.PlanRequest, context: Context
    ) -> planner_pb2.PlanResponse:
        """Rank plans for the model that was loaded last, which is loaded again if need be."""
        async with self._router.use(self._router.latest) as instance:
            return await Servicer(instance.engine).Plan(request, context)

    async def ApplyPlan(
        self, request: planner_pb2.PlanRequest, context: Context
    ) -> planner_pb2.PlanResponse:
        """Move the model that was loaded last to the request's best plan, loading it if need be."""
        async with self._router.use(self._router.latest) as instance:
            return await Servicer(instance.engine).ApplyPlan(request, context)
