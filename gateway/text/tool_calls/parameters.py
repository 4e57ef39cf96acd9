"""Read arguments that stand bare between tags, as in `<parameter=KEY>VALUE</parameter>`.

Nothing escapes a value, so it may hold the format's own tags. It ends only where the next
parameter or the call's end follows: after its end tag or, by the schema's keys, without one.
"""

import difflib
import re
from collections.abc import Callable

from gateway.text.markup import KEY, VALUE, fill, is_tag, pieces, split_at
from gateway.text.scanner import Parsing, Scanner
from gateway.text.tool_calls.edits import mend
from gateway.text.tool_calls.formats import JSON, ToolFormat, lead
from gateway.text.tool_calls.literals import Emit, LiteralReader, UnreadableError, escaped
from gateway.text.tool_calls.schema import ToolSchema
from gateway.text.tool_calls.tags import Match, TagReader

_END_CHARACTERS = 48  # a value's last, which are held back: they may be its damaged end tag
_MIN_LIKENESS = 0.6  # of a misspelt end tag to the right one, by difflib
_MIN_LIKENESS_INSIDE = 0.9  # in the middle of a value, where other tags are at home


class ParameterReader:
    """A reader reads one call, from its first parameter through its closing tags."""

    def __init__(
        self,
        scanner: Scanner,
        format: ToolFormat,
        schema: ToolSchema,
        emit: Emit,
        read_tail: Callable[[], Parsing[Match]],
        sees_call: Callable[[], Parsing[object]],
        may_repair: bool,
    ) -> None:
        """Prepare to read one call's arguments from `scanner`, and to `emit` them as JSON.

        `read_tail` reads the call's closing tags, and `sees_call` tells whether another call comes
        next. Without `may_repair`, as under a grammar, a value ends only at its exact end tag.
        """
        self._scanner = scanner
        self._format = format
        self._schema = schema
        self._emit = emit
        self._read_tail = read_tail
        self._sees_call = sees_call
        self._may_repair = may_repair
        self._tags = TagReader(scanner, format.tags)
        self._head = split_at(format.parameter, VALUE)[0]  # such as `<parameter=KEY>\n`, in pieces
        self._before_value = self._head[-1] if self._head[-1].isspace() else ""
        # A value's end tag and the space around it, such as "\n", "</parameter>" and "\n".
        self._before_end, self._end, self._after_end = format.value_end
        name = re.escape(self._end.strip("</>"))
        self._own_tag = re.compile(rf"<(/?){name}\b")  # group 1 is the slash of a closing tag
        second_word = r"(?: [^\s<>]*)?" if " " in self._end else ""
        # Any closing tag, or the end tag without its `<` or `/`, may be a damaged end tag.
        end_like = rf"(</[^\s<>]*{second_word}>?|<?/?{name}>)"
        self._last_tag = re.compile(rf"{end_like}\s*\Z")
        self._laid_out_tag = re.compile(  # such a tag, with the space that goes around an end tag
            rf"{self._before_end}{end_like}(?={self._after_end}.)", re.DOTALL
        )
        # Whether this call keeps the format's line breaks, judged by the text just before here.
        self._is_laid_out = scanner.text.endswith(self._after_end, 0, scanner.position)
        self._given: set[str] = set()  # the keys read so far
        self._repairs = 0  # how many of the model's syntax mistakes have been put right
        self._may_lack_a_key = False  # whether a skipped end tag may have been a whole parameter

    def starts(self) -> Parsing[bool]:
        """Return whether a parameter or the end of a call comes next."""
        with self._scanner.looking_ahead():
            return bool(
                (yield from self._parameter(is_closed=True)) or (yield from self._read_tail()).found
            )

    def arguments(self) -> Parsing[int]:
        """Read the call's parameters, emit them as JSON, and return how many mistakes were mended.

        For example, `<parameter=n>7</parameter>` emits `{"n": 7`. The caller adds the last brace if
        it trusts the call. Raise UnreadableError if the call is cut short or its meaning unclear.
        """
        self._emit("{")
        following = yield from self._following(is_closed=True)
        while following and (key := following.word):
            if key in self._given and self._repairs:
                raise UnreadableError  # the first was a value's quotation of the tag
            self._emit((", " if self._given else "") + JSON.key(key))
            self._given.add(key)
            member = self._schema.member(key)
            if member.types == {"string"} or (following.is_string and member.may_be_string):
                self._emit('"')
                following = yield from self._value(key, lambda text: self._emit(escaped(text)))
                self._emit('"')
            else:  # it must be whole to be typed
                parts: list[str] = []
                following = yield from self._value(key, parts.append)
                self._add_typed("".join(parts), member)
        if self._may_lack_a_key and self._schema.properties.keys() - self._given:
            raise UnreadableError
        return self._repairs

    def _add_typed(self, text: str, schema: ToolSchema) -> None:
        """Emit a bare value as the type that its schema asks for, with a repair if it needs one."""
        reader = LiteralReader(self._scanner, JSON, self._emit)
        try:
            reader.add_typed(text, schema)
        except UnreadableError:
            value, unread = mend(text.strip(), JSON, schema)
            if unread or not value:
                raise
            self._emit(value)
            reader.repairs += 1
        self._repairs += reader.repairs

    def _value(self, key: str, emit: Emit) -> Parsing[Match]:
        """Pass the value of the parameter `key` to `emit` as it comes, and read what follows it.

        Return the match of the next parameter's opening tags, or of the call's closing ones. Raise
        UnreadableError if the text ends first, or if it is unclear where the value ends.
        """
        scanner = self._scanner
        start = sent = scanner.position
        value: str | None
        quotes_a_key = False

        def send(_: str) -> None:
            nonlocal sent
            if (sure := scanner.position - _END_CHARACTERS - len(self._before_end)) > sent:
                emit(scanner.text[sent:sure])
                sent = sure

        stops = [self._end[0] if self._may_repair else self._end]
        while (yield from scanner.until(stops, send)):
            end = scanner.position
            if (yield from scanner.take(self._end)):
                if following := (yield from self._after_end_tag(scanner.text[start:end])):
                    value = scanner.text[start:end].removesuffix(self._before_end)
                    break
            elif following := (yield from self._following(is_closed=False)):
                if following.word and self._is_in_mid_line(end):
                    quotes_a_key = True
                else:
                    self._repairs += 1
                    value = self._without_damaged_end(scanner.text[start:end], key)
                    break
            scanner.position = end + 1
        else:
            emit(scanner.text[sent:])
            raise UnreadableError
        emit(scanner.text[sent:end] if value is None else value[sent - start :])
        if value is None or (self._may_repair and self._hides_a_parameter(value, quotes_a_key)):
            raise UnreadableError
        return following

    def _is_in_mid_line(self, start: int) -> bool:
        """Return whether the tag just read, from offset `start`, is out of place within a line.

        That is so only if the call puts its own tags on separate lines. The value then quotes it.
        """
        text = self._scanner.text
        end = self._scanner.position
        ends_line = self._before_value != "" and text.endswith(self._before_value, 0, end)
        starts_line = text.endswith((self._after_end, ">"), 0, start)
        return self._is_laid_out and not (starts_line or ends_line)

    def _after_end_tag(self, value: str) -> Parsing[Match | None]:
        """Read the next parameter's opening tags or the call's end, after `value` and an end tag.

        Return their match, or None if the end tag is only a part of the value.
        """
        if self._may_repair and self._depths(value)[-1] > 0:  # it closes an element in the value
            return None
        strays = 0  # repeated end tags and unknown closing tags, which are skipped
        start = self._scanner.position
        if value.endswith(self._before_end):
            while (yield from self._tags.skip(self._end)):
                strays += 1
        while not (following := (yield from self._following(is_closed=True))):
            if not (yield from self._tags.skip_any(())):
                return None
            strays += 1
        self._repairs += strays
        if strays and sum(map(is_tag, self._head)) == 1:
            # A doubled end tag may be an empty value that has lost the one tag that names it.
            empty_value = self._after_end + self._before_value + self._before_end + self._end
            skipped = self._scanner.text[start : self._scanner.position]
            self._may_lack_a_key |= empty_value in skipped
        return following

    def _following(self, is_closed: bool) -> Parsing[Match | None]:
        """Read the next parameter up to its value, or else the end of the call, if one is next.

        `is_closed` is whether the last value had its end tag. The match's `word` is the next key,
        and is empty at the call's end. If neither is next, read nothing and return None.
        """
        start = self._scanner.position
        match = yield from self._parameter(is_closed)
        if not (match := match or (yield from self._end_of_call(is_closed))):
            self._scanner.position = start
            return None
        if match.word:  # a repair in the closing tags cannot have changed a value
            self._repairs += match.repairs
        return match

    def _parameter(self, is_closed: bool) -> Parsing[Match | None]:
        """Read a parameter's opening tags, such as `<parameter=city>`, or else return None.

        The `word` of the returned match is the key. `is_closed` is whether the last value had its
        end tag. If not, or if these tags have a typo, the key must be one that the schema lists and
        the call has yet to give.
        """
        scanner = self._scanner
        start = scanner.position
        match = yield from self._tags.read(self._head, self._schema.properties)
        is_due = match.word in self._schema.properties and match.word not in self._given
        is_likely = match.found and (is_due or (match.word and is_closed and not match.repairs))
        if is_likely and (yield from self._sees_value(match)):
            again = scanner.text[start : scanner.position].strip()
            if self._may_repair and (yield from self._tags.skip(again)):
                yield from scanner.take(self._before_value)
                match.repairs += 1
            return match
        scanner.position = start
        return None

    def _sees_value(self, head: Match) -> Parsing[bool]:
        """Return whether a value starts here, and not what is left of an unfinished tag.

        `head` is the match of the parameter's opening tags, whose last piece may be missing.
        """
        if head.is_closed:
            return True
        if self._before_value:
            return self._scanner.text.endswith(self._before_value, 0, self._scanner.position)
        return head.repairs == 1 and (yield from self._scanner.peek()) != "<"

    def _end_of_call(self, is_closed: bool) -> Parsing[Match | None]:
        """Read the call's closing tags and return their match, or None if the call goes on.

        `is_closed` is whether the last value had its end tag. If not, the tags may be part of that
        value, so they count only before the reply's end or another call.
        """
        tail = yield from self._read_tail()
        if is_closed and tail.found:
            return tail
        has_tag = (yield from self._tags.read(pieces(self._format.end))).found or tail.found
        if is_closed:
            return tail if has_tag or (yield from self._sees_call()) else None
        if not has_tag:
            return None
        yield from self._scanner.span()
        is_last = not (yield from self._scanner.peek())
        return tail if is_last or (yield from self._sees_call()) else None

    def _without_damaged_end(self, text: str, key: str) -> str | None:
        """Return the value in `text`, whose end tag is missing or misspelt, or None if unclear.

        A last tag is cut off if it is like the end tag, or is named after the parameter's `key`.
        """
        found = self._last_tag.search(text, max(0, len(text) - _END_CHARACTERS))
        name = found[1].strip("</>") if found else ""  # group 1 is the tag, less any space after it
        if not found or (found[1] != self._end and name and f"<{name}" in text[: found.start()]):
            return self._without_layout(text, key)
        if name == key or _likeness(found[1], self._end) >= _MIN_LIKENESS:
            return text[: found.start()].removesuffix(self._before_end)
        return None

    def _without_layout(self, text: str, key: str) -> str | None:
        """Strip the space that goes around an end tag from `text`, a value that has lost that tag.

        Return None if the last newline may be the value's own, as the tag may have taken its
        newline along. That is likely only if the parameter `key` is a string of several lines, such
        as a file.
        """
        value = text.removesuffix(self._after_end).removesuffix(self._before_end)
        layout = self._before_end + self._after_end
        may_be_file = self._schema.member(key).may_be_string and "\n" in value
        return None if layout and text.endswith(layout) and may_be_file else value

    def _is_misspelt_end(self, tag: str, value: str) -> bool:
        """Return whether a tag is a misspelt end tag, and ends no element of the value's own."""
        name = tag.strip("</>")
        is_longer_name = name[:-1].startswith(self._end.strip("</>"))  # as in `</parameters>`
        if tag == self._end or is_longer_name or _likeness(tag, self._end) < _MIN_LIKENESS_INSIDE:
            return False
        return f"<{name}>" not in value

    def _hides_a_parameter(self, value: str, quotes_a_key: bool) -> bool:
        """Return whether a value may have run on over the next parameter.

        It then holds a tag without its pair: one that is misspelt, has a key, or is laid out as the
        format's own are. `quotes_a_key` is whether a parameter's opening tag was seen in the middle
        of one of its lines.
        """
        inside = self._laid_out_tag.finditer(self._before_value + value + self._before_end)
        if any(self._is_misspelt_end(found[1], value) for found in inside):
            return True
        if any(f"\n{tag[1:]}" in value for tag in self._tags_that_may_follow()):
            return True  # the end tag is lost, and so is the next tag's bracket
        own = (
            "".join(self._format.value_end),
            self._after_end + "".join(lead(self._format.parameter)),
        )
        in_place = self._after_end + value + self._before_end
        if not quotes_a_key and not any(each in in_place for each in own):
            return False
        depths = self._depths(value)
        return min(depths) < 0 or depths[-1] > 0

    def _tags_that_may_follow(self) -> list[str]:
        """Return the closing tags, and the opening tag of each parameter that is yet to come."""
        head = "".join(self._head).strip()
        keys = self._schema.properties.keys() - self._given
        closing = [tag for tag in self._format.tags if tag.startswith("</")]
        return closing + [fill(head, **{KEY: key}) for key in keys]

    def _depths(self, value: str) -> list[int]:
        """Return the nesting depth in `value` of elements that are named like a parameter's tag.

        The list starts with 0, and has the depth after each opening or closing tag of that name.
        """
        depths = [0]
        for closes in self._own_tag.findall(value):
            depths.append(depths[-1] + (-1 if closes else 1))
        return depths


def _likeness(tag: str, other: str) -> float:
    return difflib.SequenceMatcher(None, tag, other).ratio()
