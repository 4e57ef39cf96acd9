"""The grammars that hold a reply to a schema or to its tools, in every format."""

import contextlib
import dataclasses
import datetime
import functools
import ipaddress
import json
import re
import uuid

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evener.checkpoint import read_shape
from evener.errors import InputError
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from gateway.scheduler.request import Output
from gateway.text.chat import Chat, Message, Tool
from gateway.text.lark import LarkBuilder
from gateway.text.reply import Call, joined
from gateway.text.tool_calls.grammar import CallGrammar
from gateway.text.tool_calls.string_formats import STRING_FORMATS
from testbed.fakes import dialects
from testbed.fakes.dialects import END, QWEN_JSON, QWEN_XML, WEATHER
from testbed.fakes.families import FAMILIES, each_family, parsed
from testbed.fakes.scripted import Babbler, allowed_tokens

HI = [Message("user", "Hi")]
# One for each way in which arguments are written.
each_notation = pytest.mark.parametrize(
    "dialect", [FAMILIES[name] for name in ("qwen3", "qwen3.5", "glm-4.7", "gemma-4")], ids=str
)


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
    stops = request.stop_tokens
    while not finish:
        tokens.append(choose(tokens, request.constraint.mask(tokens)))
        output = Output("id", tokens[-1], "stop" if tokens[-1] in stops else None, 0)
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
    "$defs": {
        "point": {"type": "array", "items": {"$ref": "#/$defs/mark"}, "minItems": 1, "maxItems": 2},
        "mark": {
            "type": "object",
            "properties": {"on": {"type": "boolean"}, "as": {"const": ["a", {"b": None}]}},
            "additionalProperties": False,
        },
    },
}
STRICT = {"demanding": DEMANDING, "weather": WEATHER}


@each_family
@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_model_would_say_required_calls_fit_their_schemas(inputs, dialect, seed):
    tools = [Tool(name, None, schema, strict=True) for name, schema in STRICT.items()]
    request = GenerateRequest(Chat(HI, tools, "required"))
    end_tag = "".join(dialect.format.value_end[:2]) if dialect.format.parameter else "}"
    babbler = Babbler(dialect.tokenizer(), seed, end_tag)
    found, finish = generate(inputs(dialect), request, babbler.next)
    calls = [each for each in found if each.part != "reasoning"]
    assert calls and finish.reason == "tool_calls"
    for call in calls:
        jsonschema.validate(json.loads(call.text), STRICT[call.part.name])


def calls_for(dialect):
    return dialects.CALLS if dialect.format.is_parallel else dialects.CALLS[:1]


