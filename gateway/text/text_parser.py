"""Sort a reply's text into reasoning, answer and tool calls, and end it at a stop string."""

import difflib
import re
import secrets

from gateway.text.markup import around_token, is_tag, pieces
from gateway.text.reply import Call, Delta, Part, Syntax, joined
from gateway.text.scanner import Parsing, Scanner
from gateway.text.tool_calls.parser import CallParser

_NEWLINES = re.compile(r"\n*")
_MAX_HEADER_CHARACTERS = 64


class TextParser:
    """This parser reads a reply as it streams. The parts are the same wherever the text is cut."""

    def __init__(self, syntax: Syntax) -> None:
        self.part: Part = "text"  # the one being parsed
        self.calls = 0
        self.call_is_open = False
        self.stopped = False  # at a stop string, after the only call allowed, or in a broken call
        self.stop_string = ""
        self._syntax = syntax
        self._marks = syntax.reasoning_format
        self._scanner = Scanner()
        self._tool_format = format = syntax.tool_format if syntax.tools else None
        self._openers = format.openers if format else ()
        self._call_parser = format and CallParser(
            self._scanner, format, syntax.tools, is_constrained=syntax.needs_grammar
        )
        self._token_starts: set[int] = set()  # of the markers that came as their own tokens
        self._hidden: set[int] = set()  # where the characters of other special tokens are
        self._markup_end = -1  # the offset after the last tag that was dropped from the answer
        self._space = ""  # held back, since it is dropped if its part ends here
        self._deltas: list[Delta] = []
        self._parsing = self._parse()
        self.push("")

    @property
    def ends_in_markup(self) -> bool:
        """Return whether the latest text was markup around the answer, which was dropped."""
        return self._markup_end == len(self._scanner.text)

    def push(self, text: str) -> list[Delta]:
        """Add text, and return the deltas that no later text could change."""
        self._scanner.text += text
        next(self._parsing, None)
        deltas = self._deltas
        self._deltas = []
        return joined(deltas) if len(deltas) > 1 else deltas

    def push_marker(self, marker: str) -> list[Delta]:
        """Add the text of a tag that came as its own token, and return the deltas that it settles.

        The position is noted, since the same tag spelt out in ordinary tokens may be a quotation.
        """
        self._token_starts.add(len(self._scanner.text))
        return self.push(marker)

    def push_special(self, text: str) -> list[Delta]:
        """Add the text of a special token that is no tag of the syntax, and return any deltas.

        The text is left out of the reply, but counts in a stop string or a tool call's argument.
        """
        start = len(self._scanner.text)
        self._hidden.update(range(start, start + len(text)))
        return self.push(text)

    def close(self) -> list[Delta]:
        """End the reply, and return the deltas of the text that was still held back."""
        self._scanner.ended = True
        return self.push("")

    def begin_call(self, name: str) -> None:
        """Start a call to the tool `name`, with a new id, and announce it with an empty delta."""
        if not self.stopped:
            self.part = Call(self.calls, f"call_{secrets.token_hex(12)}", name)
            self._space = ""
            self.calls += 1
            self.call_is_open = True
            self._deltas.append(Delta(self.part, ""))

    def add_arguments(self, text: str) -> None:
        if text and not self.stopped:
            self._deltas.append(Delta(self.part, text))

    def end_call(self) -> None:
        """Close the open tool call, and stop the reply unless it may make several."""
        self.call_is_open = False
        self.stopped = not self._syntax.parallel_calls

    def _parse(self) -> Parsing[None]:
        """Parse the whole reply: its reasoning, if it has any, and then its answer."""
        is_open = self._syntax.reasoning == "open"
        if self._syntax.reasoning == "possible":
            yield from self._scanner.span()
            if not (is_open := (yield from self._take_marker(self._marks.start))):
                self._scanner.position = 0
        if is_open:
            yield from self._parse_reasoning()
        elif self._syntax.follows_reasoning:
            yield from self._scanner.span(_NEWLINES)
        yield from self._parse_answer()
        if self._space:
            self._deltas.append(Delta("text", self._space))

    def _parse_reasoning(self) -> Parsing[None]:
        """Parse reasoning through its end marker, or through calls that the reply ends with."""
        scanner = self._scanner
        self.part = "reasoning"
        self._space = ""
        yield from scanner.span()
        tokens = self._syntax.marker_tokens
        openers = [each for each in self._openers if around_token(each)[1] in tokens]
        while found := (yield from scanner.until([self._marks.end, *openers], self._add)):
            if (yield from self._take_marker(self._marks.end)):
                break
            if found in openers and (yield from self._sees_last_calls(found)):
                yield from self._parse_calls()
                yield from self._take_marker(self._marks.end)
                break
            self._add((yield from scanner.take(found)))
        self._space = ""
        yield from scanner.span(_NEWLINES)
        self.part = "text"

    def _sees_last_calls(self, opener: str) -> Parsing[bool]:
        """Return whether whole tool calls come next, inside reasoning, and end the reply.

        `opener` is the tag that comes next. A model may draft a call in its reasoning and go on, or
        make a real one and forget to close the reasoning.
        """
        scanner = self._scanner
        start = scanner.position
        with scanner.looking_ahead():
            is_token = start + len(around_token(opener)[0]) in self._token_starts
            if not is_token or not (yield from self._read_whole_calls()):
                return False
            inside = scanner.text[start : scanner.position].rstrip().removesuffix(self._marks.end)
            yield from self._take_marker(self._marks.end)
            yield from scanner.span()
            return self._marks.end not in inside and not (yield from scanner.peek())

    def _parse_answer(self) -> Parsing[None]:
        """Parse the answer, with any calls and markup in it, up to a stop string or the end."""
        scanner = self._scanner
        marks = self._marks
        stop = [text for text in self._syntax.stop if text]
        markup = [pieces(each)[0] for each in (marks.start, *marks.dropped) if marks.framing]
        ends = list(dict.fromkeys([*stop, *self._openers, *markup]))
        yield from self._parse_bare_calls()
        while not self.stopped and (found := (yield from scanner.until(ends, self._add))):
            if found in stop:
                self.stopped = True
                self.stop_string = found
            elif found in self._openers and (yield from self._parse_calls()):
                pass
            elif found in markup and (yield from self._parse_markup()):
                yield from self._parse_bare_calls()
            else:
                self._add((yield from scanner.take(found)))

    def _parse_markup(self) -> Parsing[bool]:
        """Read a reasoning format's markup within the answer, and any reasoning that it opens.

        Return whether any came next. In gpt-oss, `<|channel|>final<|message|>` is dropped, and a
        header that names "analysis", the first of the format's `channels`, opens reasoning.
        """
        channels = self._marks.channels
        channel = (yield from self._take_header()) if channels else ""
        if channel in channels[:1] or (
            not channel and (yield from self._take_marker(self._marks.start))
        ):
            yield from self._parse_reasoning()
            return True
        if channel:
            self._markup_end = self._scanner.position
            return True
        for markup in self._marks.dropped:
            if (yield from self._take_marker(markup)):
                self._markup_end = self._scanner.position
                return True
        return False

    def _take_header(self) -> Parsing[str]:
        """Read a gpt-oss header such as `<|channel|>final<|message|>`, and return its channel.

        A misspelt name gives the closest channel. If no header comes next, or it is a tool call's,
        read nothing and return "".
        """
        scanner = self._scanner
        start = scanner.position
        opening, *_, closing = pieces(self._marks.start)
        if (yield from self._take_marker(opening)):
            header = ""
            while len(header) < _MAX_HEADER_CHARACTERS and (yield from scanner.peek()).strip("\n"):
                if (yield from scanner.take(closing)):
                    channel = _closest(header, self._marks.channels)
                    if "to=" not in header or channel == "final":  # or else it is a damaged call
                        return channel
                    break
                header += yield from scanner.char()
        scanner.position = start
        return ""

    def _parse_bare_calls(self) -> Parsing[None]:
        """Parse any tool calls that start the answer without an opening tag.

        Some formats, such as Llama 3's, need none. In others the model may have forgotten it.
        """
        if not self._call_parser or not self._tool_format:
            return
        with self._scanner.looking_ahead():
            yield from self._scanner.span()
            if (yield from self._scanner.sees(*self._openers)):
                return
        with self._scanner.looking_ahead():
            is_usual = not all(map(is_tag, self._tool_format.starts))
            are_calls = is_usual and (yield from self._call_parser.sees_flawless_head())
            if not are_calls and not self._syntax.needs_grammar:
                are_calls = yield from self._read_whole_calls()
        if are_calls:
            yield from self._parse_calls()

    def _read_whole_calls(self) -> Parsing[bool]:
        """Read the next calls without reporting them, and return whether all are whole."""
        return bool(self._call_parser and (yield from self._call_parser.parse(None)) == "whole")

    def _parse_calls(self) -> Parsing[bool]:
        """Parse the calls that come next, and return whether any did.

        A broken call ends the reply, since nothing after it can be trusted.
        """
        outcome = (yield from self._call_parser.parse(self)) if self._call_parser else "none"
        self.stopped = self.stopped or outcome == "unfinished"
        if outcome == "whole":
            self.part = "text"
        return outcome != "none"

    def _take_marker(self, marker: str) -> Parsing[bool]:
        """Read a marker if it comes next, and return whether it did.

        If the vocabulary has a token for the marker, a model that spells it out is only quoting it.
        """
        start = self._scanner.position
        if not (yield from self._scanner.sees(marker)):
            return False
        if pieces(marker)[0] in self._syntax.marker_tokens and start not in self._token_starts:
            return False
        return bool((yield from self._scanner.take(marker)))

    def _add(self, text: str) -> None:
        """Add the text that the scanner has just read to the answer or the reasoning, as a delta.

        The characters of special tokens are left out.
        """
        if self._hidden:
            placed = enumerate(text, self._scanner.position - len(text))
            text = "".join(char for position, char in placed if position not in self._hidden)
        if self._syntax.tools or self.part == "reasoning":
            # Trailing space is held back, since it is dropped if a call or the answer comes next.
            whole = self._space + text
            text = whole.rstrip()
            self._space = whole[len(text) :]
        if text:
            self._deltas.append(Delta(self.part, text))


def _closest(header: str, channels: tuple[str, ...]) -> str:
    """Return the channel whose name is most like the first word of a gpt-oss `header`.

    If none is close, return the last channel, whose text is shown to the user.
    """
    name = re.split(r"\W", header.strip().lower())[0]
    return next(iter(difflib.get_close_matches(name, channels, n=1)), channels[-1])
