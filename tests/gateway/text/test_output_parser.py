"""From a reply's tokens to its parts, and the grammars that hold it to them."""

import contextlib
import functools
import itertools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evener.checkpoint import read_shape
from evener.errors import InputError
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from gateway.scheduler.request import Output
from gateway.text.chat import Chat, Message, Tool
from gateway.text.codec import load_codec
from gateway.text.output_parser import OutputParser, TextParser
from gateway.text.reply import Call, Syntax, joined
from gateway.text.tool_parsers import find_tool_parser
from tests.support.fakes import dialects
from tests.support.fakes.dialects import DIALECTS, END, QWEN_JSON, QWEN_XML, WEATHER
from tests.support.fakes.scripted import Babbler, allowed_tokens
from tests.support.models.hub import GRANITE

HI = [Message("user", "Hi")]
TYPED = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "list": {"$ref": "#/$defs/list"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "$defs": {"list": {"type": "array", "items": {"type": "string"}}},
}
TOOLS = [Tool("f", None, TYPED)]
MARKERS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>")
FRAGMENTS = [
    *MARKERS,
    *("<function=f>", "</function>", "<parameter=text>", "<parameter=count>", "</parameter>"),
    *('{"name": "f", "arguments": {', '{"arguments": {}, "name": "f"}', "stop"),
    *'{}[],"\\<1é \n',
]

each_dialect = pytest.mark.parametrize("dialect", DIALECTS.values(), ids=DIALECTS)
strings = st.lists(st.sampled_from([*'a é😀\n"\\{}<', "</tool_call>", "</parameter>."])).map(
    "".join
)
prose = st.text("ab <é😀\n", max_size=12).map(str.strip)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": strings | st.sampled_from(["7", "null", "[]"]),
        "count": st.integers(),
        "flag": st.booleans(),
        "list": st.lists(strings, max_size=2),
        "maybe": st.sampled_from([None, "7", "x"]),
    },
)


def syntax_of(dialect, **options):
    reasoning = {None: "none", "": "open"}.get(dialect.thinks, "possible")
    calls = find_tool_parser(dialect.template)
    return Syntax(**{"reasoning": reasoning, "tool_parser": calls, "tools": TOOLS} | options)


def parts(deltas):
    """Without the calls' ids, which are random."""
    return [
        ((each.part.index, each.part.name) if isinstance(each.part, Call) else each.part, each.text)
        for each in joined(deltas)
    ]


def parsed(syntax, text, cuts=()):
    parser, edges = TextParser(syntax), [0, *sorted(cuts), len(text)]
    deltas = [delta for a, b in itertools.pairwise(edges) for delta in parser.push(text[a:b])]
    return parts(deltas + parser.close())


def read(tokenizer, syntax, tokens):
    parser = OutputParser(tokenizer, syntax, bytes)
    return parts([delta for token in tokens for delta in parser.push(token)] + parser.close())


@each_dialect
@settings(max_examples=300)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=20),
    stop=st.lists(st.sampled_from(["stop", "\n\n", "<t", "é1"]), max_size=2),
    parallel=st.booleans(),
    data=st.data(),
)
def test_any_text_has_the_same_parts_wherever_it_is_cut(dialect, fragments, stop, parallel, data):
    start = data.draw(
        st.sampled_from(["", dialect.reply(calls=[("f", {"text": "a", "count": 1})])])
    )
    text = start[: data.draw(st.integers(0, len(start)))] + "".join(fragments)
    syntax = syntax_of(dialect, stop=stop, parallel_calls=parallel)
    whole = parsed(syntax, text)
    assert parsed(syntax, text, range(len(text))) == whole
    assert parsed(syntax, text, data.draw(st.lists(st.integers(0, len(text))))) == whole


@functools.cache
def real_tokenizer():
    return load_codec(GRANITE).tokenizer


@each_dialect
@given(reasoning=prose, text=prose, calls=st.lists(arguments, max_size=3), real=st.booleans())
def test_a_reply_is_read_back_from_its_tokens(dialect, reasoning, text, calls, real):
    """Bytes cut every character, and a real vocabulary's tokens straddle the tags."""
    tokenizer = real_tokenizer() if real else dialect.tokenizer()
    markers = {m: id for m in MARKERS if (id := tokenizer.token_to_id(m)) is not None}
    tokens = tokenizer.encode(dialect.reply(text, [("f", each) for each in calls], reasoning)).ids
    found = read(tokenizer, syntax_of(dialect, marker_tokens=markers), tokens)
    expected = [("reasoning", reasoning if dialect.thinks is not None else ""), ("text", text)]
    expected += [((i, "f"), json.dumps(each, ensure_ascii=False)) for i, each in enumerate(calls)]
    assert found == [each for each in expected if each[1]]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"a": 1}} ]', '{"a": 1}'),
        ("granite", '<|tool_call|> {"name": "f"}', "{}"),
        ("qwen-json", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', '{"a": 1}'),
        ("qwen-json", '<tool_call>{"name":"f","arguments":{"a":1}\n</tool_call>', '{"a":1}'),
        ("qwen-xml", "<function=f><parameter=flag>True</parameter></function>", '{"flag": true}'),
        (
            "qwen-xml",
            "<function=f><parameter=count>few</parameter></tool_call>",
            '{"count": "few"}',
        ),
        ("qwen-xml", "<function=f><parameter=new>[1]</parameter></function>", '{"new": [1]}'),
    ],
)
def test_a_call_that_strays_from_its_format_is_still_a_call(name, text, expected):
    assert parsed(syntax_of(DIALECTS[name], reasoning="none"), text) == [((0, "f"), expected)]


