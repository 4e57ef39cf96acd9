"""OpenAI's Completions."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import Field, StrictInt

from evener.errors import InputError
from gateway.api.openai.common import ChoiceBody, ChoiceWriter, Completion
from gateway.api.replies import data
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Json
from gateway.text.reply import Delta, Finish


class CompletionBody(ChoiceBody):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] = Field(
        union_mode="left_to_right", description="Text or token ids, alone or in a list of one."
    )
    logprobs: int | bool | None = Field(None, description="How many alternatives to give.")

    def request(self) -> GenerateRequest:
        top_logprobs = None if self.logprobs is False else self.logprobs and int(self.logprobs)
        return GenerateRequest(
            self._only_prompt(), self.max_tokens, top_logprobs=top_logprobs, **self.options()
        )

    def _only_prompt(self) -> Any:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return self.prompt
        if len(self.prompt) > 1:
            raise InputError(f"prompt holds {len(self.prompt)} prompts. Send one in each request.")
        return self.prompt[0]


class CompletionWriter(ChoiceWriter):
    def __init__(self, id: str, model: str, body: CompletionBody) -> None:
        super().__init__(f"cmpl-{id}", "text_completion", model, body)
        self._offset = 0  # of the next token, in characters of the reply

    def whole(self, parts: Sequence[Delta], finish: Finish) -> Completion:
        return self._whole(self._content(parts[0]) if parts else {"text": ""}, finish)

    def start(self) -> Iterable[bytes]:
        return ()

    def add(self, delta: Delta) -> Iterator[bytes]:
        yield data(self._choice(self._content(delta)))

    def end(self, finish: Finish) -> Iterator[bytes]:
        return self._last({"text": ""}, finish)

    def _content(self, delta: Delta) -> Json:
        if not delta.logprobs:
            return {"text": delta.text}
        offsets = []
        for each in delta.logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in each.token)  # first bytes in UTF-8
        logprobs = {
            "tokens": [each.text for each in delta.logprobs],
            "token_logprobs": [each.logprob for each in delta.logprobs],
            # Reversed, so that of tokens that print alike the likeliest is kept.
            "top_logprobs": [
                {other.text: other.logprob for other in reversed(each.top)}
                for each in delta.logprobs
            ],
            "text_offset": offsets,
        }
        return {"text": delta.text, "logprobs": logprobs}
