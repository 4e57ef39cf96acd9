"""Checks what a client asks for, and turns it into a `Request` of token ids."""

import contextlib
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evener.errors import InputError
from evener.pipeline.step import Sampling
from evener.planning.model_shape import ModelShape
from gateway.engine.output_processor import OutputProcessor
from gateway.scheduler.request import Request
from gateway.text.chat import Chat, Json
from gateway.text.codec import load_codec
from gateway.text.grammar import GrammarCompiler, GrammarConstraint
from gateway.text.output_parser import OutputParser
from gateway.text.prompt import Prompt, chat_prompt, text_prompt
from gateway.text.reply import Syntax
from gateway.text.tokenizer import too_long

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024

_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "top_logprobs",
    "repeat_last_n",
    "top_n_sigma",
)


@dataclass(frozen=True)
class GenerateRequest:
    """What a client asks for, through any API. `gateway.proto` documents each field.

    A sampling setting of None takes the model's own.
    """

    prompt: Chat | str | Sequence[int]
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    schema: Json | None = None
    repeat_last_n: int | None = None
    top_n_sigma: float | None = None
    reasoning_budget: int | None = None
    cache_prompt: bool = True

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"max_tokens is {self.max_tokens}, and must be at least 1.")
        if len(self.stop) > MAX_STOP_STRINGS or any(len(s) > MAX_STOP_LENGTH for s in self.stop):
            raise InputError(
                f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_LENGTH} characters."
            )


class InputProcessor:
    """Its methods are slow for a long prompt, so call them off the event loop."""

    def __init__(self, model: str, shape: ModelShape) -> None:
        self._codec, self._shape = load_codec(model), shape
        self._grammars = GrammarCompiler(self._codec, shape.vocabulary)
        self._defaults = _usable(self._codec.recommended)

    def count_tokens(self, chat: Chat, context: int) -> int:
        return len(chat_prompt(self._codec, chat, context).tokens)

    def prepare(
        self, asked: GenerateRequest, request_id: str, context: int, arrived_s: float = 0.0
    ) -> tuple[Request, OutputProcessor]:
        """`arrived_s` is on the clock of `time.perf_counter`."""
        sampling = self._sampling(asked)
        prompt = self._prompt(asked.prompt, context)
        tokens, room = prompt.tokens, context - len(prompt.tokens)
        if room < 1:
            raise too_long(len(tokens), context)
        if not tokens:
            raise InputError("The prompt is empty.")
        self._check_tokens("The prompt", tokens)
        self._check_tokens("logit_bias", asked.logit_bias)
        if asked.top_logprobs is not None:
            self._grammars.token_bytes(0)  # raises now if the tokenizer cannot give logprobs

        syntax = replace(prompt.syntax, stop=asked.stop, schema=asked.schema)
        constraint = self._constraint(asked, syntax)
        request = Request(
            id=request_id,
            prompt=tokens,
            max_tokens=min(asked.max_tokens or room, room),
            sampling=sampling,
            stop_tokens=frozenset() if asked.ignore_eos else self._codec.stop_tokens,
            last_message_end=prompt.last_message_end,
            constraint=constraint,
        )
        continues = not isinstance(asked.prompt, Chat) or asked.prompt.continues
        parser = OutputParser(
            self._codec.tokenizer, syntax, self._grammars.token_bytes, tokens if continues else ()
        )
        return request, OutputProcessor(len(tokens), parser, constraint, arrived_s)

    def _prompt(self, given: Chat | str | Sequence[int], context: int) -> Prompt:
        if isinstance(given, Chat):
            return chat_prompt(self._codec, given, context)
        if isinstance(given, str):
            return text_prompt(self._codec, given, context)
        return Prompt(list(given))

    def _check_tokens(self, owner: str, tokens: Collection[int]) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._shape.vocabulary:
                raise InputError(
                    f"{owner} has token {token}, which is not among the model's "
                    f"{self._shape.vocabulary}."
                )

    def _constraint(self, asked: GenerateRequest, syntax: Syntax) -> GrammarConstraint | None:
        if not syntax.needs_grammar:
            return None
        if asked.ignore_eos:
            raise InputError("A schema or a tool_choice needs the reply to end. Drop ignore_eos.")
        starts_midway = isinstance(asked.prompt, Chat) and asked.prompt.continues
        if starts_midway and (syntax.must_call or syntax.schema is not None):
            raise InputError(
                "A schema or a required call cannot be enforced on a reply that is already "
                "begun. Drop the last, assistant's message."
            )
        return self._grammars.constraint(syntax)

    def _sampling(self, asked: GenerateRequest) -> Sampling:
        given = {name: value for name in _SAMPLING if (value := getattr(asked, name)) is not None}
        return Sampling(
            seed=secrets.randbits(64) if asked.seed is None else asked.seed % 2**64,
            logit_bias=tuple(asked.logit_bias.items()),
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
