"""These routes show and steer the gateway: its health, status, plan, metrics and dashboard."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.staticfiles import StaticFiles
from pydantic import ConfigDict, TypeAdapter, WithJsonSchema

from evener.errors import InputError
from evener.planning.plan import PlanOptions, PlanRequest, Ranking, ranking_json
from gateway.api.plan_body import plan_request_from_json
from gateway.engine.engine import Engine
from gateway.monitoring.metrics import MEDIA_TYPE
from gateway.monitoring.status import Status

# Nothing from another origin, nothing inline, no framing, and no string is ever parsed as markup.
_DASHBOARD_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_DASHBOARD_HEADERS = {
    "Content-Security-Policy": _DASHBOARD_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@dataclass(frozen=True)
class Alive:
    status: Literal["alive"]


@dataclass(frozen=True)
class Ok:
    status: Literal["ok"]


@dataclass(frozen=True)
class Ready:
    status: Literal["ready"]
    model: str


@dataclass(frozen=True, kw_only=True)
class VersionedRanking(Ranking):
    """What `evener plan --json` prints. Plans are best first, and their speeds are predicted."""

    # `StageMemory` holds integers, but pydantic also sees the arrays that its generic base allows.
    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    version: int


def _plan_body_schema() -> dict[str, Any]:
    """Return the JSON Schema of a plan request's body, for the OpenAPI document only.

    The body itself is checked by `plan_request_from_json`.
    """
    options = TypeAdapter(PlanOptions).json_schema()["properties"]
    for option in options.values():
        option.pop("default", None)  # the real defaults are the gateway's own flags
    other_fields = {
        "model": {"type": "string", "description": "The model being served, or a preset."},
        "inventory": {"type": "object", "description": "As `evener probe --json` prints it."},
        "layer_split": {"type": "string", "description": "`auto`, or as in `12,24,36`."},
        "layer_split_objective": options["objective"],
        "context": {"anyOf": [*options["context"]["anyOf"], {"const": "max"}]},
        "reserve_gib": {"type": ["number", "string"], "description": "As in `2` or `gpu0=2`."},
    }
    return {
        "type": "object",
        "description": "What is left out is as the gateway was started.",
        "properties": options | other_fields,
        "additionalProperties": False,
        "examples": [{"layer_split": "auto", "layer_split_objective": "prompt"}],
    }


def _read_plan_body(body: dict[str, Any], defaults: PlanRequest) -> PlanRequest:
    """Return the plan request in a body. What the body leaves out comes from `defaults`."""
    try:
        json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:  # JSON can escape what protobuf cannot carry
        raise InputError("The body holds half of a surrogate pair, which is not text.") from None
    return plan_request_from_json(body, defaults)


_PlanBody = Annotated[dict[str, Any], WithJsonSchema(_plan_body_schema()), Body()]


def health_routes(ready_model: Callable[[], str]) -> APIRouter:
    """Return the routes of the health checks.

    `ready_model` returns the served model's name, or raises if requests cannot be served.
    """
    router = APIRouter(tags=["Monitoring"])

    @router.get("/live", summary="Whether the gateway is alive")
    async def live() -> Alive:
        return Alive("alive")

    @router.get("/health", summary="Whether it can serve, as llama-server says it")
    @router.get("/v1/health", summary="The same as /health")
    async def health() -> Ok:
        ready_model()
        return Ok("ok")

    @router.get("/ready", summary="The same, with the model's name")
    async def ready() -> Ready:
        return Ready("ready", ready_model())

    return router


def monitoring_routes(engine: Engine) -> APIRouter:
    """Return the routes for status, metrics, the dashboard, and ranking or changing plans."""
    router = APIRouter(tags=["Monitoring"])
    ranking_reply: dict[int | str, dict[str, Any]] = {200: {"model": VersionedRanking}}

    @router.get("/v1/status", summary="What the slots, the queue and the stages are doing")
    async def status() -> Status:
        """`protos/evener/v1/status.proto` documents each field."""
        return engine.status()

    @router.get("/v1/plan", summary="The ranking in force", responses=ranking_reply)
    async def current_plan() -> Any:
        return ranking_json(engine.serving.ranking)

    @router.post("/v1/plan", summary="Rank splits again", responses=ranking_reply)
    async def other_plan(body: _PlanBody) -> Any:
        """The ranking uses all that has been measured so far. Nothing that is running changes."""
        request = await asyncio.to_thread(_read_plan_body, body, engine.serving.plan_request())
        return ranking_json(await engine.rank(request))

    @router.post("/v1/plan/apply", summary="Move to another split", responses=ranking_reply)
    async def apply_plan(body: _PlanBody) -> Any:
        """Move to the best plan for this body. Streams pause, and this returns as they resume."""
        request = await asyncio.to_thread(_read_plan_body, body, engine.serving.plan_request())
        return ranking_json(await engine.apply(request))

    @router.get("/metrics", summary="Metrics for Prometheus", response_class=PlainTextResponse)
    async def metrics() -> PlainTextResponse:
        return PlainTextResponse(engine.metrics.render(engine.status()), media_type=MEDIA_TYPE)

    router.include_router(dashboard_routes())
    return router


def dashboard_routes() -> APIRouter:
    """Serve the dashboard's files from routes, since a mount could not add their headers."""
    router = APIRouter(include_in_schema=False)
    files = StaticFiles(packages=[("gateway.monitoring", "dashboard")])

    @router.get("/dashboard/{path:path}")
    async def file(path: str, request: Request) -> Response:
        response = await files.get_response(path, request.scope)
        response.headers.update(_DASHBOARD_HEADERS)
        return response

    @router.get("/")
    async def page(request: Request) -> Response:
        return await file("index.html", request)

    return router
