"""Models write tool calls in these formats. To add one, list it in `TOOL_FORMATS`.

A format is its markup as the model writes it, with NAME, ARGUMENTS, ID, KEY and VALUE in place.
IS_STRING stands for `true` or `false`, by the type of the VALUE.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gateway.text.chat import Json
from gateway.text.markup import (
    DSML,
    PLACEHOLDERS,
    VALUE,
    Pieces,
    around_token,
    fill,
    is_tag,
    pieces,
    tags,
)


@dataclass(frozen=True)
class Notation:
    """A notation says how objects, arrays and strings are written."""

    quote: str = '"'  # with any other, strings have no escapes and keys no quotes
    comma: str = ", "
    colon: str = ": "
    sorts_keys: bool = False

    def keys(self, members: Json) -> list[str]:
        """Return an object's keys in the order in which this notation writes them."""
        return sorted(members, key=str.lower) if self.sorts_keys else list(members)

    def key(self, key: str) -> str:
        """Return an object's key as it is written, with its colon."""
        return (self.write(key) if self == JSON else key) + self.colon

    def write(self, value: Any) -> str:
        """Return a JSON value as text in this notation. Outside JSON, strings are not escaped."""
        if self != JSON and isinstance(value, str):
            return self.quote + value + self.quote
        if self != JSON and isinstance(value, list):
            return f"[{self.comma.join(map(self.write, value))}]"
        if self != JSON and isinstance(value, dict):
            members = (self.key(key) + self.write(value[key]) for key in self.keys(value))
            return f"{{{self.comma.join(members)}}}"
        return json.dumps(value, ensure_ascii=False)


JSON = Notation()


@dataclass(frozen=True)
class ToolFormat:
    name: str
    signs: tuple[str, ...]  # a model has this format if its chat template holds all of these
    calls: tuple[str, ...]  # the ways to write one call, the usual one first
    begins: tuple[str, ...] = ("",)  # what may come before the first call, the usual one first
    separator: str = ""
    end: str = ""  # after the last call
    # The markup of one argument, in which a string stands bare. If empty, ARGUMENTS is an object.
    parameter: str = ""
    notation: Notation = JSON
    stops: tuple[str, ...] = ()  # tokens that end a turn, which a model's files may not list
    call_id: str = ""  # the form that its template needs, from a call's `name` and `index`
    is_parallel: bool = True  # whether a turn may hold several calls
    preamble: str = VALUE  # how the model writes text before its calls

    @functools.cached_property
    def tags(self) -> Pieces:
        """Return the distinct tags, such as `<tool_call>`, in all of this format's markup."""
        return tags(*self.begins, *self.calls, self.end, self.parameter, self.notation.quote)

    @functools.cached_property
    def tokens(self) -> Pieces:
        """Return the parts of the format's tags that a vocabulary may hold as tokens."""
        return tuple(dict.fromkeys(around_token(tag)[1] for tag in self.tags))

    @functools.cached_property
    def openers(self) -> Pieces:
        """Return the tags before a call's name and arguments. A call may start at any of them."""
        leads = (lead(each) for each in (*self.begins, *self.calls))
        return tuple(dict.fromkeys(filter(is_tag, itertools.chain(*leads))))

    @functools.cached_property
    def starts(self) -> Pieces:
        """Return the tags or characters that may start a turn's calls, the usual one first."""
        return tuple(pieces(begin + call)[0] for begin in self.begins for call in self.calls)

    @functools.cached_property
    def value_end(self) -> tuple[str, str, str]:
        """Return the space before the tag that ends a parameter, that tag, and the space after."""
        ending = self.parameter.partition(VALUE)[2]
        return ending.partition(ending.strip())

    def write(self, calls: Sequence[Json]) -> str:
        """Return calls as the model writes them, each from its `name`, `arguments` and `id`."""
        written = (
            fill(
                self.calls[0],
                NAME=call["name"],
                ARGUMENTS=self._write_arguments(call["arguments"]),
                ID=call.get("id", "0"),
            )
            for call in calls
        )
        return self.begins[0] + self.separator.join(written) + self.end

    def with_preamble(self, before_name: str, preamble: str) -> str:
        """Return `before_name` with the assistant's text `preamble` put before its tool calls.

        `before_name` is a rendered prompt up to the name of the turn's first call, so it ends with
        the calls' opening markup.
        """
        begins = (*self.begins, "")
        openings = ("".join(lead(begin + call)) for begin in begins for call in self.calls)
        length = max((len(each) for each in openings if before_name.endswith(each)), default=0)
        start = len(before_name) - length if length else before_name.rfind(self.starts[0])
        return before_name[:start] + fill(self.preamble, VALUE=preamble) + before_name[start:]

    def _write_arguments(self, arguments: Json) -> str:
        if not self.parameter:
            return self.notation.write(arguments)
        return "".join(itertools.starmap(self._write_parameter, arguments.items()))

    def _write_parameter(self, key: str, value: Any) -> str:
        """Return one argument in the format's tags. A string stands bare, with no quotes."""
        is_string = isinstance(value, str)
        written = value if is_string else self.notation.write(value)
        return fill(self.parameter, KEY=key, VALUE=written, IS_STRING=json.dumps(is_string))


