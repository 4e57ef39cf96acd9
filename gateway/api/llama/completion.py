"""Read the bodies and write the replies of llama-server's `/completion` and `/infill`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pydantic import BaseModel, Field

from evener.pipeline.step import Sampling
from gateway.api.bodies import BodyList
from gateway.api.openai.common import DataEvents, logprobs_json, timings
from gateway.api.openai.completions import CompletionBody, TextBody
from gateway.api.replies import data
from gateway.engine.generation import Generation
from gateway.engine.input_processor import GenerateRequest
from gateway.text.chat import Json
from gateway.text.infill import Infill
from gateway.text.reply import Delta, Finish


class LlamaOptions(TextBody):
    return_tokens: bool | None = Field(None, description="Give the reply's token ids too.")
    response_fields: BodyList[str] | None = Field(
        None, description="Give only these, such as `content` or `timings/prompt_n`."
    )


class LlamaCompletionBody(CompletionBody, LlamaOptions):
    pass


class ExtraFile(BaseModel):
    filename: str = "file"
    text: str


class InfillBody(LlamaOptions):
    input_prefix: str
    input_suffix: str
    input_extra: BodyList[ExtraFile] | None = Field(None, description="The least relevant first.")
    prompt: str | None = Field(None, description="More of the prefix.")

    def requests(self) -> list[GenerateRequest]:
        """Return a fill-in-the-middle request for each of the `n` replies."""
        files = [(file.filename, file.text) for file in self.input_extra or ()]
        infill = Infill(self.input_prefix + (self.prompt or ""), self.input_suffix, files)
        return self.choices([GenerateRequest(infill, **self.options(self.max_tokens))])


def sampling_json(sampling: Sampling) -> Json:
    """Return the sampling settings under llama-server's names."""
    settings = dataclasses.asdict(sampling)
    del settings["dry_breakers"]
    settings["repeat_penalty"] = settings.pop("repetition_penalty")
    settings["logit_bias"] = [
        (token, False if bias == -math.inf else bias) for token, bias in sampling.logit_bias
    ]
    settings["n_probs"] = settings.pop("top_logprobs") or 0
    settings["repeat_last_n"] = -1 if sampling.repeat_last_n is None else sampling.repeat_last_n
    return settings


class LlamaWriter(DataEvents):
    def __init__(
        self, generations: Sequence[Generation], model: str, context: int, body: LlamaOptions
    ) -> None:
        """Write the replies of `generations`, one after another, in llama-server's format.

        `context` is the most tokens that a request may have. One that reaches it is `truncated`.
        """
        self._generations = generations
        self._model = model
        self._context = context
        self._body = body
        self._done: list[Json] = []  # the last object of each generation that has ended
        self._sent_tokens = 0  # of the generation that is being written

    def whole(self, parts: Sequence[Delta], finish: Finish) -> Json | list[Json]:
        """Add a finished generation. Return its object, or with several a list of those so far.

        A completion has only plain text, so `parts` holds at most one delta.
        """
        self._finish(parts[0] if parts else Delta("text", ""), finish)
        return self._done if len(self._generations) > 1 else self._done[0]

    def start(self) -> Iterable[bytes]:
        return ()

    def add(self, delta: Delta) -> Iterator[bytes]:
        """Yield the server-sent event for one more piece of the reply."""
        yield data(self._part(delta, delta.end_token))

    def empty_event(self) -> Json:
        """Return a chunk that adds nothing to the reply, to carry a prefill's progress."""
        return self._part(Delta("text", ""), self._sent_tokens)

    def end(self, finish: Finish) -> Iterator[bytes]:
        """Yield a reply's last server-sent event, which has no text and tells how it ended."""
        self._finish(Delta("text", ""), finish)
        yield data(self._done[-1])

    def _part(self, delta: Delta, end_token: int) -> Json:
        """Return the JSON object that carries `delta`, for the generation being written.

        Its tokens are the reply's unsent ones before index `end_token`, which now count as sent.
        """
        generation = self._generations[len(self._done)]
        tokens = generation.tokens[self._sent_tokens : end_token]
        self._sent_tokens += len(tokens)
        part = {
            "index": len(self._done),
            "content": delta.text,
            "tokens": tokens if self._body.return_tokens or self._body.stream else [],
            "stop": False,
            "tokens_predicted": self._sent_tokens,
            "tokens_evaluated": generation.prompt_tokens,
        }
        if delta.logprobs:
            part["completion_probabilities"] = logprobs_json(
                delta.logprobs, self._body.post_sampling_probs
            )
        return part

    def _finish(self, delta: Delta, finish: Finish) -> None:
        """Append the current generation's closing JSON object to `_done`, and move on to the next.

        The object has `delta`'s text, the settings, the timings and why the reply stopped, or only
        those fields that the body's `response_fields` names.
        """
        was_cut = finish.reason == "length"
        generation = self._generations[len(self._done)]
        settings = sampling_json(generation.sampling)
        settings["n_predict"] = settings["max_tokens"] = generation.max_tokens
        last = self._part(delta, len(generation.tokens)) | {
            "stop": True,
            "model": self._model,
            "generation_settings": settings,
            "truncated": finish.prompt_tokens + finish.completion_tokens >= self._context,
            "stop_type": "limit" if was_cut else "word" if finish.stop_string else "eos",
            "stopping_word": finish.stop_string,
            "tokens_cached": finish.cached_tokens,
            "timings": timings(finish),
        }
        if paths := self._body.response_fields:
            last = {path: value for path in paths if (value := _value_at(last, path)) is not None}
        self._done.append(last)
        self._sent_tokens = 0


def _value_at(value: Any, path: str) -> Any:
    """Return the value at a path such as `timings/prompt_n`, or None if there is none."""
    for key in path.split("/"):
        value = value.get(key) if isinstance(value, dict) else None
    return value
