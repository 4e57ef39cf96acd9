"""Anthropic's Messages routes."""

from fastapi import APIRouter, Request, Response
from typing_extensions import TypedDict

from gateway.api.anthropic.request import MessagesBody
from gateway.api.anthropic.writer import AssistantMessage, MessagesWriter
from gateway.api.errors import ANTHROPIC_PATH
from gateway.api.replies import documented_reply, reply
from gateway.engine.engine import Engine


class TokenCount(TypedDict):
    input_tokens: int


def anthropic_routes(engine: Engine) -> APIRouter:
    router = APIRouter(prefix=ANTHROPIC_PATH, tags=["Anthropic"])

    @router.post("", summary="Chat", responses=documented_reply(AssistantMessage))
    async def messages(body: MessagesBody, http: Request) -> Response:
        generation = await engine.generate(body.request())
        writer = MessagesWriter(generation.id, engine.name, generation.prompt_tokens)
        return await reply([generation], writer, body.stream, http)

    @router.post("/count_tokens", summary="Count a chat's prompt tokens")
    async def count_tokens(body: MessagesBody) -> TokenCount:
        return {"input_tokens": len((await engine.chat_prompt(body.chat())).tokens)}

    return router
