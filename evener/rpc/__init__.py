"""gRPC set-up that every service shares: options, credentials, health, reflection and errors."""

import asyncio
import contextlib
import inspect
import re
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc
import structlog
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from evener import errors
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials, authorization_value

REQUEST_ID_KEY = "x-request-id"
MAX_MESSAGE_BYTES = 32 * 2**20
# A frozen peer is noticed within their sum. gRPC's own threads answer pings, so a busy one is not.
KEEPALIVE_MS = 2_000
KEEPALIVE_TIMEOUT_MS = 7_000

Context = grpc.aio.ServicerContext[Any, Any]

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_TIMEOUT_MS),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    # A server otherwise hangs up on a client that pings through a long, silent call.
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    # Two services could otherwise share a port without either noticing.
    ("grpc.so_reuseport", 0),
]
_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, how long connecting may take: a frozen peer's kernel still accepts.
    ("grpc.min_reconnect_backoff_ms", KEEPALIVE_TIMEOUT_MS),
    ("grpc.enable_http_proxy", 0),
]
_CALL_KINDS = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")
_CODES: dict[type[errors.EvenerError], grpc.StatusCode] = {
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.CredentialError: grpc.StatusCode.UNAUTHENTICATED,
    errors.DeniedError: grpc.StatusCode.PERMISSION_DENIED,
    errors.NoRoomError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.BusyError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.EvenerError: grpc.StatusCode.UNAVAILABLE,
}


def connect(address: Address, credentials: Credentials = OPEN) -> grpc.aio.Channel:
    """A channel whose every call presents `credentials`."""
    options = _OPTIONS + _CHANNEL_OPTIONS
    if trusted := credentials.ca or credentials.cert:
        tls = grpc.ssl_channel_credentials(*map(_pem, (trusted, credentials.key, credentials.cert)))
        channel = grpc.aio.secure_channel(str(address), tls, options)
    else:
        channel = grpc.aio.insecure_channel(str(address), options)
    if credentials.token:
        # Not by an interceptor, which puts a queue and a task in the way of each streamed message.
        for kind in _CALL_KINDS:
            setattr(channel, kind, _presenting(credentials.token, getattr(channel, kind)))
    return channel


def _presenting(token: str, make_method: Callable[..., Any]) -> Callable[..., Any]:
    def make(*arguments: Any, **options: Any) -> Callable[..., Any]:
        method = make_method(*arguments, **options)

        def call(*request: Any, metadata: Sequence[tuple[str, str]] = (), **others: Any) -> Any:
            signed = (*metadata, ("authorization", f"Bearer {token}"))
            return method(*request, metadata=signed, **others)

        return call

    return make


def _pem(path: Path | None) -> bytes | None:
    """Read for each connection, so that a caller takes up a renewed certificate."""
    try:
        return path.read_bytes() if path else None
    except OSError as error:
        raise errors.InputError(f"Cannot read {path}: {error.strerror}.") from None


def new_request_id() -> str:
    return uuid.uuid4().hex[:16]


def bind_request_id(offered: object) -> str:
    """Name this request in the logs: by the caller's id if that is plain, or else by a new one."""
    is_plain = isinstance(offered, str) and re.fullmatch(r"[\w.:-]{1,64}", offered, re.ASCII)
    request_id = str(offered) if is_plain else new_request_id()
    structlog.contextvars.bind_contextvars(request_id=request_id)
    return request_id


def current_request_id() -> str | None:
    return structlog.contextvars.get_contextvars().get("request_id")


def call_metadata() -> Sequence[tuple[str, str]]:
    """Metadata that carries the current request's id into an outgoing call."""
    request_id = current_request_id()
    return [(REQUEST_ID_KEY, request_id)] if request_id else []


@contextlib.contextmanager
def remote_errors(peer: str) -> Iterator[None]:
    """Raise a failed call's status as the error that the other service raised."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.UNKNOWN:  # a bug there, which waiting will not cure
            raise errors.EvenerError(f"{peer} failed: {error.details()}") from None
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise errors.CredentialError(
                f"{peer} refused the cluster token. Give every service the same --cluster-token."
            ) from None
        kind = next((kind for kind, code in _CODES.items() if code == error.code()), None)
        if kind in (None, errors.EvenerError):
            raise errors.UnavailableError(f"{peer} is unavailable: {error.details()}") from None
        raise kind(error.details()) from None


@contextlib.asynccontextmanager
async def _call_scope(context: Context, request_id: object) -> AsyncIterator[None]:
    bind_request_id(request_id)
    try:
        yield
    except DecodeError:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is malformed.")
    except errors.EvenerError as error:
        code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
        await context.abort(code, str(error))


def _scoped(handler: Any, request_id: object) -> Any:
    """Binds the call's request id, and turns Evener's errors into status codes."""
    kind = _CALL_KINDS[2 * handler.request_streaming + handler.response_streaming]
    method, parse = getattr(handler, kind), None
    if not handler.request_streaming:  # gRPC would parse it before the scope is open
        handler, parse = handler._replace(request_deserializer=None), handler.request_deserializer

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


class _Door(grpc.aio.ServerInterceptor):
    """Lets anyone check health, and only holders of the token do anything else."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        if handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            return await continuation(handler_call_details)
        metadata = {key: str(value) for key, value in handler_call_details.invocation_metadata}
        token = authorization_value(metadata.get("authorization"), "bearer")
        if not self._credentials.accepts(token):
            # This kind fits every method, and ends the call before any message is read.
            return grpc.stream_stream_rpc_method_handler(_refuse)
        handler = await continuation(handler_call_details)
        return handler and _scoped(handler, metadata.get(REQUEST_ID_KEY))


class Server:
    """One Evener service with standard health checking and reflection, as a context manager."""

    def __init__(
        self,
        address: Address,
        service: str,
        register: Callable[[grpc.aio.Server], None],
        credentials: Credentials = OPEN,
        serving: bool = True,
    ) -> None:
        # gRPC's own report of a failed bind is noisy and gives no reason.
        address.listen().close()
        self._service, self._serving = service, serving
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            interceptors=[_Door(credentials)], options=_OPTIONS + _SERVER_OPTIONS
        )
        register(self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [service, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)
        key, cert, ca = map(_pem, (credentials.key, credentials.cert, credentials.ca))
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
        """Set the named service's health. The empty name stays healthy while the process lives."""
        status = health_pb2.HealthCheckResponse
        update = self._health.set(self._service, status.SERVING if serving else status.NOT_SERVING)
        return asyncio.create_task(update)