@each_dialect
@pytest.mark.parametrize(
    "text",
    [
        *("Write <tool_call> first. ", ' <tool_call>{"a": 1} x', "<tool_call>\n[{"),
        *("<function=g>\n", "Write `<function=f>` first.", '<function=f>{"a": 1}</function>'),
    ],
)
def test_what_only_looks_like_a_call_stays_text(dialect, text):
    assert parsed(syntax_of(dialect, reasoning="none"), text) == [("text", text)]


def test_only_its_token_ends_reasoning_or_else_that_of_a_call():
    tokenizer = QWEN_XML.tokenizer()
    markers = {marker: tokenizer.token_to_id(marker) for marker in MARKERS}
    spelt = [tokenizer.encode(char).ids[0] for char in "a</think>b"]
    call = tokenizer.encode("<tool_call><function=f></function>").ids
    found = read(tokenizer, syntax_of(QWEN_XML, marker_tokens=markers), spelt + call)
    assert found == [("reasoning", "a</think>b"), ((0, "f"), "{}")]


@pytest.mark.parametrize("dialect", [QWEN_JSON, QWEN_XML], ids=["json", "xml"])
@pytest.mark.parametrize("after", ["", " tags.", '{"a": "', "<function=f", "<tool_call>"])
def test_reasoning_goes_on_after_an_opener_that_no_call_follows(dialect, after):
    tokenizer, thought = dialect.tokenizer(), f"Use <tool_call>{after}"
    markers = {marker: tokenizer.token_to_id(marker) for marker in MARKERS}
    tokens = tokenizer.encode(f'{thought}</think>Say "}}').ids
    found = read(tokenizer, syntax_of(dialect, reasoning="open", marker_tokens=markers), tokens)
    assert found == [("reasoning", thought), ("text", 'Say "}')]


def test_a_value_that_lacks_its_end_tag_ends_with_its_call():
    text = QWEN_XML.reply(calls=[("f", {"text": "a"}), ("f", {"count": 1}), ("f", {"flag": True})])
    found = parsed(syntax_of(QWEN_XML), text.replace("</parameter>\n", "", 2))
    assert [each for _, each in found] == ['{"text": "a"}', '{"count": 1}', '{"flag": true}']


@pytest.mark.parametrize(
    "call", ['{"name": "f", "arguments": %s}', '{"arguments": %s, "name": "f"}']
)
def test_raw_control_characters_in_a_json_string_are_escaped(call):
    text = "<tool_call>" + call % '{\n"text": "a\n\tb \\\nc"}'
    ((_, found),) = parsed(syntax_of(QWEN_JSON), text)
    assert json.loads(found) == {"text": "a\n\tb \\\nc"}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    @functools.cache
    def get(dialect):
        model = dialect.write(tmp_path_factory.mktemp("model"))
        return InputProcessor(model, read_shape(model, "none"))

    return get


def generate(inputs, asked, choose):
    """`choose` is the model: a function from the output so far and the mask to a token."""
    request, processor = inputs.prepare(asked, "id", 100_000)
    tokens, deltas, finish = [], [], None
    while not finish:
        tokens.append(choose(tokens, request.constraint.mask(tokens)))
        output = Output("id", tokens[-1], "stop" if tokens[-1] == END else None, 0)
        more, finish = processor.process(output)
        deltas += more
    return joined(deltas), finish


DEMANDING = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]/[0-9]$"},
        "short": {"type": "string", "minLength": 1, "maxLength": 3},
        "unit": {"enum": ["°C", "F", 0]},
        "point": {"$ref": "#/$defs/point"},
        "limit": {"type": ["integer", "null"], "minimum": 1, "maximum": 5},
    },
    "required": ["code", "unit", "point"],
    "additionalProperties": False,
    "$defs": {"point": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
}
STRICT = {"demanding": DEMANDING, "weather": WEATHER}


@each_dialect
@pytest.mark.parametrize("seed", range(8))
def test_whatever_the_model_would_say_required_calls_fit_their_schemas(inputs, dialect, seed):
    tools = [Tool(name, None, schema, strict=True) for name, schema in STRICT.items()]
    request = GenerateRequest(Chat(HI, tools, "required"))
    found, finish = generate(inputs(dialect), request, Babbler(dialect.tokenizer(), seed).next)
    calls = [each for each in found if each.part != "reasoning"]
    assert calls and finish.reason == "tool_calls"
    for call in calls:
        jsonschema.validate(json.loads(call.text), STRICT[call.part.name])


