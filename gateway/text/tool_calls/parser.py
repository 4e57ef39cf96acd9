"""Parse calls in any format as they stream, and repair the mistakes that models make in them.

A well-formed reading wins over any repair. A repair is trusted only if the arguments then have the
shape of the tool's schema, and no string in them holds one of the format's tags or a missing key. A
call in doubt is left unfinished: its JSON never gets its last brace.
"""

import contextlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from gateway.text.chat import Tool
from gateway.text.markup import ARGUMENTS, NAME, Pieces, is_tag, pieces, split_at
from gateway.text.scanner import Parsing, Scanner, ignore
from gateway.text.tool_calls.edits import read_object
from gateway.text.tool_calls.formats import JSON, ToolFormat
from gateway.text.tool_calls.literals import Emit, UnreadableError, escaped
from gateway.text.tool_calls.parameters import ParameterReader
from gateway.text.tool_calls.schema import ANY, ToolSchema
from gateway.text.tool_calls.tags import BLANK_LINE, Match, TagReader

Outcome = Literal["none", "whole", "unfinished"]

_OBJECT_STARTS = ("{", '"{', "(")
_LINE = re.compile(r"[^\n]*")
_OTHER_TAG_STARTS = ("</", "<|", "[/")


class CallSink(Protocol):
    """A sink takes a call as it is parsed. The parts of its arguments add up to a JSON object."""

    def begin_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def end_call(self) -> None: ...


@dataclass(frozen=True)
class _Head:
    """A head is the part of a call before its arguments."""

    name: str
    repairs: int
    end: int  # in the text
    tails: Sequence[Pieces]  # the markup that may follow the arguments


