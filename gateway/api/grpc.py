"""Serve `evener.v1.Gateway` over gRPC, and `evener.v1.Planner` beside it."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message as ProtoMessage
from pydantic_core import from_json

from evener.errors import InputError
from evener.planning.plan import PlanRequest
from evener.rpc.address import Address
from evener.rpc.auth import Credentials, authorization_value
from evener.rpc.convert import to_message
from evener.rpc.server import Context, Server
from evener.v1 import gateway_pb2, gateway_pb2_grpc, planner_pb2, planner_pb2_grpc, status_pb2
from gateway.api.grpc_history import take_messages
from gateway.api.limits import MAX_EXPANSION, MAX_GRPC_BYTES, MessageSize, release_memory
from gateway.api.plan_body import plan_request_from_json
from gateway.engine.callers import current_caller, serving_caller
from gateway.engine.engine import Engine
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Chat, Json, Message, Tool, check_embedded_json
from gateway.text.reply import Call, Delta, Finish

_MIN_INTERVAL_MS = 50


def server_of(address: Address, servicer: object, clients: Credentials) -> Server:
    """Return a gRPC server of the Gateway and Planner services, at first reported as not serving.

    `servicer` is any object with the methods of `Servicer`. `clients` has the API keys and TLS
    settings that callers must meet.
    """

    def register(server: grpc.aio.Server) -> None:
        gateway_pb2_grpc.add_GatewayServicer_to_server(servicer, server)
        planner_pb2_grpc.add_PlannerServicer_to_server(servicer, server)

    return Server(
        address,
        "evener.v1.Gateway",
        register,
        clients,
        serving=False,
        others=["evener.v1.Planner"],
        max_message_bytes=MAX_GRPC_BYTES,
    )


class Servicer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def Generate(
        self, request: gateway_pb2.GenerateRequest, context: Context
    ) -> AsyncGenerator[gateway_pb2.GenerateResponse, None]:
        """Stream a reply's deltas and then its finish. Cancel it if the client leaves."""
        with self._serving(request, context):
            messages = take_messages(request, self._engine.history)
            generation = await self._engine.generate(_parse(request, messages))
            try:
                async for event in generation:
                    yield _response(event)
            finally:
                generation.cancel()

    async def WatchStatus(
        self, request: gateway_pb2.WatchStatusRequest, context: Context
    ) -> AsyncIterator[status_pb2.Status]:
        while True:
            yield to_message(self._engine.status(), status_pb2.Status)
            await asyncio.sleep(status_interval_s(request))

    async def Plan(
        self, request: planner_pb2.PlanRequest, context: Context
    ) -> planner_pb2.PlanResponse:
        """Return the planner's ranking of plans for the request, and change nothing that runs."""
        with self._serving(request, context):
            ranking = await self._engine.rank(await self._plan_request(request))
        return to_message(ranking, planner_pb2.PlanResponse)

    async def ApplyPlan(
        self, request: planner_pb2.PlanRequest, context: Context
    ) -> planner_pb2.PlanResponse:
        """Move the pipeline to the request's best plan, and return the ranking then in force."""
        with self._serving(request, context):
            ranking = await self._engine.apply(await self._plan_request(request))
        return to_message(ranking, planner_pb2.PlanResponse)

    @contextlib.contextmanager
    def _serving(self, request: ProtoMessage, context: Context) -> Iterator[None]:
        """Set `current_caller()` from the call's API key, for as long as the call is served.

        After a large request, freed memory is given back to the system.
        """
        size_bytes = request.ByteSize()
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        key = authorization_value(metadata.get("authorization"), "bearer")
        tenant = self._engine.settings.clients.tenant(key)
        with serving_caller(tenant, self._engine.memory) as caller:
            try:
                yield
            finally:
                release_memory(max(caller.memory.nbytes, MAX_EXPANSION * size_bytes))

    async def _plan_request(self, request: planner_pb2.PlanRequest) -> PlanRequest:
        """Convert a gRPC plan request, and charge its size to the caller's memory budget.

        As in `POST /v1/plan`, what the request leaves out is as the gateway was started.
        """
        size = MessageSize().with_message(request)
        current_caller().memory.add(size.parsed_bytes(request.ByteSize()))
        if request.HasField("shape") or request.HasField("profile"):
            raise InputError("A gateway takes no shape or profile. Name a preset, or no model.")
        given = MessageToDict(request, preserving_proto_field_name=True)
        body = {"inventory": given.get("inventory"), "model": given.get("preset")}
        body |= given.get("options", {})
        defaults = self._engine.serving.plan_request()
        return await asyncio.to_thread(plan_request_from_json, body, defaults)


def status_interval_s(request: gateway_pb2.WatchStatusRequest) -> float:
    """Return the time between a watcher's updates, which is a second if it names none."""
    return max(request.interval_ms or 1000, _MIN_INTERVAL_MS) / 1e3


def _parse(request: gateway_pb2.GenerateRequest, messages: list[Message]) -> GenerateRequest:
    """Convert a request, whose chat's `messages` have been converted already."""
    schemas = (tool.parameters_json for tool in request.chat.tools)
    check_embedded_json([request.schema_json, request.chat.variables_json, *schemas])
    prompt: Chat | str | Sequence[int] = list(request.token_ids.ids)
    if request.HasField("chat"):
        prompt = _chat(request.chat, messages)
    elif request.HasField("text"):
        prompt = request.text
    # Each number or boolean that is set goes to the `GenerateRequest` field of the same name.
    scalars: dict[str, Any] = {
        field.name: value for field, value in request.ListFields() if isinstance(value, int | float)
    }
    return GenerateRequest(
        prompt,
        stop=list(request.stop),
        logit_bias={token: request.logit_bias[token] for token in request.logit_bias},
        schema=_json_object(request.schema_json, "schema_json"),
        grammar=request.grammar,
        dry_sequence_breakers=list(request.dry_sequence_breakers) or None,
        cache_salt=request.cache_salt,
        **scalars,
    )


def _chat(chat: gateway_pb2.Chat, messages: list[Message]) -> Chat:
    """Convert a gRPC chat, whose `messages` have been converted already."""
    return Chat(
        messages,
        [
            Tool(
                tool.name,
                tool.description or None,
                _json_object(tool.parameters_json, "parameters_json"),
                tool.strict,
            )
            for tool in chat.tools
        ],
        chat.tool_choice or "auto",
        list(chat.allowed_tools),
        parallel_calls=chat.parallel_calls or not chat.HasField("parallel_calls"),
        thinking=chat.thinking if chat.HasField("thinking") else None,
        effort=chat.effort or None,
        variables=_json_object(chat.variables_json, "variables_json") or {},
        continues=chat.continues,
    )


def _json_object(text: str, field: str) -> Json | None:
    """Parse a JSON object, or return None for an empty text. `field` names it in an error."""
    if not text:
        return None
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"{field} is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{field} must be a JSON object.")
    return value


def _response(event: Delta | Finish) -> gateway_pb2.GenerateResponse:
    if isinstance(event, Finish):
        return gateway_pb2.GenerateResponse(finish=to_message(event, gateway_pb2.Finish))
    if isinstance(call := event.part, Call):
        part = gateway_pb2.ToolCall(id=call.id, name=call.name, arguments_json=event.text)
        return gateway_pb2.GenerateResponse(tool_call=part)
    if event.part == "reasoning":
        return gateway_pb2.GenerateResponse(reasoning=event.text)
    logprobs = [to_message(each, gateway_pb2.TokenLogprob) for each in event.logprobs]
    return gateway_pb2.GenerateResponse(text=event.text, logprobs=logprobs)
