"""Build the REST application, and the HTTP server that runs it."""

import contextlib
import socket
import ssl
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI, Security
from fastapi.security import HTTPBearer

from evener import __version__
from evener.rpc.auth import Credentials
from gateway.api.admin import health_routes, monitoring_routes
from gateway.api.anthropic import anthropic_routes
from gateway.api.errors import AnthropicError, OpenAIError, documented_errors, handle_errors
from gateway.api.llama import llama_routes
from gateway.api.middleware import add_middleware
from gateway.api.openai import openai_routes
from gateway.engine.engine import Engine

# This is for the OpenAPI document only, since the middleware checks the key.
_KEY = HTTPBearer(auto_error=False, description="The --api-key, if the gateway has one.")
# The kernel holds this much for a slow reader, which leaves room in its buffer for a last event.
_UNSENT_BYTES = 2**15


def create_app(engine: Engine) -> FastAPI:
    """Return the engine's REST application, with the middleware that logs and checks requests."""
    app = engine_app(engine)
    add_middleware(app, engine.settings, engine.memory)
    return app


def engine_app(engine: Engine) -> FastAPI:
    """Return the engine's REST application without middleware.

    Nothing in it checks API keys or body sizes, so the caller must put the middleware in front.
    """
    app = FastAPI(
        title="Evener",
        summary="OpenAI's, Anthropic's and llama-server's APIs, over a model on unequal devices.",
        version=__version__,
        docs_url=None,
        redoc_url=None,
    )
    handle_errors(app)
    keyed = [Security(_KEY)]
    openai = openai_routes(engine)
    for prefix, routes, errors in [
        ("/v1", openai, OpenAIError),
        ("", anthropic_routes(engine), AnthropicError),
        ("", llama_routes(engine), OpenAIError),
        ("", monitoring_routes(engine), OpenAIError),
    ]:
        responses = documented_errors(errors)
        app.include_router(routes, prefix=prefix, dependencies=keyed, responses=responses)
    app.include_router(openai, include_in_schema=False)  # for a base URL without /v1
    health = health_routes(lambda: engine.serving.ranking.model)
    app.include_router(health, responses=documented_errors(OpenAIError))
    return app


class _RestServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install none of uvicorn's signal handlers, since the `evener` command has its own."""
        yield

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start serving, with a limit on the unsent bytes that the kernel holds for each client.

        That leaves room in a slow reader's socket buffer for a last event at shutdown.
        """
        for listener in sockets or ():
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Lift each connection's limit on unsent bytes, and then shut down.

        Each stream's last event then gets into the kernel, which delivers it after we have gone.
        """
        for connection in self.server_state.connections:
            with contextlib.suppress(OSError):
                connected = connection.transport.get_extra_info("socket")
                connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 2**30)
        await super().shutdown(sockets)


def http_server(app: FastAPI, clients: Credentials) -> uvicorn.Server:
    """Return a uvicorn server for `app`, with TLS if `clients` has a certificate.

    If `clients` has a CA too, each client must present a certificate that the CA signed.
    """
    config = uvicorn.Config(
        app,
        lifespan="off",
        http="h11",  # the parser that the tests ran on, whatever else is installed
        ws="none",
        log_config=None,  # its errors go through the service's own logs
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=1,
        ssl_certfile=clients.cert,
        ssl_keyfile=clients.key,
        ssl_ca_certs=str(clients.ca) if clients.ca else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if clients.ca else ssl.CERT_NONE,
    )
    return _RestServer(config)
