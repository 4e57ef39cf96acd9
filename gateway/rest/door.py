"""What every request passes before it reaches a route."""

import base64
from collections import deque

from fastapi import FastAPI
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from evener.errors import CredentialError, EvenerError
from evener.logs import bind_request_id
from evener.rpc.auth import Credentials, authorization_value
from evener.rpc.transport import REQUEST_ID_KEY
from gateway.rest.errors import error_response
from gateway.rest.limits import BodyGauge, check_size
from gateway.rest.origins import check_origin
from gateway.settings import Settings

_OPEN_PATHS = ("/health", "/ready")
# Basic makes a browser ask for the key, and then send it with the dashboard's own requests.
_CHALLENGES = ('Basic realm="Evener"', 'Bearer realm="Evener"')


def add_door(app: FastAPI, settings: Settings) -> None:
    app.add_middleware(Door, credentials=settings.clients)
    if origins := settings.clients.origins:
        # Outside the door: a preflight carries no key, and a page must be able to read a refusal.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_KEY, "retry-after"],
        )


class Door:
    """Names each request, checks who sent it, and only then reads its body, within the limits."""

    def __init__(self, app: ASGIApp, credentials: Credentials) -> None:
        self._app, self._credentials = app, credentials

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        request_id = bind_request_id(headers.get(REQUEST_ID_KEY))

        async def named_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)[REQUEST_ID_KEY] = request_id
            await send(message)

        try:
            self._check_sender(scope["path"], headers)
            check_size(int(headers.get("content-length", 0)))
            # The open routes take no body, so a stranger's is never held.
            received = deque() if scope["path"] in _OPEN_PATHS else await _read_body(receive)
        except EvenerError as error:
            refusal = error_response(error, scope["path"])
            for challenge in _CHALLENGES if isinstance(error, CredentialError) else ():
                refusal.headers.append("WWW-Authenticate", challenge)
            await refusal(scope, receive, named_send)
            return

        async def receive_again() -> Message:
            return received.popleft() if received else await receive()

        await self._app(scope, receive_again, named_send)

    def _check_sender(self, path: str, headers: Headers) -> None:
        check_origin(headers, self._credentials)
        if path not in _OPEN_PATHS and not self._credentials.accepts(*_offered_keys(headers)):
            raise CredentialError(
                "The API key is missing or wrong. Send 'Authorization: Bearer KEY' or "
                "'x-api-key: KEY'. In a browser, enter it as the password."
            )


def _offered_keys(headers: Headers) -> tuple[str | None, ...]:
    authorization = headers.get("authorization")
    try:
        basic = base64.b64decode(authorization_value(authorization, "basic") or "")
    except ValueError:
        basic = b""
    password = basic.partition(b":")[2].decode("latin-1")
    return authorization_value(authorization, "bearer"), headers.get("x-api-key"), password


async def _read_body(receive: Receive) -> deque[Message]:
    gauge, messages = BodyGauge(), deque[Message]()
    while not messages or messages[-1].get("more_body"):
        messages.append(await receive())
        gauge.add(messages[-1].get("body", b""))
    return messages