def accepts(inputs, dialect, chat, text, schema=None):
    constraint = (
        inputs(dialect).prepare(GenerateRequest(chat, schema=schema), "id", 9999)[0].constraint
    )
    tokens = [*dialect.tokenizer().encode(text).ids, END]
    return all(constraint.mask(tokens[:i])[t // 8] >> t % 8 & 1 for i, t in enumerate(tokens))


@each_family
def test_a_strict_tool_leaves_the_model_free_but_for_its_arguments(inputs, dialect):
    chat = Chat(HI, [Tool("weather", None, WEATHER, strict=True)])
    preamble = "Two." if dialect.format.is_parallel else ""
    assert accepts(inputs, dialect, chat, dialect.reply("No call."))
    assert accepts(inputs, dialect, chat, dialect.reply(preamble, calls_for(dialect), "Hm."))
    assert not accepts(inputs, dialect, chat, dialect.reply("", [("weather", {"days": 1})]))


@each_notation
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


@each_family
def test_with_tools_and_a_schema_the_reply_is_a_call_or_fits_the_schema(inputs, dialect):
    check = functools.partial(accepts, inputs, dialect, Chat(HI, [Tool("weather", None, WEATHER)]))
    assert check(dialect.reply('{\n  "city": "Rome"\n}', reasoning="Hm."), WEATHER)
    assert check(dialect.reply(calls=calls_for(dialect)), WEATHER)
    assert not check(dialect.reply("Rome."), WEATHER)
    assert not check(dialect.reply('{"city":' + " " * 100 + '"Rome"}'), WEATHER)


@each_notation
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(inputs, dialect):
    schema = {"properties": {"a": {"type": "string", "pattern": "(?!x)"}}}
    lax, strict = (Chat(HI, [Tool("f", None, schema, each)], "required") for each in (False, True))
    assert accepts(inputs, dialect, lax, dialect.reply(calls=[("f", {"a": "y"})]))
    with pytest.raises(InputError, match="parameters of f"):
        accepts(inputs, dialect, strict, "")


@each_family
def test_with_a_choice_of_none_no_call_comes_back(inputs, dialect):
    chat = Chat(HI, [Tool("weather", None, WEATHER)], "none")
    request, processor = inputs(dialect).prepare(GenerateRequest(chat), "id", 9999)
    call = dialect.reply(calls=calls_for(dialect))
    if request.constraint:
        assert accepts(inputs, dialect, chat, dialect.reply("No call.", reasoning="Hm."))
        assert not accepts(inputs, dialect, chat, call)
    else:
        assert "weather" not in dialect.tokenizer().decode(request.prompt)
        outputs = (Output("id", token, None, 0) for token in dialect.tokenizer().encode(call).ids)
        assert not any(isinstance(d.part, Call) for o in outputs for d in processor.process(o)[0])


def test_a_value_that_the_grammar_allowed_is_never_repaired(inputs):
    arguments = {"city": "a\n<parameter=days>\n99"}
    script = QWEN_XML.tokenizer().encode(QWEN_XML.reply(calls=[("weather", arguments)])).ids

    def follow(output, mask):
        token = [*script, END][len(output)]
        assert token in allowed_tokens(mask)
        return token

    request = GenerateRequest(Chat(HI, [Tool("weather", None, WEATHER, strict=True)]))
    (found,), _ = generate(inputs(QWEN_XML), request, follow)
    assert json.loads(found.text) == arguments


@each_notation
def test_a_strict_date_is_enforced(inputs, dialect):
    schema = {"properties": {"day": {"type": "string", "format": "date"}}, "required": ["day"]}
    chat = Chat(HI, [Tool("f", None, schema, strict=True)], "required")
    allowed = {
        day: accepts(inputs, dialect, chat, dialect.reply(calls=[("f", {"day": day})]))
        for day in ("2024-02-29", "2024-02-30", "tomorrow")
    }
    assert allowed == {"2024-02-29": True, "2024-02-30": False, "tomorrow": False}


@pytest.mark.parametrize(
    ("name", "values", "read"),
    [
        ("date", st.dates(), datetime.date.fromisoformat),
        (
            "date-time",
            st.datetimes().map(lambda t: f"{t.isoformat()}Z"),
            datetime.datetime.fromisoformat,
        ),
        ("ipv4", st.ip_addresses(v=4), ipaddress.IPv4Address),
        ("ipv6", st.ip_addresses(v=6).filter(lambda a: not a.ipv4_mapped), ipaddress.IPv6Address),
        ("uuid", st.uuids(), uuid.UUID),
    ],
)
@settings(max_examples=20)
@given(data=st.data())
def test_a_string_format_matches_what_python_writes_and_reads(name, values, read, data):
    assert re.fullmatch(STRING_FORMATS[name], str(data.draw(values)))
    read(data.draw(st.from_regex(STRING_FORMATS[name], fullmatch=True)))


def linked(count):
    """Each parameter refers to a definition, and each of those to the next."""
    definitions = {
        f"d{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/d{(n + 1) % count}"}}}
        for n in range(count)
    }
    properties = {f"p{n}": {"$ref": f"#/$defs/d{n}", "description": f"{n}"} for n in range(count)}
    return {"type": "object", "properties": properties, "$defs": definitions}


@each_notation
def test_a_grammar_grows_in_proportion_to_its_references(dialect):
    def size(count):
        lark, tools = (
            LarkBuilder({}, lambda nbytes: None),
            [Tool("f", None, linked(count), strict=True)],
        )
        return len(lark.grammar(CallGrammar(lark, dialect.format, tools, several=True).whole()))

    assert size(100) < 4.5 * size(25)


MANY = {f"p{n:03}": {"type": "integer"} for n in range(499)}


@each_notation
@pytest.mark.parametrize(
    ("tools", "call"),
    [
        ([Tool("f", None, linked(400))], ("f", {"p0": {"next": {}}, "p399": {}})),
        ([Tool("f", None, {"properties": MANY})], ("f", {"p000": 1, "p498": 2})),
        ([Tool(f"f{n}", None, WEATHER) for n in range(800)], ("f799", {"city": "Rome"})),
    ],
    ids=["references", "optional", "tools"],
)
def test_a_very_large_grammar_is_served(inputs, dialect, tools, call):
    unlisted = [dataclasses.replace(tool, is_listed=False) for tool in tools]
    assert accepts(inputs, dialect, Chat(HI, unlisted, "required"), dialect.reply(calls=[call]))


def test_a_long_chain_of_references_does_not_overflow_the_stack(inputs):
    schema = linked(3000) | {"properties": {"p": {"$ref": "#/$defs/d0"}}}
    assert accepts(inputs, QWEN_JSON, Chat(HI), '{"p": {"next": {}}}', schema)


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ([Tool("f", None, linked(1001), True, False)], "1001 properties"),
        ([Tool("f", None, {"required": [*map(str, range(20_000))]}, True, False)], "too large"),
        ([Tool(f"f{n}", None, WEATHER, True, False) for n in range(1500)], "fewer tools"),
    ],
    ids=["properties", "values", "tools"],
)
def test_a_grammar_that_is_too_large_is_refused_first_and_in_words(inputs, tools, message):
    with pytest.raises(InputError, match=message):
        inputs(QWEN_JSON).prepare(GenerateRequest(Chat(HI, tools)), "id", 9999)


