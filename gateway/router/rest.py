"""The router's REST API answers some routes itself, and passes the rest to a model's own."""

import contextlib
import dataclasses
import json
from datetime import UTC, datetime
from typing import Any, Literal

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel
from starlette.types import Message, Receive, Scope, Send

from evener.errors import InputError, NotFoundError
from evener.rpc.tasks import first_of
from gateway.api.admin import dashboard_routes, health_routes
from gateway.api.errors import handle_errors
from gateway.api.middleware import add_middleware
from gateway.api.openai import describe_model
from gateway.api.openai.common import BUILD
from gateway.monitoring.metrics import MEDIA_TYPE, Metrics
from gateway.monitoring.status import Status
from gateway.router.instance import Instance, Model
from gateway.router.router import Router

Json = dict[str, Any]


class ModelBody(BaseModel):
    model: str


def router_app(router: Router) -> FastAPI:
    """Return the REST application of a router, which loads its models on demand, one at a time.

    It answers for the list of models, monitoring and health, and passes other paths to a model.
    """
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    add_middleware(app, router.latest.settings, router.memory)
    handle_errors(app)
    models = _model_routes(router)
    app.include_router(models)
    app.include_router(models, prefix="/v1")
    app.include_router(_monitoring_routes(router))
    app.include_router(health_routes(router.ready_model))
    app.include_router(dashboard_routes())
    # This gets only the paths that are not above. /health needs no key whatever the method, so it
    # must never reach a model.
    app.router.default = _Dispatcher(router)
    return app


def _find(router: Router, name: str | None) -> Model:
    try:
        return router.find(name)
    except NotFoundError as error:
        raise HTTPException(404, str(error)) from None


def _model_routes(router: Router) -> APIRouter:
    """Return the routes that list, load and unload the router's models."""
    routes = APIRouter()
    started = datetime.now(UTC).replace(microsecond=0)

    def describe(model: Model, alias: str) -> Json:
        """Return a model's entry in `/models` under one alias, with whether it is loaded."""
        context = model.settings.options.context
        if props := router.props.get(model.name):  # llama-server's /props, from its latest load
            context = props["default_generation_settings"]["n_ctx"]
        now = router.model_status(model)
        status: Json = {"value": now.status}
        if now.error:
            status |= {"failed": True, "error": now.error}
        return {**describe_model(alias, model.shape, context, started), "status": status}

    @routes.get("/models")
    async def models() -> Json:
        data = [describe(each, alias) for each in router.models for alias in each.settings.aliases]
        return {"object": "list", "data": data, "has_more": False}

    @routes.get("/models/{id:path}")
    async def one_model(id: str) -> Json:
        model = _find(router, id)
        if id not in model.settings.aliases:
            raise HTTPException(404, f"The model here is '{model.name}'.")
        return describe(model, id)

    @routes.post("/models/load")
    async def load(body: ModelBody) -> dict[str, Literal[True]]:
        async with router.use(_find(router, body.model)):
            return {"success": True}

    @routes.post("/models/unload")
    async def unload(body: ModelBody) -> dict[str, Literal[True]]:
        await router.unload(_find(router, body.model))
        return {"success": True}

    return routes


def _monitoring_routes(router: Router) -> APIRouter:
    """Return a router's routes for its status, its metrics and llama-server's `/props`."""
    routes = APIRouter()

    @routes.get("/v1/status")
    async def status() -> Status:
        return router.status()

    @routes.get("/metrics")
    async def metrics(model: str = "") -> PlainTextResponse:
        if model and _find(router, model) is not router.latest:
            # Only the model that was loaded last has counts.
            page = Metrics().render(Status(ready=router.is_ready))
        else:
            # A sleeping model counts as ready here, since sleep is no reason for an alert.
            page = router.metrics.render(
                dataclasses.replace(router.status(), ready=router.is_ready)
            )
        return PlainTextResponse(page, media_type=MEDIA_TYPE)

    @routes.get("/props")
    async def props(model: str = "") -> Json:
        if not model and len(router.models) > 1:
            return {
                "role": "router",
                "max_instances": 1,
                "models_autoload": True,
                "build_info": BUILD,
            }
        asked = _find(router, model)
        if asked.name not in router.props:  # a model's props are known only once it has loaded
            async with router.use(asked):
                pass
        return {**router.props[asked.name], "is_sleeping": router.state_of(asked) == "sleeping"}

    return routes


class _Dispatcher:
    """The dispatcher hands a request to the routes of its model, once that is loaded."""

    def __init__(self, router: Router) -> None:
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Wait until the request's model is loaded, and pass the request to that model's routes.

        A request that is no POST and names no model goes to the loaded one, and never causes a
        load.
        """
        request = Request(scope, receive)
        if request.method != "POST" and "model" not in request.query_params:
            instance = self._router.loaded  # which keeps its engine alive meanwhile
            await instance.app(scope, receive, send)
            return
        body = await request.body()
        model = self._model_for(request, body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async with contextlib.AsyncExitStack() as turn:
            # With the body read, the next message can only say that the client has gone.
            outcome = await first_of(turn.enter_async_context(self._router.use(model)), receive())
            if isinstance(outcome, Instance):
                await outcome.app(scope, receive_again, send)

    def _model_for(self, request: Request, body: bytes) -> Model:
        """Return the model that a request is for.

        A POST names it in its body. Other methods and the plan routes name it in the query, or else
        get the model that was loaded last.
        """
        router = self._router
        if len(router.models) == 1:
            return router.latest
        # In a plan's body, `model` may name a preset.
        if request.method != "POST" or request.url.path.startswith("/v1/plan"):
            name = request.query_params.get("model")
            return _find(router, name) if name else router.latest
        try:
            name = json.loads(body).get("model")
        except (ValueError, AttributeError):
            raise InputError("The body must be a JSON object.") from None
        if not isinstance(name, str | None):
            raise InputError("model: Input should be a valid string.")
        return _find(router, name)
