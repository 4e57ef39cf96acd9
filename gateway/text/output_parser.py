"""Turns a reply's tokens into deltas of reasoning, answer and tool calls."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence

from tokenizers import Tokenizer

from evener.pipeline.step import Logprobs
from gateway.text.chat import Tool
from gateway.text.reply import END_THINK, THINK, Call, Delta, Part, Syntax, TokenLogprob, joined
from gateway.text.scanner import Parsing, Scanner

_CONTEXT_TOKENS = 4  # some tokenizers drop a space at the start of whatever they decode
# Precedes a marker that came as its own token. No tokenizer decodes to half a surrogate pair,
# so a model that only quotes "</think>" goes on reasoning.
_IS_TOKEN = "\ud800"
_NEWLINES = re.compile(r"\n*")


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
        self._detokenizer, self._token_bytes = Detokenizer(tokenizer, after), token_bytes
        self._markers = {token: marker for marker, token in syntax.marker_tokens.items()}
        self._unsent: list[TokenLogprob] = []

    def push(self, token: int, logprobs: Logprobs | None = None) -> list[Delta]:
        parser = self.text
        if token in self._markers:
            deltas = parser.push(self._detokenizer.flush()) + parser.push_marker(
                self._markers[token]
            )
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

    def _with_logprobs(self, deltas: list[Delta]) -> list[Delta]:
        for index, delta in enumerate(deltas):
            if delta.part == "text":
                deltas[index] = Delta("text", delta.text, tuple(self._unsent))
                self._unsent.clear()
        if self.text.part != "text":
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


class TextParser:
    """Sorts text into reasoning, answer and tool calls, and ends it at a stop string."""

    def __init__(self, syntax: Syntax) -> None:
        self.tools: Mapping[str, Tool] = {tool.name: tool for tool in syntax.tools}
        self.part: Part = "text"  # the one being parsed
        self.calls = 0
        self.call_is_open = False
        self.stopped = False  # at a stop string, or after the only call allowed
        self.stop_string = ""
        self._syntax, self._scanner = syntax, Scanner()
        self._tool_parser = syntax.tool_parser if self.tools else None
        self._openers = tuple(self._tool_parser.openers if self._tool_parser else ())
        self._awaited = ""  # the marker that would begin or end the reasoning now
        self._space = ""  # held back, since it is dropped if its part ends here
        self._deltas: list[Delta] = []
        self._parsing = self._parse()
        self.push("")

    def push(self, text: str) -> list[Delta]:
        self._scanner.buffer += text
        next(self._parsing, None)
        deltas, self._deltas = self._deltas, []
        return joined(deltas) if len(deltas) > 1 else deltas

    def push_marker(self, marker: str) -> list[Delta]:
        """Add one of the syntax's marker tokens."""
        may_end_reasoning = self._awaited == END_THINK and marker in self._openers
        return self.push(
            _IS_TOKEN + marker if may_end_reasoning or marker == self._awaited else marker
        )

    def close(self) -> list[Delta]:
        self._scanner.ended = True
        return self.push("")

    def begin_call(self, name: str) -> None:
        if not self.stopped:
            self.part, self._space = Call(self.calls, f"call_{secrets.token_hex(12)}", name), ""
            self.calls += 1
            self.call_is_open, self._awaited = True, ""
            self._deltas.append(Delta(self.part, ""))

    def add_arguments(self, text: str) -> None:
        if (text := text.replace(_IS_TOKEN, "")) and not self.stopped:
            self._deltas.append(Delta(self.part, text))

    def end_call(self) -> None:
        self.call_is_open, self.stopped = False, not self._syntax.parallel_calls

    def _parse(self) -> Parsing[None]:
        if (yield from self._reasoning_opens()):
            yield from self._parse_reasoning()
        yield from self._parse_answer()
        if self._space:
            self._deltas.append(Delta("text", self._space))

    def _reasoning_opens(self) -> Parsing[bool]:
        if self._syntax.reasoning != "possible":
            return self._syntax.reasoning == "open"
        self._awaited = THINK
        yield from self._scanner.span()
        if not (opens := bool((yield from self._scanner.take(self._spelling(THINK))))):
            self._scanner.rewind()
        self._awaited = ""
        return opens

    def _parse_reasoning(self) -> Parsing[None]:
        """It ends at its tag, or at a call that an opener's own token begins."""
        openers = [_IS_TOKEN + opener for opener in self._openers]
        ends = [self._spelling(END_THINK), *openers]
        self.part, self._awaited = "reasoning", END_THINK
        yield from self._scanner.span()
        while (found := (yield from self._scanner.until(ends, self._add))) in openers:
            if (yield from self._parse_call(found.removeprefix(_IS_TOKEN))):
                break
        self._awaited = self._space = ""
        yield from self._scanner.span(_NEWLINES)
        self.part = "text"

    def _parse_answer(self) -> Parsing[None]:
        stop = [text for text in self._syntax.stop if text]
        ends = [*stop, *self._openers]
        while not self.stopped and (found := (yield from self._scanner.until(ends, self._add))):
            if found in stop:
                self.stopped, self.stop_string = True, found
            else:
                yield from self._parse_call(found)

    def _parse_call(self, opener: str) -> Parsing[bool]:
        """Returns whether one follows. If not, the opener is more of the part being parsed."""
        if self._tool_parser and (yield from self._tool_parser.parse(opener, self._scanner, self)):
            yield from self._scanner.span()
            self.part = "text"
            return True
        self._scanner.rewind()
        self._add(opener)
        return False

    def _spelling(self, marker: str) -> str:
        return _IS_TOKEN + marker if marker in self._syntax.marker_tokens else marker

    def _add(self, text: str) -> None:
        text = text.replace(_IS_TOKEN, "")
        if self.tools or self.part == "reasoning":
            whole = self._space + text
            text = whole.rstrip()
            self._space = whole[len(text) :]
        if text:
            self._deltas.append(Delta(self.part, text))
