"""The Planner gRPC service is a thin shell around `rank`."""

import asyncio
import dataclasses

from evener.errors import InputError
from evener.planning.plan import PlanRequest
from evener.presets import require_preset
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials
from evener.rpc.convert import from_message, to_message
from evener.rpc.server import Context, Server
from evener.v1 import planner_pb2, planner_pb2_grpc
from planner_svc.planner import rank


class _Planner(planner_pb2_grpc.PlannerServicer):
    async def Plan(
        self, request: planner_pb2.PlanRequest, context: Context
    ) -> planner_pb2.PlanResponse:
        ranking = await asyncio.to_thread(lambda: rank(_read(request)))
        return to_message(ranking, planner_pb2.PlanResponse)


def _read(message: planner_pb2.PlanRequest) -> PlanRequest:
    """Convert the message to a request, and look up the model's shape if it names a preset."""
    request = from_message(message, PlanRequest)
    if bool(message.preset) == message.HasField("shape"):
        raise InputError("A plan request needs either a preset or a shape, and not both.")
    if message.preset:
        shape = require_preset(message.preset, with_draft=request.options.max_drafts > 0)
        return dataclasses.replace(request, shape=shape)
    return request


def planner_server(address: Address, credentials: Credentials = OPEN) -> Server:
    return Server(
        address,
        "evener.v1.Planner",
        lambda server: planner_pb2_grpc.add_PlannerServicer_to_server(_Planner(), server),
        credentials,
    )
