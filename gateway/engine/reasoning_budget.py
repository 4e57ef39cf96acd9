"""Close a reply's reasoning once it has taken its budget of tokens."""

import sys
from collections.abc import Sequence

from gateway.text.codec import Codec
from gateway.text.detokenizer import Detokenizer
from gateway.text.reply import Syntax

_MAX_GRACE_TOKENS = 8  # in which to finish a character


class ReasoningBudget:
    """Once spent, a budget forces the tokens that end a reply's reasoning, if it still reasons.

    It looks at the reply only then, so the stages decode without the gateway until that point.
    """

    def __init__(self, tokens: int, codec: Codec, syntax: Syntax) -> None:
        """Allow a reply this many `tokens` of reasoning, not counting the tag that opens it.

        `syntax` has the reasoning's tags, and says whether the prompt has already opened it.
        """
        self._tokenizer = codec.tokenizer
        self._syntax = syntax
        marks = syntax.reasoning_format
        opening = [] if syntax.reasoning == "open" else codec.guard.encode(marks.start)
        self._closing = codec.guard.encode("\n" + marks.closing)
        self.free_until = len(opening) + tokens  # no token is forced in a shorter reply
        self._grace_until = self.free_until + _MAX_GRACE_TOKENS

    def forced_token(self, output: Sequence[int]) -> int | None:
        """Return the token that must follow the reply `output` to close its reasoning, if any.

        Tokens are forced once the reply has `free_until` of them. That length is put off to finish
        a split character, and for good once the reasoning is over.
        """
        if len(output) == self.free_until:
            detokenizer = Detokenizer(self._tokenizer)
            text = "".join(map(detokenizer.push, output))
            if not self._is_reasoning(output, text):
                self.free_until = sys.maxsize
            elif detokenizer.is_mid_character and self.free_until < self._grace_until:
                self.free_until += 1
        forced_so_far = len(output) - self.free_until
        if forced_so_far == len(self._closing):
            self.free_until = sys.maxsize
        return self._closing[forced_so_far] if 0 <= forced_so_far < len(self._closing) else None

    def _is_reasoning(self, output: Sequence[int], text: str) -> bool:
        """Return whether the reply, given as tokens and as text, is still inside its reasoning."""
        syntax = self._syntax
        marks = syntax.reasoning_format

        def has(marker: str) -> bool:
            """Return whether the reply has a tag. One that has its own token must be that token."""
            token = syntax.marker_tokens.get(marker)
            return marker in text if token is None else token in output

        opens = text.lstrip().startswith(marks.start) and has(marks.start)
        return (opens or syntax.reasoning == "open") and not has(marks.end)
