"""Turns a client's request into tokens to schedule, and the generation that reads its reply."""

import contextlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from evener.errors import InputError
from evener.pipeline.step import Sampling
from evener.planning.model_shape import ModelShape
from gateway.engine.output_processor import GenerateRequest, Generation
from gateway.scheduler.request import Request
from gateway.text.chat import Chat
from gateway.text.codec import load_codec
from gateway.text.grammar import GrammarConstraint, Lexicon
from gateway.text.output_parser import ReplyReader
from gateway.text.prompt import Prompt, chat_prompt, text_prompt
from gateway.text.reply import Syntax
from gateway.text.tokenizer import too_long

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "top_logprobs",
)


class Intake:
    """Its methods are slow for a long prompt, so call them off the event loop."""

    def __init__(self, model: str, shape: ModelShape) -> None:
        self._codec, self.shape = load_codec(model), shape
        self._lexicon = Lexicon(self._codec, shape.vocabulary)
        self._defaults = _usable(self._codec.recommended)

    def count_tokens(self, chat: Chat, context: int) -> int:
        return len(chat_prompt(self._codec, chat, context).tokens)

    def prepare(
        self, request: GenerateRequest, request_id: str, context: int
    ) -> tuple[Request, Generation]:
        sampling = self._sampling(request)
        prompt = self._prompt(request.prompt, context)
        tokens, room = prompt.tokens, context - len(prompt.tokens)
        if room < 1:
            raise too_long(len(tokens), context)
        if not tokens:
            raise InputError("The prompt is empty.")
        self._check_tokens("The prompt", tokens)
        self._check_tokens("logit_bias", request.logit_bias)
        if request.top_logprobs is not None:
            self._lexicon.token_bytes(0)  # refuses now what it would refuse in mid-reply

        syntax = replace(prompt.syntax, stop=request.stop, schema=request.schema)
        constraint = self._constraint(request, syntax)
        queued = Request(
            request_id,
            tokens,
            min(request.max_tokens or room, room),
            sampling,
            frozenset() if request.ignore_eos else self._codec.stop_tokens,
            prompt.last_message_end,
            constraint,
        )
        continues = not isinstance(request.prompt, Chat) or request.prompt.continues
        reader = ReplyReader(
            self._codec.tokenizer, syntax, self._lexicon.token_bytes, tokens if continues else ()
        )
        return queued, Generation(request_id, len(tokens), reader, constraint)

    def _prompt(self, given: Chat | str | Sequence[int], context: int) -> Prompt:
        if isinstance(given, Chat):
            return chat_prompt(self._codec, given, context)
        if isinstance(given, str):
            return text_prompt(self._codec, given, context)
        return Prompt(list(given))

    def _check_tokens(self, owner: str, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.shape.vocabulary:
                raise InputError(
                    f"{owner} has token {token}, which is not among the model's "
                    f"{self.shape.vocabulary}."
                )

    def _constraint(self, request: GenerateRequest, syntax: Syntax) -> GrammarConstraint | None:
        if not syntax.needs_grammar:
            return None
        if request.ignore_eos:
            raise InputError("A schema or a tool_choice needs the reply to end. Drop ignore_eos.")
        starts_midway = isinstance(request.prompt, Chat) and request.prompt.continues
        if starts_midway and (syntax.must_call or syntax.schema is not None):
            raise InputError(
                "A schema or a required call cannot be enforced on a reply that is already "
                "begun. Drop the last, assistant's message."
            )
        return self._lexicon.constraint(syntax)

    def _sampling(self, request: GenerateRequest) -> Sampling:
        given = {name: value for name in _SAMPLING if (value := getattr(request, name)) is not None}
        return Sampling(
            seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
            logit_bias=tuple(request.logit_bias.items()),
            **self._defaults | given,
        )


def _usable(recommended: Mapping[str, Any]) -> dict[str, Any]:
    """A model's own sampling settings, less any that would make every request fail."""
    settings: dict[str, Any] = {"temperature": 1.0}
    for name, value in recommended.items():
        with contextlib.suppress(InputError, TypeError, ValueError, OverflowError):
            setting: dict[str, Any] = {name: int(value) if name == "top_k" else float(value)}
            Sampling(**setting)
            settings |= setting
    return settings
