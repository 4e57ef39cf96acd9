"""OpenAI's Chat Completions, Completions, Responses and Models routes."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, HTTPException, Request, Response
from typing_extensions import TypedDict

from gateway.api.openai.chat import ChatCompletionBody, ChatWriter
from gateway.api.openai.common import Completion
from gateway.api.openai.completions import CompletionBody, CompletionWriter
from gateway.api.openai.responses_body import ResponsesBody
from gateway.api.openai.responses_writer import ModelResponse, ResponsesWriter
from gateway.api.replies import documented_reply, reply
from gateway.engine.engine import Engine


class Model(TypedDict):
    """With the fields of Anthropic's models too, since the two APIs share this route."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool


def openai_routes(engine: Engine) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    name, now = engine.shape.name, datetime.now(UTC).replace(microsecond=0)
    model = Model(
        id=name,
        object="model",
        created=int(now.timestamp()),
        owned_by="evener",
        type="model",
        display_name=name,
        created_at=now,
        lifecycle="active",
    )

    @router.get("/models", summary="List the one model")
    async def models() -> ModelList:
        return {"object": "list", "data": [model], "has_more": False}

    @router.get("/models/{id:path}", summary="Describe the model")
    async def one_model(id: str) -> Model:
        if id != name:
            raise HTTPException(404, f"The model here is '{name}'.")
        return model

    @router.post("/chat/completions", summary="Chat", responses=documented_reply(Completion))
    async def chat(body: ChatCompletionBody, http: Request) -> Response:
        generation = await engine.generate(body.request())
        return await reply(generation, ChatWriter(generation.id, name, body), body.stream, http)

    @router.post("/completions", summary="Continue text", responses=documented_reply(Completion))
    async def completions(body: CompletionBody, http: Request) -> Response:
        generation = await engine.generate(body.request())
        writer = CompletionWriter(generation.id, name, body)
        return await reply(generation, writer, body.stream, http)

    @router.post("/responses", summary="Respond", responses=documented_reply(ModelResponse))
    async def responses(body: ResponsesBody, http: Request) -> Response:
        generation = await engine.generate(body.request())
        writer = ResponsesWriter(generation.id, name, body)
        return await reply(generation, writer, body.stream, http)

    return router
