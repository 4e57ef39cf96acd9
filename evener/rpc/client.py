"""Call another service over a channel that presents credentials, and raise its errors as ours."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, cast

import grpc

from evener import errors
from evener.logs import current_request_id
from evener.rpc.address import Address
from evener.rpc.auth import OPEN, Credentials, read_pem
from evener.rpc.transport import COMMON_OPTIONS, KEEPALIVE_TIMEOUT_MS, REQUEST_ID_KEY, STATUS_CODES

Metadata = Sequence[tuple[str, str]]

_CHANNEL_OPTIONS = [
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
    # Despite its name, how long connecting may take: a frozen peer's kernel still accepts.
    ("grpc.min_reconnect_backoff_ms", KEEPALIVE_TIMEOUT_MS),
    ("grpc.enable_http_proxy", 0),
]


def connect(address: Address, credentials: Credentials = OPEN) -> grpc.aio.Channel:
    """Open a channel whose every call presents `credentials`."""
    options = COMMON_OPTIONS + _CHANNEL_OPTIONS
    if trusted := credentials.ca or credentials.cert:
        # Read for each channel, so that a renewed certificate is used without a restart.
        files = map(read_pem, (trusted, credentials.key, credentials.cert))
        tls = grpc.ssl_channel_credentials(*files)
        channel = grpc.aio.secure_channel(str(address), tls, options)
    else:
        channel = grpc.aio.insecure_channel(str(address), options)
    if credentials.token:
        return cast(grpc.aio.Channel, _BearerChannel(channel, credentials.token))
    return channel


def call_metadata() -> Metadata:
    """Return the metadata that carries the current request's id into an outgoing call."""
    request_id = current_request_id()
    return [(REQUEST_ID_KEY, request_id)] if request_id else []


@contextlib.contextmanager
def remote_errors(peer: str) -> Iterator[None]:
    """Turn a failed gRPC call in the block into the Evener error that its status stands for.

    `peer` names the other service in messages, as in "The worker at HOST:PORT".
    """
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.UNKNOWN:  # a bug there, which waiting will not cure
            raise errors.EvenerError(f"{peer} failed: {error.details()}") from None
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            raise errors.CredentialError(
                f"{peer} refused the cluster token. Give every service the same --cluster-token."
            ) from None
        kind = next((kind for kind, code in STATUS_CODES.items() if code == error.code()), None)
        if kind in (None, errors.EvenerError):
            raise errors.UnavailableError(f"{peer} is unavailable: {error.details()}") from None
        if kind is errors.DeviceError:
            raise kind(f"{peer} cannot serve. {error.details()}") from None
        raise kind(error.details()) from None


class _BearerChannel:
    """This channel adds the token to the metadata of every call.

    gRPC sends call credentials over TLS only, and a client interceptor puts a queue and a task in
    the path of each streamed message.
    """

    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self._channel = channel
        self._authorization = ("authorization", f"Bearer {token}")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._channel, name)

    def unary_unary(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._with_token(self._channel.unary_unary(*args, **kwargs))

    def unary_stream(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._with_token(self._channel.unary_stream(*args, **kwargs))

    def stream_unary(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._with_token(self._channel.stream_unary(*args, **kwargs))

    def stream_stream(self, *args: Any, **kwargs: Any) -> Callable[..., Any]:
        return self._with_token(self._channel.stream_stream(*args, **kwargs))

    def _with_token(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*request: Any, metadata: Metadata = (), **options: Any) -> Any:
            return method(*request, metadata=(*metadata, self._authorization), **options)

        return call