def lead(markup: str) -> Pieces:
    """Return the tags, words and spaces of markup before its first placeholder, such as NAME."""
    return tuple(itertools.takewhile(lambda piece: piece not in PLACEHOLDERS, pieces(markup)))


def _deepseek(name: str, signs: tuple[str, ...], call: str, separator: str = "") -> ToolFormat:
    """Return a format of DeepSeek V3's kind, whose tags have U+FF5C for `|` and U+2581 for `_`.

    `signs` are further strings that identify its chat template, `call` is the markup inside one
    call's tags, and `separator` goes between calls.
    """

    def spelt(markup: str) -> str:
        return markup.translate({ord("|"): 0xFF5C, ord("_"): 0x2581})

    return ToolFormat(
        name,
        signs=(spelt("<|tool_sep|>"), *signs),
        begins=(spelt("<|tool_calls_begin|>"),),
        calls=(spelt(f"<|tool_call_begin|>{call}<|tool_call_end|>"),),
        separator=separator,
        end=spelt("<|tool_calls_end|>"),
    )


def _dsml(name: str, block: str, space: str = "") -> ToolFormat:
    """Return a version of DSML, the XML-like tool-call format of DeepSeek V3.2 and later.

    `block` names the tag around all the calls, and `space` comes before each tag's name.
    """
    tag = DSML + space
    return ToolFormat(
        name,
        signs=(DSML, f"{space}{block}>"),
        begins=(f"<{tag}{block}>\n",),
        calls=(f'<{tag}invoke name="NAME">\nARGUMENTS</{tag}invoke>\n',),
        parameter=f'<{tag}parameter name="KEY" string="IS_STRING">VALUE</{tag}parameter>\n',
        end=f"</{tag}{block}>",
    )


_NAME_FIRST = '{"name": "NAME", "arguments": ARGUMENTS}'
_NAME_LAST = '{"arguments": ARGUMENTS, "name": "NAME"}'
_PARAMETERS = '{"name": "NAME", "parameters": ARGUMENTS}'
_GLM_STOPS = ("<|user|>", "<|observation|>")

