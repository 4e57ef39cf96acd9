"""Read the requests and write the replies of OpenAI's Completions API."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from evener.errors import InputError
from gateway.api.bodies import BodyList, TokenIds
from gateway.api.openai.common import ChoiceBody, ChoiceWriter, Completion, logprobs_json
from gateway.api.replies import data
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Json
from gateway.text.infill import Infill
from gateway.text.reply import Delta, Finish

_Prompts = Annotated[BodyList[str | TokenIds], Field(max_length=4096)]


class TextBody(ChoiceBody):
    """What is asked of any completion of plain text."""

    n_indent: int | None = Field(
        None, ge=0, le=4096, description="End at the first new line that is indented less."
    )
    t_max_predict_ms: float | None = Field(
        None, description="End at the first newline after this much decoding."
    )

    def options(self, max_tokens: int | None) -> dict[str, Any]:
        """Return the arguments for `GenerateRequest`, with llama-server's indent and time limits.

        `max_tokens` is from the API's own field for the reply's limit.
        """
        limits = {"min_indent": self.n_indent or 0, "max_decode_ms": self.t_max_predict_ms or 0}
        return super().options(max_tokens) | limits


class CompletionBody(TextBody):
    prompt: str | TokenIds | _Prompts = Field(
        union_mode="left_to_right", description="Text or token ids, or a list of such prompts."
    )
    suffix: str | None = Field(None, description="What follows the reply, for fill-in-the-middle.")
    logprobs: int | bool | None = Field(None, description="How many alternatives to give.")

    @property
    def alternatives(self) -> int | None:
        """Return how many other tokens to give with each logprob, or None for no logprobs."""
        is_off = self.logprobs is None or self.logprobs is False
        return super().alternatives if is_off else int(self.logprobs or 0)

    def requests(self) -> list[GenerateRequest]:
        """Return a request for each reply: `n` for each of the body's prompts."""
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        prompts = [given] if is_one else given
        if self.suffix:
            if not all(isinstance(prompt, str) for prompt in prompts):
                raise InputError("With a suffix, the prompt must be text and not token ids.")
            prompts = [Infill(prompt, self.suffix) for prompt in prompts]
        options = self.options(self.max_tokens)
        return self.choices([GenerateRequest(prompt, **options) for prompt in prompts])


class CompletionWriter(ChoiceWriter):
    def __init__(self, id: str, model: str, body: CompletionBody, choices: int) -> None:
        super().__init__(f"cmpl-{id}", "text_completion", model, body, choices)
        self._offsets = [0] * choices  # of each choice's next token, in characters

    def whole(self, parts: Sequence[Delta], finish: Finish) -> Completion:
        return self._whole(self._content(parts[0]) if parts else {"text": ""}, finish)

    def start(self) -> Iterable[bytes]:
        return ()

    def add(self, delta: Delta) -> Iterator[bytes]:
        yield data(self._choice(self._content(delta)))

    def empty_event(self) -> Completion:
        """Return a chunk that adds nothing to the reply, to carry a prefill's progress."""
        return self._choice({"text": ""})

    def end(self, finish: Finish) -> Iterator[bytes]:
        """Return the events that end one streamed reply."""
        return self._last({"text": ""}, finish)

    def _content(self, delta: Delta) -> Json:
        """Return a choice's text, with any logprobs in the Completions API's own form."""
        if not delta.logprobs:
            return {"text": delta.text}
        index = len(self._finishes)
        offsets = []
        for each in delta.logprobs:
            offsets.append(self._offsets[index])
            # Each character has one byte that is not a UTF-8 continuation byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in each.token)
        logprobs = {
            "tokens": [each.text for each in delta.logprobs],
            "token_logprobs": [each.logprob for each in delta.logprobs],
            # Reversed, so that of tokens that print alike the likeliest is kept.
            "top_logprobs": [
                {other.text: other.logprob for other in reversed(each.top)}
                for each in delta.logprobs
            ],
            "text_offset": offsets,
            "content": logprobs_json(delta.logprobs, self._as_probs),  # as in llama-server
        }
        return {"text": delta.text, "logprobs": logprobs}
