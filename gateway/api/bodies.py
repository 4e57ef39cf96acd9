"""What the request bodies of all the APIs have in common."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from evener.errors import InputError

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


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="Any name reaches the one model being served.")
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = Field(None, description="0 and -1 keep all.")
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    ignore_eos: bool | None = None

    def sampling(self) -> dict[str, Any]:
        """Arguments for `GenerateRequest`."""
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in _UNSUPPORTED.get(name, (value,)):
                raise InputError(f"Evener does not support '{name}'. Leave it out.")
        return {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(0, self.top_k),
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": self.logit_bias or {},
            "seed": self.seed,
            "ignore_eos": bool(self.ignore_eos),
        }


class ChatBody(Body):
    chat_template_kwargs: dict[str, Any] | None = Field(
        None, description="Variables for the model's chat template."
    )


class TextPart(BaseModel):
    type: Literal["text", "input_text", "output_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ResultPart(BaseModel):
    """Part of what a tool returned.

    Agents cannot take a result back, so a 400 for an image in one would end their conversation.
    """

    type: str
    text: str | None = None


Content = str | list[Annotated[TextPart | RefusalPart, Field(discriminator="type")]]
ResultContent = str | list[ResultPart]


def text_of(content: str | Sequence[TextPart | RefusalPart | ResultPart] | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(
        f"[{part.type}: left out, since this model reads only text]"
        if part.text is None
        else part.text
        for part in content
    )
