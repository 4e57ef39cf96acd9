"""Serve llama-server's own routes, for the scripts and editor plugins that were written for it."""

from collections.abc import Sequence

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from evener.errors import TooLargeError, UnavailableError
from gateway.api.bodies import TokenIds
from gateway.api.llama.completion import (
    InfillBody,
    LlamaCompletionBody,
    LlamaOptions,
    LlamaWriter,
    sampling_json,
)
from gateway.api.openai import complete
from gateway.api.openai.chat import ChatCompletionBody
from gateway.api.openai.common import BUILD
from gateway.api.replies import documented_reply, reply
from gateway.engine.engine import Engine
from gateway.engine.input_processor import MAX_LISTED_TOKENS, GenerateRequest, InputProcessor
from gateway.monitoring.status import SlotStatus
from gateway.text.chat import Json

_MAX_TEXT_SIZE = 2**22


class TokenizeBody(BaseModel):
    content: str = Field("", max_length=_MAX_TEXT_SIZE)
    add_special: bool = Field(False, description="Start with BOS, if the model does.")
    parse_special: bool = Field(True, description="If false, control tokens are taken as text.")
    with_pieces: bool = False


class DetokenizeBody(BaseModel):
    tokens: TokenIds = Field([], max_length=MAX_LISTED_TOKENS)


class Piece(TypedDict):
    id: int
    piece: str | list[int]  # bytes, if they are not whole characters


class Tokens(TypedDict):
    tokens: list[int] | list[Piece]


class Content(TypedDict):
    content: str


class RenderedPrompt(TypedDict):
    prompt: str


class GenerationSettings(TypedDict):
    n_ctx: int
    params: Json


class Props(TypedDict):
    default_generation_settings: GenerationSettings
    total_slots: int
    model_alias: str
    model_path: str
    modalities: dict[str, bool]
    chat_template: str
    bos_token: str
    eos_token: str
    build_info: str
    is_sleeping: bool


class NextToken(TypedDict):
    has_next_token: bool
    n_decoded: int


class SlotState(TypedDict):
    id: int
    n_ctx: int
    speculative: bool
    is_processing: bool
    n_prompt_tokens: int
    n_prompt_tokens_cache: int
    n_prompt_tokens_processed: int
    next_token: list[NextToken]


def llama_routes(engine: Engine) -> APIRouter:
    router = APIRouter(tags=["llama-server"])
    replies = documented_reply(Json | list[Json])

    async def answer(
        asked: Sequence[GenerateRequest], body: LlamaOptions, http: Request
    ) -> Response:
        """Run the requests, and reply in llama-server's own format."""
        generations = await engine.generate_each(asked)
        writer = LlamaWriter(generations, engine.name, engine.context, body)
        empty_event = writer.empty_event if body.return_progress else None
        return await reply(generations, writer, body.stream, http, empty_event)

    @router.post("/completion", summary="Continue text", responses=replies)
    async def completion(body: LlamaCompletionBody, http: Request) -> Response:
        return await answer(body.requests(), body, http)

    @router.post("/completions", include_in_schema=False)
    async def either_completion(body: LlamaCompletionBody, http: Request) -> Response:
        """Both APIs have this path. OpenAI's clients always name a model."""
        return await (complete(engine, body, http) if body.model else completion(body, http))

    @router.post("/infill", summary="Fill in the middle of a file", responses=replies)
    async def infill(body: InfillBody, http: Request) -> Response:
        return await answer(body.requests(), body, http)

    @router.post("/tokenize", summary="Text to token ids", response_model=Tokens)
    async def tokenize(body: TokenizeBody) -> Response:
        # This reply skips FastAPI's validation, since it may hold a million objects.
        encoded = await engine.with_inputs(lambda inputs: to_json(_tokenize(inputs, body)))
        return Response(encoded, media_type="application/json")

    @router.post("/detokenize", summary="Token ids to text")
    async def detokenize(body: DetokenizeBody) -> Content:
        pieces = await engine.with_inputs(lambda inputs: inputs.token_bytes(body.tokens))
        if sum(map(len, pieces)) > _MAX_TEXT_SIZE:
            raise TooLargeError(f"The text has over {_MAX_TEXT_SIZE:,} bytes. Send it in parts.")
        return {"content": b"".join(pieces).decode(errors="replace")}

    @router.post("/apply-template", summary="A chat as the text of its prompt")
    async def apply_template(body: ChatCompletionBody) -> RenderedPrompt:
        return {"prompt": engine.inputs.shown_text(await engine.chat_prompt(body.chat()))}

    @router.get("/props", summary="The context, the template and the default sampling")
    async def props() -> Props:
        return engine_props(engine)

    @router.get("/slots", summary="What each slot is doing, without its text")
    async def slots(fail_on_no_slot: bool = False) -> list[SlotState]:
        if not (status := engine.status()).ready:
            raise UnavailableError(status.reason)
        states = [_slot(engine, id, slot) for id, slot in enumerate(status.slots)]
        if fail_on_no_slot and all(state["is_processing"] for state in states):
            raise UnavailableError("No slot is free.")
        return states

    return router


def engine_props(engine: Engine) -> Props:
    """Return the reply to `GET /props`, or raise if the engine is not serving."""
    template = engine.inputs.template
    settings = engine.settings
    params = sampling_json(engine.inputs.default_sampling)
    params["seed"] = -1 if settings.defaults.seed is None else settings.defaults.seed
    params["n_predict"] = params["max_tokens"] = settings.defaults.max_tokens or -1
    return {
        "total_slots": engine.serving.ranking.slots,
        "default_generation_settings": {"n_ctx": engine.context, "params": params},
        "model_alias": engine.name,
        "model_path": settings.model,
        "modalities": {"vision": engine.shape.encoder is not None, "video": False, "audio": False},
        "chat_template": template.source,
        "bos_token": template.special_tokens.get("bos_token", ""),
        "eos_token": template.special_tokens.get("eos_token", ""),
        "build_info": BUILD,
        "is_sleeping": False,
    }


def _slot(engine: Engine, id: int, slot: SlotStatus) -> SlotState:
    """Return slot number `id` as an entry of llama-server's `GET /slots`."""
    is_processing = slot.state != "free"
    decoded = max(0, slot.tokens - slot.prompt_tokens) if is_processing else 0
    return SlotState(
        id=id,
        n_ctx=engine.context,
        speculative=engine.settings.options.max_drafts > 0,
        is_processing=is_processing,
        n_prompt_tokens=slot.prompt_tokens,
        n_prompt_tokens_cache=slot.cached_tokens,
        n_prompt_tokens_processed=max(0, min(slot.tokens, slot.prompt_tokens) - slot.cached_tokens),
        next_token=[NextToken(has_next_token=is_processing, n_decoded=decoded)],
    )


def _tokenize(inputs: InputProcessor, body: TokenizeBody) -> Tokens:
    """Return the reply to `/tokenize`: token ids, or with `with_pieces` each id and its text."""
    tokens = inputs.tokenize(body.content, body.add_special, body.parse_special)
    if not body.with_pieces:
        return {"tokens": tokens}
    pieces = zip(tokens, inputs.token_bytes(tokens), strict=True)
    return {"tokens": [Piece(id=token, piece=_text_or_bytes(piece)) for token, piece in pieces]}


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
