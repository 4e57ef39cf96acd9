"""The request bodies of all the APIs have these parts in common."""

import abc
import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
)

from evener.errors import InputError
from evener.pipeline.step import ALL_TOKENS
from gateway.api.other_fields import check_other_fields
from gateway.text import images
from gateway.text.chat import Message

Element = TypeVar("Element")

# Each of llama-server's samplers that Evener has: its letter, its names, and what turns it off.
_SAMPLERS: list[tuple[str, set[str], dict[str, float]]] = [
    ("k", {"topk"}, {"top_k": 0}),
    ("p", {"topp", "nucleus"}, {"top_p": 1}),
    ("m", {"minp"}, {"min_p": 0}),
    ("s", {"topnsigma"}, {"top_n_sigma": 0}),
    ("t", {"temperature", "temp"}, {"temperature": 1}),
    ("e", {"penalties"}, {"repeat_last_n": 0}),
    ("y", {"typp", "typ", "typical", "typicalp"}, {"typical_p": 1}),
    ("x", {"xtc"}, {"xtc_probability": 0}),
    ("d", {"dry"}, {"dry_multiplier": 0}),
]


def _unless_minus_one(value: int) -> int | None:
    """Return None for -1, which llama-server's clients send to mean the server's default."""
    return None if value == -1 else value


# llama-server's clients send -1 for "as the server sees fit".
Limit = Annotated[int, Field(ge=-1), AfterValidator(_unless_minus_one)] | None
# Validation stops at a collection's first fault, since a million would take seconds to describe.
BodyList = Annotated[list[Element], Field(fail_fast=True)]
BodyDict = Annotated[dict[str, Element], Field(fail_fast=True)]
TokenIds = BodyList[StrictInt]
Bias = StrictBool | float


def _window(tokens: int | None) -> int | None:
    """Return the length of a penalty's window, for which llama-server's -1 means all tokens."""
    return ALL_TOKENS if tokens == -1 else tokens


def _id_or_text(key: str) -> int | str:
    """Read a key of `logit_bias`: a token id if it is a number, and otherwise text."""
    return int(key) if re.fullmatch(r"-?[0-9]{1,20}", key) else key


class MessagePart(BaseModel, abc.ABC):
    """One of the items that a chat's body lists, which stands for one message."""

    @abc.abstractmethod
    def to_message(self) -> Message: ...

    @functools.cached_property
    def message(self) -> Message:
        """Return `to_message()`, computed once, so that requests that repeat the item share it."""
        return self.to_message()


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="Any name reaches the one model being served.")
    stream: bool | None = None
    n_predict: Limit = Field(
        None,
        validation_alias=AliasChoices("n_predict", "num_predict", "max_new_tokens"),
        description="As this API's own limit on the reply.",
    )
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
    typical_p: float | None = Field(None, description="1 and more keep all.")
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = Field(None, description="Less than 1 stands for the default.")
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = Field(None, description="DRY's window; -1 is all.")
    dry_sequence_breakers: BodyList[str] | None = None
    samplers: Annotated[str | BodyList[str], Field(max_length=64)] | None = Field(
        None, description="llama-server's names or letters. Those left out are off."
    )
    logit_bias: BodyDict[Bias] | BodyList[tuple[StrictInt | str, Bias]] | None = Field(
        None, description="By token id or by text, as an object or as pairs. false bans."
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
        """Return the body's generation settings as keyword arguments for `GenerateRequest`.

        `max_tokens` is from the API's own field for the reply's limit, and overrides `n_predict`.
        Values that mean "off" are normalised, as a `top_k` of -1 is to 0, and a sampling setting
        that was not given is None. This raises if the body has an unsupported field.
        """
        check_other_fields(self.model_extra or {})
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
            "repeat_last_n": _window(self.repeat_last_n),
            "typical_p": self.typical_p and min(self.typical_p, 1),
            "xtc_probability": self.xtc_probability,
            "xtc_threshold": self.xtc_threshold,
            "dry_multiplier": self.dry_multiplier,
            "dry_base": None if (self.dry_base or 0) < 1 else self.dry_base,
            "dry_allowed_length": self.dry_allowed_length,
            "dry_penalty_last_n": _window(self.dry_penalty_last_n),
            "dry_sequence_breakers": self.dry_sequence_breakers,
            "logit_bias": self._biases(),
            "seed": self.seed,
            "ignore_eos": bool(self.ignore_eos),
            "cache_prompt": self.cache_prompt is not False,
            "cache_salt": self.cache_salt or "",
        } | self._samplers_left_out()

    def _biases(self) -> dict[int | str, float]:
        """Return `logit_bias` by token id or text. A bias of `false` bans the token."""
        given = self.logit_bias or []
        pairs = given if isinstance(given, list) else [(_id_or_text(k), given[k]) for k in given]
        return {key: -math.inf if bias is False else bias for key, bias in pairs}

    def _samplers_left_out(self) -> dict[str, float]:
        """Return the settings that turn off each sampler that `samplers` does not name.

        `samplers` is a list of llama-server's names, or a string with one letter for each sampler.
        """
        if self.samplers is None:
            return {}
        named = {re.sub("[-_]", "", each.lower()) for each in self.samplers}
        return {
            setting: value
            for letter, names, off in _SAMPLERS
            if named.isdisjoint({letter, *names})
            for setting, value in off.items()
        }


