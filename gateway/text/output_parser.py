"""Turns a reply's tokens into deltas of reasoning, answer and tool calls."""

from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from evener.pipeline.step import Logprobs
from gateway.text.reply import Delta, Syntax, TokenLogprob
from gateway.text.text_parser import TextParser

_CONTEXT_TOKENS = 4  # some tokenizers drop a space at the start of whatever they decode


class OutputParser:
    """Detokenises a reply for a `TextParser`, and attaches log probabilities.

    Only the answer's text has those, each with the delta that its token ends in.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        syntax: Syntax,
        token_bytes: Callable[[int], bytes],
        after: Sequence[int] = (),
    ) -> None:
        self.text = TextParser(syntax)
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._detokenizer, self._token_bytes = Detokenizer(tokenizer, after), token_bytes
        self._markers = {token: marker for marker, token in syntax.marker_tokens.items()}
        self._unsent: list[TokenLogprob] = []

    def push(self, token: int, logprobs: Logprobs | None = None) -> list[Delta]:
        parser = self.text
        if (marker := self._markers.get(token)) or (special := self._special(token)):
            deltas = parser.push(self._detokenizer.flush())
            deltas += parser.push_marker(marker) if marker else parser.push_special(special)
        else:
            deltas = parser.push(self._detokenizer.push(token))
        if parser.part == "reasoning":
            self.reasoning_tokens += 1
        if logprobs is None:
            return deltas
        top = tuple(
            TokenLogprob(self._token_bytes(id), value, (), id) for id, value in logprobs.top
        )
        self._unsent.append(TokenLogprob(self._token_bytes(token), logprobs.chosen, top, token))
        return self._with_logprobs(deltas)

    def close(self) -> list[Delta]:
        deltas = self._with_logprobs(self.text.push(self._detokenizer.flush()) + self.text.close())
        if self._unsent and not (self.text.stopped or self.text.calls):
            deltas += self._with_logprobs([Delta("text", "")])  # of tokens that have no text
        return deltas

    def _special(self, token: int) -> str:
        """Its text, if it is one that decoding leaves out."""
        is_left_out = not self._tokenizer.decode([token])
        return self._tokenizer.decode([token], skip_special_tokens=False) if is_left_out else ""

    def _with_logprobs(self, deltas: list[Delta]) -> list[Delta]:
        for index, delta in enumerate(deltas):
            if delta.part == "text":
                deltas[index] = Delta("text", delta.text, tuple(self._unsent))
                self._unsent.clear()
        if self.text.part != "text" or self.text.ends_in_markup:
            self._unsent.clear()
        return deltas


class Detokenizer:
    """Turns tokens into text as they come, and holds back a character that is split over several.

    The library's `DecodeStream` cannot flush, and raises on some byte tokens that are not UTF-8.
    """

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int]) -> None:
        """`after` holds the tokens that the text continues, if any."""
        self._tokenizer = tokenizer
        self._window = list(after[-_CONTEXT_TOKENS:])  # decoded tokens, then undecoded ones
        self._decoded = len(self._window)

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._undecoded_text()
        # The next token may complete the character.
        return "" if text.endswith("\ufffd") else self._release(text)

    def flush(self) -> str:
        return self._release(self._undecoded_text())

    def _undecoded_text(self) -> str:
        before = self._tokenizer.decode(self._window[: self._decoded])
        return str(self._tokenizer.decode(self._window)[len(before) :])

    def _release(self, text: str) -> str:
        if text:
            del self._window[: self._decoded]
            self._decoded = len(self._window)
        return text
