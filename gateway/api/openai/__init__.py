"""Serve OpenAI's Chat Completions, Completions, Responses and Models routes."""

from datetime import UTC, datetime
from typing import Literal

from fastapi import APIRouter, HTTPException, Request, Response
from typing_extensions import TypedDict

from evener.planning.model_shape import ModelShape
from gateway.api.history import ChatRequest, chat_route
from gateway.api.openai.chat import ChatCompletionBody, ChatWriter
from gateway.api.openai.common import Completion
from gateway.api.openai.completions import CompletionBody, CompletionWriter
from gateway.api.openai.responses_body import ResponsesBody
from gateway.api.openai.responses_writer import ModelResponse, ResponsesWriter
from gateway.api.replies import documented_reply, reply
from gateway.engine.engine import Engine
from gateway.text.chat import Chat


class ModelMeta(TypedDict):
    n_ctx: int | None
    n_ctx_train: int
    n_vocab: int
    n_embd: int


class Model(TypedDict):
    """With the fields of Anthropic's models too, since the two APIs share this route.

    Clients look for the context where the server that they know puts it, so it is in each place.
    """

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    type: Literal["model"]
    display_name: str
    created_at: datetime
    lifecycle: Literal["active"]
    context_length: int | None  # OpenRouter
    max_model_len: int | None  # vLLM
    max_input_tokens: int | None  # Anthropic
    meta: ModelMeta  # llama-server


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]
    has_more: bool


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


def openai_routes(engine: Engine) -> APIRouter:
    router = APIRouter(tags=["OpenAI"])
    started = datetime.now(UTC).replace(microsecond=0)

    @router.get("/models", summary="List the one model, under each of its names")
    async def models() -> ModelList:
        data = [_model(engine, name, started) for name in engine.names]
        return {"object": "list", "data": data, "has_more": False}

    @router.get("/models/{id:path}", summary="Describe the model")
    async def one_model(id: str) -> Model:
        if id not in engine.names:
            raise HTTPException(404, f"The model here is '{engine.name}'.")
        return _model(engine, id, started)

    @chat_route(router, "/chat/completions", "Chat", Completion, "messages", engine.history)
    async def chat(body: ChatCompletionBody, http: ChatRequest) -> Response:
        chat = body.chat()
        http.remember(body, chat)
        generations = await engine.generate_each(body.requests(chat))
        writer = ChatWriter(generations[0].id, engine.name, body)
        empty_event = writer.empty_event if body.return_progress else None
        return await reply(generations, writer, body.stream, http, empty_event)

    @router.post("/chat/completions/input_tokens", summary="Count a chat's prompt tokens")
    async def chat_tokens(body: ChatCompletionBody) -> InputTokens:
        return await _count(engine, body.chat())

    @router.post("/completions", summary="Continue text", responses=documented_reply(Completion))
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await complete(engine, body, http)

    @chat_route(router, "/responses", "Respond", ModelResponse, "input", engine.history)
    async def responses(body: ResponsesBody, http: ChatRequest) -> Response:
        chat = body.chat()
        http.remember(body, chat)
        generation = await engine.generate(body.request(chat))
        writer = ResponsesWriter(generation.id, engine.name, body)
        return await reply([generation], writer, body.stream, http)

    @router.post("/responses/input_tokens", summary="Count a response's prompt tokens")
    async def response_tokens(body: ResponsesBody) -> InputTokens:
        return await _count(engine, body.chat())

    for path in ("/embeddings", "/rerank"):
        router.add_api_route(path, _refuse_other_task, methods=["POST"], include_in_schema=False)
    return router


async def _refuse_other_task() -> None:
    raise HTTPException(
        404,
        "Evener only generates text. For embeddings or reranking, point the client at another "
        "server, such as llama-server with --embeddings or --reranking.",
    )


async def _count(engine: Engine, chat: Chat) -> InputTokens:
    count = len((await engine.chat_prompt(chat)).tokens)
    return {"object": "response.input_tokens", "input_tokens": count}


async def complete(engine: Engine, body: CompletionBody, http: Request) -> Response:
    """Run a request to OpenAI's Completions API, and return its reply, whole or as a stream."""
    generations = await engine.generate_each(body.requests())
    writer = CompletionWriter(generations[0].id, engine.name, body, len(generations))
    empty_event = writer.empty_event if body.return_progress else None
    return await reply(generations, writer, body.stream, http, empty_event)


def _model(engine: Engine, name: str, created: datetime) -> Model:
    context = engine.context or engine.settings.options.context
    return describe_model(name, engine.shape, context, created)


def describe_model(name: str, shape: ModelShape, context: int | None, created: datetime) -> Model:
    """Return a model's entry in `/v1/models`, with the fields that each API's clients look for.

    `context` is the most tokens that a request may have, or None if that is not known yet.
    """
    return Model(
        id=name,
        object="model",
        created=int(created.timestamp()),
        owned_by="evener",
        type="model",
        display_name=name,
        created_at=created,
        lifecycle="active",
        context_length=context,
        max_model_len=context,
        max_input_tokens=context,
        meta=ModelMeta(
            n_ctx=context,
            n_ctx_train=shape.trained_context,
            n_vocab=shape.vocabulary,
            n_embd=shape.hidden,
        ),
    )
