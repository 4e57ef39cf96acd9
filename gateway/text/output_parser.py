"""Turn a reply's tokens into deltas of reasoning, answer and tool calls."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from evener.pipeline.step import Logprobs
from gateway.text.detokenizer import Detokenizer
from gateway.text.reply import Delta, Syntax, TokenLogprob
from gateway.text.text_parser import TextParser


class OutputParser:
    """This parser detokenises a reply for a `TextParser`, and attaches log probabilities.

    Only the answer's text has those, each with the delta that its token ends in.
    """

    def __init__(self, tokenizer: Tokenizer, syntax: Syntax, before: Sequence[int] = ()) -> None:
        """`before` has the prompt's tokens if the reply continues their text, and is else empty."""
        self.text = TextParser(syntax)
        self.reasoning_tokens = 0
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, before)
        self._markers = {token: marker for marker, token in syntax.marker_tokens.items()}
        self._unsent: list[TokenLogprob] = []

    def push(self, token: int, logprobs: Logprobs | None = None) -> list[Delta]:
        """Add a token, and return the deltas that it completes."""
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
        token_bytes = self._detokenizer.token_bytes
        top = tuple(TokenLogprob(token_bytes(id), value, (), id) for id, value in logprobs.top)
        self._unsent.append(TokenLogprob(token_bytes(token), logprobs.chosen, top, token))
        return self._with_logprobs(deltas)

    def close(self) -> list[Delta]:
        """End the reply, and return the deltas of all that was still held back."""
        deltas = self._with_logprobs(self.text.push(self._detokenizer.flush()) + self.text.close())
        if self._unsent and not (self.text.stopped or self.text.calls):
            deltas += self._with_logprobs([Delta("text", "")])  # of tokens that have no text
        return deltas

    def _special(self, token: int) -> str:
        """Return the text of a special token, which decoding leaves out, or "" for any other."""
        is_left_out = not self._tokenizer.decode([token])
        return self._tokenizer.decode([token], skip_special_tokens=False) if is_left_out else ""

    def _with_logprobs(self, deltas: list[Delta]) -> list[Delta]:
        """Attach the unsent tokens' logprobs to the first delta of answer text, and return all.

        Logprobs of tokens that turned out to be reasoning, tool calls or markup are dropped.
        """
        for index, delta in enumerate(deltas):
            if delta.part == "text":
                deltas[index] = Delta("text", delta.text, tuple(self._unsent))
                self._unsent.clear()
        if self.text.part != "text" or self.text.ends_in_markup:
            self._unsent.clear()
        return deltas