def accepts(inputs, dialect, chat, text, schema=None):
    constraint = (
        inputs(dialect).prepare(GenerateRequest(chat, schema=schema), "id", 9999)[0].constraint
    )
    tokens = [*dialect.tokenizer().encode(text).ids, END]
    return all(t in allowed_tokens(constraint.mask(tokens[:i])) for i, t in enumerate(tokens))


@each_dialect
def test_a_strict_tool_leaves_the_model_free_but_for_its_arguments(inputs, dialect):
    chat = Chat(HI, [Tool("weather", None, WEATHER, strict=True)])
    assert accepts(inputs, dialect, chat, dialect.reply("No call."))
    assert accepts(inputs, dialect, chat, dialect.reply("Two.", dialects.CALLS, "Hm."))
    assert not accepts(inputs, dialect, chat, dialect.reply("", [("weather", {"days": 1})]))


@each_dialect
def test_a_reference_inside_a_parameter_starts_from_the_tools_schema(inputs, dialect):
    properties = {
        "size": {"type": "integer"},
        "sizes": {"type": "array", "items": {"$ref": "#/properties/size"}},
        "enum": {"type": "array", "items": {"$ref": "#"}},
        "link": {"type": "array", "items": {"const": {"$ref": "#"}}},
    }
    schema = {"$id": "urn:tree", "properties": properties, "additionalProperties": False}
    chat = Chat(HI, [Tool("f", None, schema, strict=True)], "required")

    def allows(**arguments):
        return accepts(inputs, dialect, chat, dialect.reply(calls=[("f", arguments)]))

    assert allows(sizes=[1], enum=[{"size": 2, "enum": [{}]}], link=[{"$ref": "#"}])
    assert not allows(sizes=["a"]) and not allows(enum=[{"size": "a"}])


@each_dialect
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits_the_schema(inputs, dialect):
    check = functools.partial(accepts, inputs, dialect, Chat(HI, [Tool("weather", None, WEATHER)]))
    assert check(dialect.reply('{\n  "city": "Rome"\n}', reasoning="Hm."), WEATHER)
    assert check(dialect.reply(calls=dialects.CALLS), WEATHER)
    assert not check(dialect.reply("Rome."), WEATHER)
    assert not check(dialect.reply('{"city":' + " " * 100 + '"Rome"}'), WEATHER)


@each_dialect
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(inputs, dialect):
    schema = {"properties": {"a": {"type": "string", "pattern": "(?!x)"}}}
    lax, strict = (Chat(HI, [Tool("f", None, schema, each)], "required") for each in (False, True))
    assert accepts(inputs, dialect, lax, dialect.reply(calls=[("f", {"a": "y"})]))
    with pytest.raises(InputError, match="parameters of f"):
        accepts(inputs, dialect, strict, "")


def test_a_schema_may_demand_text_that_spells_a_control_token(inputs):
    request = GenerateRequest("a", schema={"const": "<think><|end|>"})
    babbler = Babbler(QWEN_JSON.tokenizer(), 0)
    (found,), _ = generate(inputs(QWEN_JSON), request, babbler.next)
    assert found.text == '"<think><|end|>"'


def test_a_tool_that_is_not_text_is_refused_even_if_the_prompt_leaves_it_out(inputs):
    chat = Chat(HI, [Tool("\ud800", is_listed=False)], "required")
    with pytest.raises(InputError, match="surrogate"):
        inputs(QWEN_JSON).prepare(GenerateRequest(chat), "id", 9999)


KEYWORDS = [
    "type",
    "properties",
    "required",
    "enum",
    "const",
    "anyOf",
    "$ref",
    "pattern",
    "maxLength",
]
junk = st.recursive(
    st.sampled_from([None, True, False, -1, 1.5, "", "string", "object", "#", "a", "\\", "/"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS), inner),
    max_leaves=6,
)


@settings(max_examples=200)
@given(schema=st.dictionaries(st.sampled_from(KEYWORDS), junk, max_size=3), strict=st.booleans())
def test_a_malformed_tool_schema_is_used_or_refused_but_never_breaks(inputs, schema, strict):
    for parameters in (schema, {"properties": {"a": schema}}):
        tools = [Tool("f", None, parameters, strict)]
        text = QWEN_XML.reply(calls=[("f", {"a": 1})])
        ((_, found),) = parsed(syntax_of(QWEN_XML, tools=tools), text)
        assert json.loads(found)["a"] in (1, "1")
        with contextlib.suppress(InputError):
            inputs(QWEN_XML).prepare(GenerateRequest(Chat(HI, tools, "required")), "id", 9999)


def test_a_grammar_that_fails_in_mid_reply_ends_it_with_an_error(inputs):
    (letter,) = QWEN_JSON.tokenizer().encode("x").ids

    def ignore_the_first_mask(output, mask):
        assert not output or not any(mask)
        return END if output else letter

    with pytest.raises(InputError, match="grammar failed"):
        generate(inputs(QWEN_JSON), GenerateRequest("a", schema=WEATHER), ignore_the_first_mask)