class Reasoning(BaseModel):
    """Anthropic's `thinking`, or OpenAI's and OpenRouter's `reasoning`."""

    type: str | None = Field(None, description="Any but disabled lets the model think.")
    enabled: bool | None = None
    effort: str | None = None
    budget_tokens: Limit = Field(None, validation_alias=AliasChoices("budget_tokens", "max_tokens"))

    @property
    def is_on(self) -> bool | None:
        """Return whether reasoning is asked for, or None if unsaid. `type` overrides `enabled`."""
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
        """Return the arguments for `GenerateRequest` that any body has, and the reasoning budget.

        `max_tokens` is from the API's own field for the reply's limit.
        """
        return super().options(max_tokens) | {"reasoning_budget": self._reasoning().budget_tokens}

    def chat_options(self) -> dict[str, Any]:
        """Return the arguments for `Chat` that concern reasoning and the template's variables.

        An effort of "none" or a budget of 0 turns thinking off. Any other effort or budget turns it
        on, unless the request turns it off explicitly.
        """
        asked = self._reasoning()
        thinking = asked.enabled
        effort = asked.effort
        if effort == "none" or thinking is False or asked.budget_tokens == 0:
            thinking = False
            effort = None
        elif effort or asked.budget_tokens:
            thinking = True
        variables = self.chat_template_kwargs or {}
        return {"thinking": thinking, "effort": effort, "variables": variables}

    def _reasoning(self) -> Reasoning:
        """Merge the settings for reasoning. `reasoning` beats `thinking`, which beats the rest."""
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
                update = {name: value for name, value in stated.items() if value is not None}
                merged = merged.model_copy(update=update)
        return merged


class ImageUrl(BaseModel):
    url: str = Field(description="A `data:` URL in base64. Nothing is fetched.")


class ContentPart(BaseModel):
    """A part that is neither text nor an image, such as a PDF, is shown to the model as a note."""

    type: str
    text: str | None = Field(None, validation_alias=AliasChoices("text", "refusal"))
    image_url: ImageUrl | str | None = None

    @property
    def is_image(self) -> bool:
        return self.type in ("image_url", "input_image", "image")

    @property
    def address(self) -> str:
        """Return the image's URL, or "" if the part has none."""
        return self.image_url.url if isinstance(self.image_url, ImageUrl) else self.image_url or ""

    def as_text(self) -> str:
        """Return the part's text, a placeholder that holds an image's URL, or else a note.

        The note tells the model that a part which cannot be read, such as a PDF, was left out.
        """
        if self.is_image:
            return images.as_text(self.address)
        if self.text is None:
            return f"[{self.type}: left out, since Evener reads only text and images]"
        return self.text


Content = str | BodyList[ContentPart]


class UnknownPart(BaseModel):
    """An item or a block that only its provider can read. The model is shown a note of it."""

    type: Literal["unknown"]
    kind: str = "unknown"

    @property
    def note(self) -> str:
        """Return the text that the model is shown in place of this part."""
        return f"[{self.kind:.64}: left out, since only the server that made it can read it]"


def or_unknown(union: Any) -> Callable[[Any], Any]:
    """Return a validator that rewrites a part of an unknown `type` as an `UnknownPart`'s JSON.

    `union` is a union of pydantic models, whose `type` literals are the known types. A client sends
    back all that a provider once gave it, so a refusal would end its conversation.
    """
    literals = (member.model_fields["type"].annotation for member in get_args(union))
    known = {kind for literal in literals for kind in get_args(literal)}

    def validate(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        is_unknown = isinstance(kind, str) and kind not in known
        return {"type": "unknown", "kind": kind} if is_unknown else part

    return validate


def text_of(content: str | Sequence[ContentPart] | None) -> str:
    """Return a message's content as one text, with a placeholder where each image stands."""
    if content is None or isinstance(content, str):
        return content or ""
    return images.join_parts([part.as_text() for part in content])


def refuse_unreadable(last: str | Sequence[ContentPart] | None, chat: Sequence[Message]) -> None:
    """Raise if a user's new message has a part that is neither text nor an image, such as a PDF.

    `last` has the parts of the request's last message that are to be checked, and `chat` is all its
    messages, converted. Earlier turns, and what follows a tool's result, are never refused: a
    client cannot take those back, so a refusal would end its conversation for good.
    """
    roles = [message.role for message in chat[-2:]]
    if isinstance(last, str | None) or roles[-1:] != ["user"] or "tool" in roles:
        return
    if kinds := [part.type for part in last if part.text is None and not part.is_image]:
        raise InputError(
            f"Evener reads only text and images, and the last message has a part of type "
            f"'{kinds[0]}'. Leave it out."
        )
