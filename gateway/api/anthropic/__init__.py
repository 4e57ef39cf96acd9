"""Serve Anthropic's Messages API."""

from fastapi import APIRouter, Response
from typing_extensions import TypedDict

from gateway.api.anthropic.request import MessagesBody
from gateway.api.anthropic.writer import AssistantMessage, MessagesWriter
from gateway.api.errors import ANTHROPIC_PATH
from gateway.api.history import ChatRequest, chat_route
from gateway.api.replies import reply
from gateway.engine.engine import Engine


class TokenCount(TypedDict):
    input_tokens: int


def anthropic_routes(engine: Engine) -> APIRouter:
    router = APIRouter(prefix=ANTHROPIC_PATH, tags=["Anthropic"])

    @chat_route(router, "", "Chat", AssistantMessage, "messages", engine.history)
    async def messages(body: MessagesBody, http: ChatRequest) -> Response:
        chat = body.chat()
        http.remember(body, chat)
        generation = await engine.generate(body.request(chat))
        writer = MessagesWriter(generation.id, engine.name, generation.prompt_tokens)
        return await reply([generation], writer, body.stream, http)

    @router.post("/count_tokens", summary="Count a chat's prompt tokens")
    async def count_tokens(body: MessagesBody) -> TokenCount:
        return {"input_tokens": len((await engine.chat_prompt(body.chat())).tokens)}

    return router