# The first whose signs are in a model's chat template is used.
TOOL_FORMATS = (
    ToolFormat(
        "Harmony",
        signs=("<|channel|>commentary", "<|call|>"),
        calls=(
            "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
            " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
            " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>ARGUMENTS",
            "<|channel|>analysis to=functions.NAME <|constrain|>json<|message|>ARGUMENTS",
            "<|channel|>analysis to=functions.NAME code<|message|>ARGUMENTS",
            "<|channel|>ID to=functions.NAME <|constrain|>ID<|message|>ARGUMENTS",  # any words
        ),
        stops=("<|call|>", "<|return|>"),
        is_parallel=False,
        preamble="<|channel|>commentary<|message|>VALUE<|end|><|start|>assistant",
    ),
    ToolFormat(
        "Gemma 4",
        signs=("<|tool_call>", '<|"|>'),
        calls=("<|tool_call>call:NAMEARGUMENTS<tool_call|>",),
        notation=Notation('<|"|>', ",", ":", sorts_keys=True),
        stops=("<turn|>", "<|tool_response>"),
    ),
    ToolFormat(
        "Kimi K2",
        signs=("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"),
        begins=("<|tool_calls_section_begin|>",),
        calls=(
            "<|tool_call_begin|>functions.NAME:ID"
            "<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
        ),
        end="<|tool_calls_section_end|>",
        stops=("<|im_end|>",),
        call_id="functions.{name}:{index}",
    ),
    ToolFormat(
        "MiniMax-M2",
        signs=("<minimax:tool_call>", '<parameter name="'),
        begins=("<minimax:tool_call>\n",),
        calls=('<invoke name="NAME">\nARGUMENTS</invoke>\n',),
        parameter='<parameter name="KEY">VALUE</parameter>\n',
        end="</minimax:tool_call>",
        stops=("[e~[",),
    ),
    _dsml("DeepSeek V3.2", "function_calls"),
    _dsml("DeepSeek V4", "tool_calls"),
    _dsml("DeepSeek V4.1", "calls", space=" "),
    _deepseek(
        "DeepSeek V3", ("```json",), "function<|tool_sep|>NAME\n```json\nARGUMENTS\n```", "\n"
    ),
    _deepseek("DeepSeek V3.1", (), "NAME<|tool_sep|>ARGUMENTS"),
    ToolFormat(
        "GLM-4.7",
        signs=("<tool_call>", "</arg_key><arg_value>"),
        calls=("<tool_call>NAMEARGUMENTS</tool_call>",),
        parameter="<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>",
        stops=_GLM_STOPS,
    ),
    ToolFormat(
        "GLM-4.5",
        signs=("<tool_call>", "<arg_key>"),
        calls=("<tool_call>NAME\nARGUMENTS</tool_call>",),
        parameter="<arg_key>KEY</arg_key>\n<arg_value>VALUE</arg_value>\n",
        separator="\n",
        stops=_GLM_STOPS,
    ),
    ToolFormat(
        "Qwen XML",
        signs=("<tool_call>", "<parameter="),
        calls=("<tool_call>\n<function=NAME>\nARGUMENTS</function>\n</tool_call>",),
        parameter="<parameter=KEY>\nVALUE\n</parameter>\n",
        separator="\n",
    ),
    ToolFormat(
        "Qwen JSON",
        signs=("<tool_call>", '"arguments'),
        calls=tuple(
            f"<tool_call>\n{call}\n</tool_call>" for call in (_NAME_FIRST, _NAME_LAST, _PARAMETERS)
        ),
        separator="\n",
    ),
    ToolFormat(
        "Granite",
        signs=("<|tool_call|>",),
        # Granite 3.1 spells out the first and puts the name last. Its template asks for the second.
        begins=("<tool_call>[", "<|tool_call|>["),
        calls=(_NAME_LAST, _NAME_FIRST),
        separator=", ",
        end="]",
    ),
    ToolFormat(
        "Mistral",
        signs=("[TOOL_CALLS]", "[ARGS]"),
        calls=("[TOOL_CALLS]NAME[ARGS]ARGUMENTS", "[TOOL_CALLS]NAME[CALL_ID]ID[ARGS]ARGUMENTS"),
        call_id="{index:09}",
    ),
    ToolFormat(
        "Mistral Nemo",
        signs=("[TOOL_CALLS]",),
        begins=("[TOOL_CALLS][",),
        calls=(_NAME_FIRST, '{"name": "NAME", "arguments": ARGUMENTS, "id": "ID"}'),
        separator=", ",
        end="]",
        call_id="{index:09}",
    ),
    ToolFormat(
        "Llama 3",
        signs=("<|start_header_id|>", '"parameters": '),
        begins=("", "<|python_tag|>"),
        calls=(
            _PARAMETERS,
            '{"type": "function", "name": "NAME", "parameters": ARGUMENTS}',
            _NAME_FIRST,
        ),
        separator="; ",
        stops=("<|eot_id|>", "<|eom_id|>"),
        is_parallel=False,
    ),
)


def find_tool_format(template: str) -> ToolFormat | None:
    """Return the first format whose identifying strings all occur in a chat template's source."""
    return next(
        (each for each in TOOL_FORMATS if all(sign in template for sign in each.signs)), None
    )
