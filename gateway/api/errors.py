"""Give errors the shape that the clients of each route read."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from typing_extensions import TypedDict

from evener import errors

RETRY_AFTER_S = 2
ANTHROPIC_PATH = "/v1/messages"

_STATUSES: dict[type[errors.EvenerError], tuple[int, str | None]] = {
    errors.ContextError: (400, "context_length_exceeded"),
    errors.TooLargeError: (413, "request_too_large"),
    errors.InputError: (400, None),
    errors.CredentialError: (401, "invalid_api_key"),
    errors.DeniedError: (403, "permission_denied"),
    errors.NoRoomError: (422, "does_not_fit"),
    errors.BusyError: (429, "queue_full"),
    errors.EvenerError: (503, "unavailable"),
}
_OPENAI_TYPES = {429: "rate_limit_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class OpenAIErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(TypedDict):
    error: OpenAIErrorDetail


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


class AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Escape all but ASCII, since a reply may quote half a surrogate pair from the request."""
        return json.dumps(content, separators=(",", ":")).encode()


@dataclass(frozen=True)
class ApiError:
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @classmethod
    def of(cls, error: errors.EvenerError) -> "ApiError":
        """Return an Evener error with the HTTP status and OpenAI error code that its class has."""
        status, code = next(_STATUSES[kind] for kind in _STATUSES if isinstance(error, kind))
        return cls(status, errors.brief(error), code)

    def for_openai(self) -> OpenAIError:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> AnthropicError:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> JSONResponse:
        """Return the error in Anthropic's shape or in OpenAI's, whichever the URL `path` serves."""
        body = self.for_anthropic() if path.startswith(ANTHROPIC_PATH) else self.for_openai()
        headers = {"Retry-After": str(RETRY_AFTER_S)} if self.status in (429, 503) else None
        return AsciiJsonResponse(body, self.status, headers)


def error_response(error: errors.EvenerError, path: str) -> JSONResponse:
    return ApiError.of(error).response(path)


def documented_errors(shape: type) -> dict[int | str, dict[str, Any]]:
    """Return FastAPI's `responses` for a route's errors, whose bodies have the type `shape`."""
    return {
        "4XX": {"model": shape, "description": "A bad request or key, or a full queue."},
        503: {"model": shape, "description": "The model cannot be served now."},
    }


def handle_errors(app: FastAPI) -> None:
    """Have the app answer Evener's, validation and HTTP errors in the shape of each route's API."""

    @app.exception_handler(errors.EvenerError)
    async def ours(request: Request, error: errors.EvenerError) -> JSONResponse:
        return error_response(error, request.url.path)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return _describe_invalid(error).response(request.url.path)

    @app.exception_handler(HTTPException)
    async def http(request: Request, error: HTTPException) -> JSONResponse:
        response = ApiError(error.status_code, error.detail).response(request.url.path)
        response.headers.update(error.headers or {})
        return response


def _describe_invalid(error: RequestValidationError) -> ApiError:
    """Return a 400 that names the field at fault by its path in the body, as `messages.0.role`."""
    # Of a union's members, the one that got furthest is the one that was meant.
    fault = max(error.errors(), key=lambda e: (len(e["loc"]), e["type"] == "union_tag_invalid"))
    if fault["type"] == "json_invalid" or len(fault["loc"]) < 2:
        return ApiError(400, "The body must be a JSON object.")
    path = []
    value = error.body
    # `loc` starts with "body". It also names each union's member, which is no key in the body.
    for step in fault["loc"][1:]:
        if step in (range(len(value)) if isinstance(value, list) else _keys(value)):
            path.append(str(step))
            value = value[step]
    param = ".".join([*path, *fault["loc"][-1:]] if fault["type"] == "missing" else path)
    if fault["type"] == "union_tag_invalid":
        reason = f"Evener does not support '{fault['ctx']['tag']}' here"
    elif fault["type"] == "union_tag_not_found":
        reason = f"{fault['ctx']['discriminator']} is missing"
    else:
        reason = fault["msg"]
    return ApiError(400, f"{param}: {reason}.", param=param)


def _keys(value: object) -> Any:
    """Return a container in which to look for a key: `value` if it is a dict, or an empty one."""
    return value if isinstance(value, dict) else ()