@pytest.mark.parametrize(
    "schema",
    [
        {"required": ["a"], "anyOf": [{"$ref": "#"}, {"type": "object"}]},
        {"properties": {"a": {"enum": [*range(2000)], "anyOf": [{}] * 2000, "oneOf": [{}] * 2000}}},
    ],
    ids=["loops", "multiplies"],
)
def test_choices_that_never_end_are_not_followed_to_the_end(schema):
    family, tools = FAMILIES["qwen3.5"], [Tool("f", None, schema)]
    found = parsed(family.syntax(tools), family.reply(calls=[("f", {"a": 1})]))
    assert found == [((0, "f"), '{"a": 1}')]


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


@settings(max_examples=80)
@given(schema=st.dictionaries(st.sampled_from(KEYWORDS), junk, max_size=3), strict=st.booleans())
def test_a_malformed_tool_schema_is_used_or_refused_but_never_breaks(inputs, schema, strict):
    for parameters in (schema, {"properties": {"a": schema}}):
        tools = [Tool("f", None, parameters, strict)]
        text = FAMILIES["qwen3.5"].reply(calls=[("f", {"a": 1})])
        ((_, found),) = parsed(FAMILIES["qwen3.5"].syntax(tools), text)
        assert json.loads(found)["a"] in (1, "1")
        for dialect in (QWEN_XML, FAMILIES["gemma-4"]):
            with contextlib.suppress(InputError):
                inputs(dialect).prepare(GenerateRequest(Chat(HI, tools, "required")), "id", 9999)


def test_a_grammar_that_fails_in_mid_reply_ends_it_with_an_error(inputs):
    (letter,) = QWEN_JSON.tokenizer().encode("x").ids

    def ignore_the_first_mask(output, mask):
        assert not output or not any(mask)
        return END if output else letter

    with pytest.raises(InputError, match="grammar failed"):
        generate(inputs(QWEN_JSON), GenerateRequest("a", schema=WEATHER), ignore_the_first_mask)


DECIMAL = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
GENERATED = {
    "type": "object",
    "properties": {
        "record": {
            "type": "object",
            "propertyNames": {"type": "string"},
            "additionalProperties": {"type": "boolean"},
        },
        "optional": {"anyOf": [{"not": {}}, {"enum": ["a"]}]},
        "never": {"not": {}},
        "not": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, DECIMAL]},
        "path": {"type": "string", "format": "path", "maxLength": 3},
    },
    "required": ["record", "optional", "not", "path"],
    "additionalProperties": False,
}


@each_notation
def test_what_zod_and_pydantic_write_is_enforced_as_an_answer_and_as_a_call(inputs, dialect):
    chat = Chat(HI, [Tool("f", None, GENERATED, strict=True)], "required", parallel_calls=False)
    end_tag = "".join(dialect.format.value_end[:2]) if dialect.format.parameter else "}"
    for request in (GenerateRequest(chat), GenerateRequest("a", schema=GENERATED)):
        found, _ = generate(inputs(dialect), request, Babbler(dialect.tokenizer(), 0, end_tag).next)
        jsonschema.validate(json.loads(found[-1].text), GENERATED)


def test_a_choice_is_not_narrowed_to_null(inputs):
    request = GenerateRequest("a", schema={"anyOf": [DECIMAL, {"type": "null"}]})
    with pytest.raises(InputError, match="cannot enforce"):
        inputs(QWEN_JSON).prepare(request, "id", 9999)


@pytest.mark.parametrize(
    ("grammar", "allowed", "forbidden"),
    [
        ('# An answer.\nroot ::= "yes" | "no" "!"{1,2}', ["yes", "no!!"], ["no", "yes!", ""]),
        ('root ::= word "x"\nword ::= [a-z]+', ["abx", "xx"], ["x", "ab"]),
        ('root ::= sum\nsum ::= [0-9] | "(" sum "+" sum ")"', ["(1+(2+3))"], ["(1+2", "( 1+2)"]),
        (r'root ::= "\u00e9\u0041a\\u0041" [\u0030-\u0031] .', ["éAa\\u00411\n"], ["éAa\\u00412a"]),
    ],
    ids=["choices", "overlapping rules", "recursion", "escapes"],
)
def test_a_gbnf_grammar_allows_its_own_language(inputs, grammar, allowed, forbidden):
    def is_allowed(text):
        request = inputs(QWEN_JSON).prepare(GenerateRequest("a", grammar=grammar), "id", 99)[0]
        tokens = [*QWEN_JSON.tokenizer().encode(text).ids, END]
        masks = (request.constraint.mask(tokens[:at]) for at in range(len(tokens)))
        return all(token in allowed_tokens(mask) for token, mask in zip(tokens, masks, strict=True))

    assert [text for text in allowed + forbidden if is_allowed(text)] == allowed


@pytest.mark.parametrize(
    "grammar", ["root ::= missing", 'a ::= "b"', 'root ::= ("a"', "root ::= " + "(" * 9999]
)
def test_a_grammar_that_is_no_gbnf_is_refused(inputs, grammar):
    with pytest.raises(InputError, match="GBNF"):
        inputs(QWEN_JSON).prepare(GenerateRequest("a", grammar=grammar), "id", 99)
