"""What the request bodies of all the APIs have in common."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Annotated, Any

import structlog
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    StrictBool,
    StrictInt,
)

from evener.errors import InputError
from gateway.text.chat import Message

# Parameters of these APIs and of other servers that would change the answer, each with the values
# at which it does not. Some are fields of one API, and are refused only in the others.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "add_generation_prompt": (True,),
    "allowed_token_ids": (),
    "audio": (),
    "background": (False,),
    "bad_words": ([],),
    "best_of": (1,),
    "chat_template": (),
    "compaction": (),
    "container": (),
    "continue_final_message": (False,),
    "conversation": (),
    "documents": ([],),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "echo": (False,),
    "enable_thinking": (),
    "function_call": ("none",),
    "functions": ([],),
    "grammar": ("",),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_stop_str_in_output": (False,),
    "instructions": ("",),
    "json_schema": (),
    "logprobs": (False,),
    "max_completion_tokens": (),
    "max_output_tokens": (),
    "max_tokens": (),
    "mcp_servers": ([],),
    "min_tokens": (0,),
    "mirostat": (0,),
    "modalities": (["text"],),
    "n": (1,),
    "previous_response_id": (),
    "prompt": (),
    "prompt_logprobs": (),
    "reasoning": (),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "stop": ([],),
    "stop_sequences": ([],),
    "stop_token_ids": ([],),
    "structured_outputs": (),
    "suffix": ("",),
    "system": ("", []),
    "thinking": (),
    "thread": (),
    "tools": ([],),
    "top_a": (0,),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}
# These are for a provider's records and caches, so ignoring them is not worth a warning.
_BOOKKEEPING = {
    "cache_control",
    "client_metadata",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
_ALL_TOKENS = 2**32 - 1

log = structlog.get_logger()


def _unless_minus_one(value: int) -> int | None:
    return None if value == -1 else value


# llama-server's clients send -1 for "as the server sees fit".
Limit = Annotated[int, Field(ge=-1), AfterValidator(_unless_minus_one)] | None
TokenIds = list[StrictInt]


class BodyPart(BaseModel):
    """Its lists and maps stop at their first fault. A million would take seconds to describe."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        nodes: list[Any] = [schema := handler(source)]
        for node in nodes:  # which grows
            if isinstance(node, dict):
                if node.get("type") in ("list", "dict"):
                    node["fail_fast"] = True
                nodes += node.values()
            elif isinstance(node, list | tuple):
                nodes += node
        return schema


class Body(BodyPart):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="Any name reaches the one model being served.")
    stream: bool | None = None
    n_predict: Limit = Field(None, description="As this API's own limit on the reply.")
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = Field(None, description="0 and -1 keep all.")
    min_p: float | None = None
    top_n_sigma: float | None = Field(None, description="0 and less keep all.")
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    repeat_last_n: int | None = Field(None, description="The penalties' window; -1 is all.")
    logit_bias: dict[int, float] | list[tuple[int, float | StrictBool]] | None = Field(
        None, description="By token id, or as pairs, in which false bans the token."
    )
    seed: Annotated[int, AfterValidator(_unless_minus_one)] | None = None
    ignore_eos: bool | None = None
    cache_prompt: bool | None = Field(
        None, description="If false, no cached prefix is reused, and none is left for others."
    )
    cache_salt: str | None = Field(
        None, description="Only requests with the same secret share cached prefixes."
    )

    def options(self, max_tokens: int | None) -> dict[str, Any]:
        """Arguments for `GenerateRequest`, given the limit in this API's own field."""
        self._check_other_fields()
        biases = dict(self.logit_bias or {})
        return {
            "max_tokens": self.n_predict if max_tokens is None else max_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(0, self.top_k),
            "min_p": self.min_p,
            "top_n_sigma": self.top_n_sigma and max(0, self.top_n_sigma),
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "repeat_last_n": _ALL_TOKENS if self.repeat_last_n == -1 else self.repeat_last_n,
            "logit_bias": {id: -100 if bias is False else bias for id, bias in biases.items()},
            "seed": self.seed,
            "ignore_eos": bool(self.ignore_eos),
            "cache_prompt": self.cache_prompt is not False,
            "cache_salt": self.cache_salt or "",
        }

    def _check_other_fields(self) -> None:
        others = {name: v for name, v in (self.model_extra or {}).items() if v is not None}
        for name in others.keys() & _UNSUPPORTED.keys():
            if others[name] not in _UNSUPPORTED[name]:
                raise InputError(f"Evener does not support '{name}'. Leave it out.")
        ignored = others.keys() - _UNSUPPORTED.keys() - _BOOKKEEPING
        # A key may be anything, and a client's own text stays out of the log.
        some = itertools.islice(ignored, 32)
        if names := sorted(name for name in some if re.fullmatch(r"[a-z_]{1,32}", name)):
            _warn_once(", ".join(names))


