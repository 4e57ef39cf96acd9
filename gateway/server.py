"""Runs a gateway: its engine, its REST routes and its gRPC service."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn

import structlog

from evener.rpc.address import Address
from evener.rpc.server import Server
from gateway.api.app import create_app, http_server
from gateway.api.grpc import gateway_server
from gateway.engine.engine import Engine
from gateway.settings import Settings

_OWN_FILES = 64  # about what a gateway has open for itself and for the clients in its slots

log = structlog.get_logger()


@dataclass(frozen=True)
class Gateway:
    rest: Address
    grpc: Address
    running: asyncio.Task[NoReturn]  # ends only by raising what keeps the gateway from serving
    drain: Callable[[], Awaitable[None]]


@contextlib.asynccontextmanager
async def open_gateway(settings: Settings, rest: Address, grpc: Address) -> AsyncIterator[Gateway]:
    """Listen at once, and load the model in the background."""
    _check_open_file_limit(settings)
    engine = Engine(settings)
    rest_server = http_server(create_app(engine), settings.clients)
    with rest.listen() as listener:
        rest = Address(rest.host, listener.getsockname()[1])
        async with gateway_server(grpc, engine) as grpc_server:
            answering = asyncio.create_task(rest_server.serve([listener]))
            running = asyncio.create_task(engine.run())
            reporting = asyncio.create_task(_report_health(engine, grpc_server))
            try:
                yield Gateway(rest, grpc_server.address, running, engine.drain)
            finally:
                running.cancel()
                reporting.cancel()
                grpc_server.set_serving(False)
                rest_server.should_exit = True
                await asyncio.wait((running, reporting, answering))


async def _report_health(engine: Engine, server: Server) -> None:
    async for is_ready in engine.watch_readiness():
        await server.set_serving(is_ready)


def _check_open_file_limit(settings: Settings) -> None:
    """The event loop drops, without a word, a connection that it has no descriptor for."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OWN_FILES + settings.policy.max_queue
    if limit < needed:
        log.warning(
            f"only {limit} files may be open, and --max-queue needs {needed}, so "
            "some clients will be cut off; raise `ulimit -n` or LimitNOFILE"
        )
