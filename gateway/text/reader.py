"""Turns a reply's tokens into deltas."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from evener.pipeline.step import Logprobs
from gateway.text.events import Delta, TokenLogprob
from gateway.text.parser import ReplyParser
from gateway.text.stream import TextStream
from gateway.text.syntax import Syntax


class ReplyReader:
    """Only the answer's text has log probabilities, each with the delta that its token ends in."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax,
        token_bytes: Callable[[int], bytes],
        after: Sequence[int] = (),
    ) -> None:
        self.parser = ReplyParser(syntax)
        self.reasoning_tokens = 0
        self._text, self._token_bytes = TextStream(tokenizer, after), token_bytes
        self._markers = {token: marker for marker, token in syntax.marker_tokens.items()}
        self._unsent: list[TokenLogprob] = []

    def push(self, token: int, logprobs: Logprobs | None = None) -> list[Delta]:
        parser = self.parser
        if token in self._markers:
            deltas = parser.push(self._text.flush()) + parser.push_marker(self._markers[token])
        else:
            deltas = parser.push(self._text.push(token))
        self.reasoning_tokens += parser.part == "reasoning"
        if logprobs is None:
            return deltas
        top = tuple(TokenLogprob(self._token_bytes(id), value) for id, value in logprobs.top)
        self._unsent.append(TokenLogprob(self._token_bytes(token), logprobs.chosen, top))
        return self._with_logprobs(deltas)

    def close(self) -> list[Delta]:
        deltas = self._with_logprobs(self.parser.push(self._text.flush()) + self.parser.close())
        if self._unsent and not (self.parser.stopped or self.parser.calls):
            deltas += self._with_logprobs([Delta("text", "")])  # of tokens that have no text
        return deltas

    def _with_logprobs(self, deltas: list[Delta]) -> list[Delta]:
        for index, delta in enumerate(deltas):
            if delta.part == "text":
                deltas[index] = Delta("text", delta.text, tuple(self._unsent))
                self._unsent.clear()
        if self.parser.part != "text":
            self._unsent.clear()
        return deltas
