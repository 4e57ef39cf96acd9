"""Run a gateway: its engine, its REST routes and its gRPC service."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import NoReturn, Protocol

import structlog
from fastapi import FastAPI

from evener.rpc.address import Address
from evener.rpc.server import Server
from gateway.api.app import create_app, http_server
from gateway.api.grpc import Servicer, server_of
from gateway.engine.engine import Engine
from gateway.router.grpc import RouterServicer
from gateway.router.rest import router_app
from gateway.router.router import Router
from gateway.settings import Settings

_OWN_FILES = 64  # about what a gateway has open for itself and for the clients in its slots

log = structlog.get_logger()


@dataclass(frozen=True)
class Gateway:
    rest: Address
    grpc: Address
    running: asyncio.Task[NoReturn]  # ends only by raising what keeps the gateway from serving
    drain: Callable[[], Awaitable[None]]


class _Served(Protocol):
    """A server runs an engine, or a router of several."""

    async def run(self) -> NoReturn: ...

    async def drain(self) -> None:
        """Refuse new requests, and give the open ones time to finish."""
        ...

    def watch_readiness(self) -> AsyncIterator[bool]:
        """Yield whether requests can be served, whenever that may have changed."""
        ...


@contextlib.asynccontextmanager
async def open_gateway(settings: Settings, rest: Address, grpc: Address) -> AsyncIterator[Gateway]:
    """Serve one model on the two addresses: listen at once, and load it in the background."""
    engine = Engine(settings)
    app = create_app(engine)
    async with _open(engine, app, Servicer(engine), settings, rest, grpc) as gateway:
        yield gateway


@contextlib.asynccontextmanager
async def open_router(router: Router, rest: Address, grpc: Address) -> AsyncIterator[Gateway]:
    """Serve a router's models: listen at once, and load each when a request asks for it."""
    app = router_app(router)
    settings = router.latest.settings
    async with _open(router, app, RouterServicer(router), settings, rest, grpc) as gateway:
        yield gateway


@contextlib.asynccontextmanager
async def _open(
    served: _Served,
    app: FastAPI,
    servicer: object,
    settings: Settings,
    rest: Address,
    grpc: Address,
) -> AsyncIterator[Gateway]:
    """Run `served` with a REST server of `app` and a gRPC server of `servicer`, until leaving.

    The result has the addresses that were bound, since a given port may be 0.
    """
    _check_open_file_limit(settings)
    rest_server = http_server(app, settings.clients)
    with rest.listen() as listener:
        rest = Address(rest.host, listener.getsockname()[1])
        async with server_of(grpc, servicer, settings.clients) as grpc_server:
            answering = asyncio.create_task(rest_server.serve([listener]))
            running = asyncio.create_task(served.run())
            reporting = asyncio.create_task(_report_health(served, grpc_server))
            try:
                yield Gateway(rest, grpc_server.address, running, served.drain)
            finally:
                running.cancel()
                reporting.cancel()
                grpc_server.set_serving(False)
                rest_server.should_exit = True
                await asyncio.wait((running, reporting, answering))


async def _report_health(served: _Served, server: Server) -> None:
    """Keep the gRPC server's health check in step with whether requests can be served."""
    async for is_ready in served.watch_readiness():
        await server.set_serving(is_ready)


def _check_open_file_limit(settings: Settings) -> None:
    """Warn of a low limit, since the event loop silently drops a connection that is over it."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = _OWN_FILES + settings.policy.max_queue
    if limit < needed:
        log.warning(
            f"only {limit} files may be open, and --max-queue needs {needed}, so "
            "some clients will be cut off; raise `ulimit -n` or LimitNOFILE"
        )
