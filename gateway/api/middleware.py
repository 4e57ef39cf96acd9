"""Every HTTP request is logged, and has its sender and body checked, before it reaches a route."""

import base64
import time
from collections import deque

import structlog
from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evener.errors import CredentialError, EvenerError
from evener.logs import bind_request_id
from evener.rpc.auth import Credentials, authorization_value
from evener.rpc.transport import REQUEST_ID_KEY
from gateway.api.errors import error_response
from gateway.api.limits import BodyLimiter, check_size, release_memory
from gateway.api.origins import check_origin
from gateway.engine.callers import Claim, MemoryBudget, serving_caller
from gateway.settings import Settings

_OPEN_PATHS = ("/live", "/health", "/ready", "/v1/health")
# Basic makes a browser ask for the key, and then send it with the dashboard's own requests.
_CHALLENGES = ('Basic realm="Evener"', 'Bearer realm="Evener"')

log = structlog.get_logger()


def add_middleware(app: FastAPI, settings: Settings, budget: MemoryBudget) -> None:
    """Put CORS, request logging, and the checks of sender and body in front of the routes.

    The memory that each request's body takes is charged to `budget`.
    """
    app.add_middleware(AuthMiddleware, credentials=settings.clients, budget=budget)
    app.add_middleware(RequestLogMiddleware)
    if origins := settings.clients.origins:
        # Outermost: a preflight carries no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_KEY, "retry-after"],
        )


class RequestLogMiddleware:
    """Each request gets an id here, and a line in the log unless its generation writes one."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Give a request an id, return that in a header, and log the response as it starts.

        A route that logs the request by itself sets `request.state.is_logged`.
        """
        request_id = bind_request_id(Headers(scope=scope).get(REQUEST_ID_KEY))
        structlog.contextvars.bind_contextvars(route=f"{scope['method']} {scope['path'][:64]}")
        state = scope.setdefault("state", {})
        arrived_s = time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID_KEY] = request_id
                if not state.get("is_logged"):
                    _log_answer(scope["method"], message["status"], arrived_s)
            await send(message)

        await self._app(scope, receive, send_with_id)


def _log_answer(method: str, status: int, arrived_s: float) -> None:
    is_poll = method == "GET" and not 400 <= status < 500  # monitors send these all day
    write = log.debug if is_poll else log.info
    write(
        "request answered" if status < 400 else "request refused",
        status=status,
        ms=round(1e3 * (time.perf_counter() - arrived_s), 1),
    )


class AuthMiddleware:
    """This middleware checks a request's sender, and only then reads its body, within limits."""

    def __init__(self, app: ASGIApp, credentials: Credentials, budget: MemoryBudget) -> None:
        self._app = app
        self._credentials = credentials
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request with `current_caller()` set to its tenant and its share of memory."""
        tenant = self._credentials.tenant(*_offered_keys(Headers(scope=scope)))
        with serving_caller(tenant, self._budget) as caller:
            await self._serve(scope, receive, send, caller.memory)
            release_memory(caller.memory.nbytes)

    async def _serve(self, scope: Scope, receive: Receive, send: Send, memory: Claim) -> None:
        """Refuse a request, or read all of its body and then pass it on to the routes.

        The memory that the body will take is charged to `memory`.
        """
        headers = Headers(scope=scope)
        try:
            self._check_sender(scope["path"], headers)
            check_size(int(headers.get("content-length", 0)))
            # The routes that need no key take no body, so a stranger's is never held.
            is_open = scope["path"] in _OPEN_PATHS
            received = deque() if is_open else await _read_body(receive, memory)
        except EvenerError as error:
            refusal = error_response(error, scope["path"])
            if isinstance(error, CredentialError):
                for challenge in _CHALLENGES:
                    refusal.headers.append("WWW-Authenticate", challenge)
            await refusal(scope, receive, send)
            return

        async def receive_again() -> Message:
            return received.popleft() if received else await receive()

        # Every body is JSON, whatever `curl -d` calls it. A page's forms fail the origin check.
        MutableHeaders(scope=scope)["content-type"] = "application/json"
        await self._app(scope, receive_again, send)

    def _check_sender(self, path: str, headers: Headers) -> None:
        check_origin(headers, self._credentials)
        if path not in _OPEN_PATHS and not self._credentials.accepts(*_offered_keys(headers)):
            raise CredentialError(
                "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or "
                "'x-api-key: KEY'. In a browser, enter it as the password."
            )


def _offered_keys(headers: Headers) -> tuple[str | None, ...]:
    """Return what a request gives as a bearer token, as `x-api-key` and as a Basic password."""
    authorization = headers.get("authorization")
    try:
        basic = base64.b64decode(authorization_value(authorization, "basic") or "")
    except ValueError:
        basic = b""
    password = basic.partition(b":")[2].decode("latin-1")
    return authorization_value(authorization, "bearer"), headers.get("x-api-key"), password


async def _read_body(receive: Receive, memory: Claim) -> deque[Message]:
    """Receive a whole body, and return its ASGI messages.

    As each part arrives, the body's limits are checked and its estimated size is charged to
    `memory`. Either may raise.
    """
    limiter = BodyLimiter()
    messages = deque[Message]()
    while not messages or messages[-1].get("more_body"):
        messages.append(await receive())
        if part := messages[-1].get("body"):
            limiter.add(part)
            memory.add(limiter.parsed_bytes - memory.nbytes)
    return messages