@functools.lru_cache(maxsize=256)
def _warn_once(fields: str) -> None:
    log.warning("a request has fields that Evener ignores", fields=fields)


class Reasoning(BodyPart):
    """Anthropic's `thinking`, or OpenAI's and OpenRouter's `reasoning`."""

    type: str | None = Field(None, description="Any but disabled lets the model think.")
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Limit = Field(None, validation_alias=AliasChoices("budget_tokens", "max_tokens"))

    @property
    def is_on(self) -> bool | None:
        return self.enabled if self.type is None else self.type != "disabled"


class ChatBody(Body):
    """Each chat API takes every server's spelling of the settings for reasoning."""

    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Variables for the model's chat template."
    )
    enable_thinking: bool | None = None
    thinking: Reasoning | bool | None = None
    reasoning: Reasoning | bool | None = None
    reasoning_effort: str | None = None
    reasoning_budget_tokens: Limit = Field(
        None,
        validation_alias=AliasChoices(
            "reasoning_budget_tokens",
            "reasoning_budget",
            "thinking_budget_tokens",
            "thinking_budget",
            "thinking_token_budget",
        ),
    )

    def options(self, max_tokens: int | None) -> dict[str, Any]:
        return super().options(max_tokens) | {"reasoning_budget": self._reasoning().budget_tokens}

    def chat_options(self) -> dict[str, Any]:
        """Arguments for `Chat`."""
        asked = self._reasoning()
        thinking, effort = asked.enabled, asked.effort
        if effort == "none" or thinking is False or asked.budget_tokens == 0:
            thinking, effort = False, None
        elif effort or asked.budget_tokens:
            thinking = True
        variables = self.chat_template_kwargs or {}
        return {"thinking": thinking, "effort": effort, "variables": variables}

    def _reasoning(self) -> Reasoning:
        """The spellings as one. Of two that say different things, the later here wins."""
        merged = Reasoning.model_construct(
            enabled=self.enable_thinking,
            effort=self.reasoning_effort,
            budget_tokens=self.reasoning_budget_tokens,
        )
        for given in (self.thinking, self.reasoning):
            if isinstance(given, bool):
                merged.enabled = given
            elif given:
                stated = vars(given) | {"enabled": given.is_on}
                merged = merged.model_copy(
                    update={k: v for k, v in stated.items() if v is not None}
                )
        return merged


class ContentPart(BodyPart):
    """One that has no text, such as an image, is shown to the model as a note."""

    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))


Content = str | list[ContentPart]


def text_of(content: str | Sequence[ContentPart] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(
        f"[{part.type}: left out, since this model reads only text]"
        if part.text is None
        else part.text
        for part in content
    )


def refuse_unreadable(last: str | Sequence[ContentPart] | None, chat: Sequence[Message]) -> None:
    """Refuse an image or the like in the `last` of the messages, if a user has just written that.

    A client cannot take back an earlier turn, nor what follows from a tool's result, so a refusal
    of those would end its conversation for good.
    """
    roles = [message.role for message in chat[-2:]]
    if isinstance(last, str | None) or roles[-1:] != ["user"] or "tool" in roles:
        return
    if kinds := [part.type for part in last if part.text is None]:
        raise InputError(
            f"This model reads only text, and the last message's part of type '{kinds[0]}' has "
            "none. Leave it out."
        )
