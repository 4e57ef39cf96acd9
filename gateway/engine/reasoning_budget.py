"""Closes a reply's reasoning once it has taken its budget of tokens."""

import sys
from collections.abc import Sequence

from gateway.text.codec import Codec
from gateway.text.reply import Syntax

_MAX_GRACE_TOKENS = 8  # in which to finish a character


class ReasoningBudget:
    """It looks at the reply only when the budget is reached, so until then decode runs freely."""

    def __init__(self, tokens: int, codec: Codec, syntax: Syntax) -> None:
        self._tokenizer, self._syntax = codec.tokenizer, syntax
        marks = syntax.reasoning_format
        opening = [] if syntax.reasoning == "open" else codec.guard.encode(marks.start)
        self._closing = codec.guard.encode("\n" + marks.closing)
        self.free_until = len(opening) + tokens
        self._grace_until = self.free_until + _MAX_GRACE_TOKENS

    def forced_token(self, output: Sequence[int]) -> int | None:
        if len(output) == self.free_until:
            text = self._tokenizer.decode(list(output), skip_special_tokens=False)
            if not self._is_reasoning(output, text):
                self.free_until = sys.maxsize
            elif text.endswith("\ufffd") and self.free_until < self._grace_until:
                self.free_until += 1
        forced = len(output) - self.free_until
        if forced == len(self._closing):
            self.free_until = sys.maxsize
        return self._closing[forced] if 0 <= forced < len(self._closing) else None

    def _is_reasoning(self, output: Sequence[int], text: str) -> bool:
        syntax, marks = self._syntax, self._syntax.reasoning_format

        def has(marker: str) -> bool:
            """One that has a token of its own is only quoted where it is spelt out."""
            token = syntax.marker_tokens.get(marker)
            return marker in text if token is None else token in output

        opens = text.lstrip().startswith(marks.start) and has(marks.start)
        return (opens or syntax.reasoning == "open") and not has(marks.end)