class CallParser:
    def __init__(
        self, scanner: Scanner, format: ToolFormat, tools: Sequence[Tool], is_constrained: bool
    ) -> None:
        """Prepare to parse calls to `tools` from `scanner`.

        `is_constrained` is whether a grammar held the reply, whose arguments then need no repairs.
        """
        self._scanner = scanner
        self._format = format
        self._is_constrained = is_constrained
        self._schemas = {tool.name: ToolSchema(tool.parameters) for tool in tools}
        self._tags = TagReader(scanner, format.tags)
        self._begins = [pieces(each) for each in dict.fromkeys((*format.begins, ""))]
        self._tails: dict[Pieces, list[Pieces]] = {}  # by the markup before the arguments
        for call in format.calls:
            head, tail = split_at(call, ARGUMENTS)
            self._tails.setdefault(head, []).append(tail)

    def parse(self, sink: CallSink | None) -> Parsing[Outcome]:
        """Parse the tool calls that come next, and report them to `sink`, unless that is None.

        Return "none" if no call comes, "unfinished" if one is cut short or in doubt, or "whole".
        """
        outcome: Outcome = "none"
        head = yield from self._next_head()
        while head:
            self._scanner.position = head.end
            if sink:
                sink.begin_call(head.name)
            try:
                yield from self._call(head, sink.add_arguments if sink else ignore)
            except UnreadableError:
                return "unfinished"
            if sink:
                sink.end_call()
            outcome = "whole"
            head = yield from self._head_after_leftovers()
        return outcome

    def sees_flawless_head(self) -> Parsing[bool]:
        """Return whether a tool call comes next, with no typo in the text before its arguments.

        That text is such as `{"name": "search", "parameters": `. It is left unread.
        """
        head = yield from self._next_head()
        return head is not None and not head.repairs

    def _next_head(self) -> Parsing[_Head | None]:
        """Return the next call's part before its arguments, or None, and leave the text unread.

        Of the format's ways to write a call, the one that needs the fewest repairs is taken.
        """
        best = None
        for begin, markup in itertools.product(self._begins, self._tails):
            with self._scanner.looking_ahead():
                head = yield from self._head(begin + markup, self._tails[markup])
            if head and not head.repairs:
                return head
            if head and (best is None or head.repairs < best.repairs):
                best = head
        return best

    def _head(self, markup: Pieces, tails: Sequence[Pieces]) -> Parsing[_Head | None]:
        """Return a call's tool name and where its arguments start, or None if no call is here.

        `markup` is the expected text before the arguments, in parts such as `<function=`, NAME and
        `>`, and `tails` are the ways to close the call. A tool that was not offered is accepted
        only if the markup has no typo, and is then for the client to refuse. This reads on to check
        that arguments follow, so the caller must restore the scanner's position.
        """
        scanner = self._scanner
        match = yield from self._tags.read(markup, self._schemas)
        if not match.found or (NAME in markup and not match.word):
            return None
        has_tagged_arguments = bool(self._format.parameter)  # and not one JSON object
        may_include_a_key = has_tagged_arguments and markup[-1] == NAME
        name = self._without_first_key(match.word) if may_include_a_key else match.word
        scanner.position -= len(match.word) - len(name)
        yield from scanner.span()
        end = scanner.position
        if has_tagged_arguments:
            has_body = yield from self._parameter_reader(name, tails, ignore).starts()
        elif not (has_body := bool((yield from scanner.sees(*_OBJECT_STARTS)))):
            yield from scanner.take("null")
            end = scanner.position
            match.repairs += 1
            has_body = NAME in markup and (yield from self._tail(tails)).found > 0
        elif NAME not in markup:  # it comes last, so the arguments are first read with no schema
            with contextlib.suppress(UnreadableError):
                yield from read_object(scanner, self._format.notation, ANY, ignore, ())
                name = (yield from self._tail(tails)).word
        is_call = name and has_body and (name in self._schemas or not match.repairs)
        return _Head(name, match.repairs, end, tails) if is_call else None

    def _without_first_key(self, word: str) -> str:
        """Return the tool's name from a `word` that joins it to a key, as when a tag is lost.

        Without `<arg_key>`, GLM's `<tool_call>weather<arg_key>city` has the word "weathercity".
        The word is returned as it is if it names a tool, or unless exactly one tool fits.
        """
        tools = [
            name
            for name, schema in self._schemas.items()
            if word.startswith(name) and word.removeprefix(name) in schema.properties
        ]
        return tools[0] if len(tools) == 1 and word not in self._schemas else word

    def _call(self, head: _Head, emit: Emit) -> Parsing[None]:
        """Emit a call's arguments as JSON, whose last brace comes only if they can be trusted."""
        parts: list[str] = []

        def add(text: str) -> None:
            parts.append(text)
            emit(text)

        if self._format.parameter:
            repairs = yield from self._parameter_reader(head.name, head.tails, add).arguments()
        else:
            repairs = yield from self._object(head, add)
        if not self._is_constrained and self._is_in_doubt(head.name, "".join(parts) + "}", repairs):
            raise UnreadableError
        emit("}")

    def _is_in_doubt(self, name: str, arguments: str, repairs: int) -> bool:
        """Return whether the JSON `arguments` of a call to the tool `name` may have been misread.

        After any `repairs`, they must fit the tool's schema. A string that has run on through a
        damaged end shows by holding a tag, or another argument's key.
        """
        quote = self._format.notation.quote
        if is_tag(quote) and any(escaped(part) in arguments for part in (quote[1:], quote[:-1])):
            return True
        if not repairs:
            return False
        if not ((schema := self._schemas.get(name)) and schema.fits(arguments)):
            return True
        keys = () if self._format.parameter else schema.properties
        absent = (re.escape(key) for key in keys if JSON.key(key) not in arguments)
        has_key = any(re.search(rf"""[,"']{key}\\?["']?[:=]""", arguments) for key in absent)
        return has_key or any(escaped(tag) in arguments for tag in self._format.tags)

    def _parameter_reader(self, name: str, tails: Sequence[Pieces], emit: Emit) -> ParameterReader:
        """Return a reader of the tool `name`'s tagged arguments, which one of `tails` closes."""
        return ParameterReader(
            self._scanner,
            self._format,
            self._schemas.get(name, ANY),
            emit,
            read_tail=lambda: self._tail(tails),
            sees_call=self._next_head,
            may_repair=not self._is_constrained,
        )

    def _object(self, head: _Head, emit: Emit) -> Parsing[int]:
        """Read arguments that are written as one object, and the rest of the call after them.

        Emit them as JSON without the last brace, and return the number of repairs.
        """
        closers = [piece for piece in head.tails[0] if is_tag(piece)]
        schema = self._schemas.get(head.name, ANY)
        if (yield from self._scanner.sees(*_OBJECT_STARTS)):
            notation = self._format.notation
            repairs = yield from read_object(self._scanner, notation, schema, emit, closers)
        else:
            emit("{")
            repairs = 1
        tail = yield from self._tail(head.tails)
        has_end_tag = closers and tail.is_closed
        if not has_end_tag and not (yield from self._sees_end_of_call(may_be_prose=not closers)):
            raise UnreadableError  # a typo may have closed the object early
        return repairs + tail.repairs

    def _tail(self, tails: Sequence[Pieces]) -> Parsing[Match]:
        """Read the text that closes a call, such as `}</tool_call>`, and return its match.

        Of `tails`, the format's ways to write that, the one with the fewest missing, doubled or
        misspelt parts is taken. The match's `found` is 0 if none of it was there.
        """
        readings = []
        for markup in tails:
            with self._scanner.looking_ahead():
                match = yield from self._tags.read(markup, self._schemas)
                readings.append((match, self._scanner.position))
        match, self._scanner.position = min(readings, key=lambda each: each[0].repairs)
        return match

    def _sees_end_of_call(self, may_be_prose: bool) -> Parsing[bool]:
        """Return whether the reply ends here, or goes on with a tag or another call.

        With `may_be_prose`, for a format with no closing tag, a new line of prose counts too.
        """
        scanner = self._scanner
        with scanner.looking_ahead():
            space = yield from scanner.span()
            following = yield from scanner.peek()
            if not following or (may_be_prose and "\n" in space and following.isalpha()):
                return True
            if (yield from scanner.sees(self._format.notation.quote)):
                return False
            if (yield from scanner.sees(*self._format.tags, *_OTHER_TAG_STARTS)):
                return True
            if (yield from self._tags.read(pieces(self._format.end))).found:
                # A bare bracket may stand in a string, whose closing quote then follows.
                return self._format.notation.quote not in (yield from scanner.span(_LINE))
            yield from self._tags.read(pieces(self._format.separator))
            return (yield from self._next_head()) is not None

    def _head_after_leftovers(self) -> Parsing[_Head | None]:
        """Skip the separators, closing tags and stray tags after a call.

        Return the next call's part before its arguments, or None if no call follows.
        """
        scanner = self._scanner
        format = self._format
        closers = [tag for tag in format.tags if tag not in format.openers]
        leftovers = pieces(format.separator + format.end) + tuple(closers)
        call_ends = [
            tail[0] for tails in self._tails.values() for tail in tails if format.parameter
        ]
        while True:
            yield from scanner.span()
            if head := (yield from self._next_head()):
                return head
            follows_blank_line = scanner.text.endswith(BLANK_LINE, 0, scanner.position)
            if follows_blank_line and (yield from scanner.sees(*call_ends)):
                return None  # all that is left of a call without arguments
            if not (yield from self._tags.skip_any(leftovers)):
                return None
