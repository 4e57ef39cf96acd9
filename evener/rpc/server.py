"""Serve gRPC with authentication, health checks and reflection, and send errors as status codes."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evener import errors
from evener.logs import bind_request_id
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials, authorization_value, read_pem
from evener.rpc.transport import (
    COMMON_OPTIONS,
    KEEPALIVE_MS,
    MAX_MESSAGE_BYTES,
    REQUEST_ID_KEY,
    STATUS_CODES,
)

Context = grpc.aio.ServicerContext[Any, Any]

_SERVER_OPTIONS = [
    # A server otherwise hangs up on a client that pings through a long, silent call.
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    # Two services could otherwise share a port without either noticing.
    ("grpc.so_reuseport", 0),
]
# By whether the request and the response are streams.
_CALL_KINDS = {
    (False, False): "unary_unary",
    (False, True): "unary_stream",
    (True, False): "stream_unary",
    (True, True): "stream_stream",
}


class Server:
    """This context manager serves one Evener service, with health checking and reflection."""

    def __init__(
        self,
        address: Address,
        service: str,
        register: Callable[[grpc.aio.Server], None],
        credentials: Credentials = OPEN,
        serving: bool = True,
        others: Sequence[str] = (),
        max_message_bytes: int = MAX_MESSAGE_BYTES,
    ) -> None:
        """Bind the address, for the gRPC service whose full name is `service`.

        `register` adds the servicers, and `others` names any further services among them, for
        reflection. `serving` is the health that `service` reports at the start.
        """
        # gRPC's own report of a failed bind is noisy and gives no reason.
        address.listen().close()
        self._service = service
        self._serving = serving
        self._health = health.aio.HealthServicer()
        options = dict(COMMON_OPTIONS + _SERVER_OPTIONS)
        options["grpc.max_receive_message_length"] = max_message_bytes
        self._server = grpc.aio.server(
            interceptors=[_AuthInterceptor(credentials)], options=list(options.items())
        )
        register(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [service, *others, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        key, cert, ca = map(read_pem, (credentials.key, credentials.cert, credentials.ca))
        if key and cert:
            tls = grpc.ssl_server_credentials([(key, cert)], ca, require_client_auth=bool(ca))
            port = self._server.add_secure_port(str(address), tls)
        else:
            port = self._server.add_insecure_port(str(address))
        self.address = Address(address.host, port)

    async def __aenter__(self) -> "Server":
        await self.set_serving(self._serving)
        await self._server.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.stop(grace=0.2)

    def set_serving(self, serving: bool) -> asyncio.Task[None]:
        """Set the health that this service reports, and return the task that applies it.

        gRPC's overall health, under the empty name, stays SERVING while the process lives.
        """
        status = health_pb2.HealthCheckResponse
        update = self._health.set(self._service, status.SERVING if serving else status.NOT_SERVING)
        return asyncio.create_task(update)


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Anyone may check health, and only holders of the token may do anything else."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        """Return the call's handler, or one that refuses it if its bearer token is not accepted.

        Health checks need no token.
        """
        if handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(handler_call_details)
        metadata = {key: str(value) for key, value in handler_call_details.invocation_metadata}
        token = authorization_value(metadata.get("authorization"), "bearer")
        if not self._credentials.accepts(token):
            # This kind fits every method, and ends the call before any message is read.
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await continuation(handler_call_details)
        return _scoped(handler, metadata.get(REQUEST_ID_KEY)) if handler else None


@contextlib.asynccontextmanager
async def _call_scope(context: Context, request_id: object) -> AsyncIterator[None]:
    """Bind the request id for logs, and turn the block's known errors into gRPC status codes."""
    bind_request_id(request_id)
    try:
        yield
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is malformed.")
    except errors.EvenerError as error:
        code = next(code for kind, code in STATUS_CODES.items() if isinstance(error, kind))
        await context.abort(code, errors.brief(error))


def _scoped(handler: Any, request_id: object) -> Any:
    """Wrap a handler to bind the call's request id, and turn Evener's errors into status codes."""
    kind = _CALL_KINDS[handler.request_streaming, handler.response_streaming]
    method = getattr(handler, kind)
    parse = None
    if not handler.request_streaming:
        # Parse the request inside the scope, so that a malformed one is INVALID_ARGUMENT.
        parse = handler.request_deserializer
        handler = handler._replace(request_deserializer=None)

    def start(request: Any, context: Context) -> Any:
        return method(parse(request) if parse else request, context)

    async def unary(request: Any, context: Context) -> Any:
        async with _call_scope(context, request_id):
            return await start(request, context)

    async def stream(request: Any, context: Context) -> None:
        async with (
            _call_scope(context, request_id),
            contextlib.aclosing(start(request, context)) as replies,
        ):
            async for reply in replies:
                await context.write(reply)

    return handler._replace(**{kind: stream if inspect.isasyncgenfunction(method) else unary})


async def _refuse(_: Any, context: Context) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "The key or token is missing or wrong. Send the metadata 'authorization: Bearer KEY'.",
    )
