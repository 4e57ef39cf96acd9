"""From a reply's tokens to its parts."""

import dataclasses
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evener.pipeline.step import Logprobs
from gateway.text.chat import Tool
from gateway.text.codec import load_codec
from gateway.text.markup import PLACEHOLDERS, pieces
from gateway.text.output_parser import OutputParser
from gateway.text.reply import Syntax
from gateway.text.text_parser import TextParser
from gateway.text.tool_calls.formats import TOOL_FORMATS, find_tool_format
from testbed.fakes.families import FAMILIES, TYPED, each_family, parsed, parts, read
from testbed.models.hub import GRANITE

TOOLS = [Tool("f", None, TYPED)]
QWEN, HARMONY = FAMILIES["qwen3.5"], FAMILIES["gpt-oss"]

fragments = [*"a é😀\n\"'\\{}<,:>", "</tool_call>", "</parameter>.", "<parameter>a</parameter>"]
strings = st.lists(st.sampled_from(fragments)).map("".join)
prose = st.text("ab <é😀\n", max_size=12).map(str.strip)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": strings | st.sampled_from(["7", "null", "[]", "<parameters></parameters>"]),
        "count": st.integers(),
        "flag": st.booleans(),
        "list": st.lists(strings, max_size=2),
        "maybe": st.sampled_from([None, "7", "x"]),
    },
)


def from_tokens(family, text, **options):
    tokenizer = family.tokenizer()
    return read(tokenizer, family.syntax(TOOLS, **options), tokenizer.encode(text).ids)


def test_every_format_has_a_family_whose_template_shows_it():
    assert {find_tool_format(each.template) for each in FAMILIES.values()} == set(TOOL_FORMATS)


@each_family
@settings(max_examples=50)
@given(
    stop=st.lists(st.sampled_from(["stop", "\n\n", "<t", "é1"]), max_size=2),
    parallel=st.booleans(),
    random=st.randoms(use_true_random=True),
)
def test_any_text_has_the_same_parts_wherever_it_is_cut(dialect, stop, parallel, random):
    calls = [("f", {"text": "a, b" * 20, "list": ["c"], "count": 1})] * 2
    reply = dialect.reply(random.choice(["", "b"]), calls, random.choice(["", "a"]))
    stock = [*(set(pieces(reply)) - set(PLACEHOLDERS)), *dialect.tokens, *fragments, "stop"]
    stock.sort()
    noise = "".join(random.choices(stock, k=random.randrange(8)))
    at = random.randrange(len(reply))
    text = reply[:at] + noise + reply[at + random.choice([0, 1, 5, 999]) :]
    syntax = dialect.syntax(TOOLS, stop=stop, parallel_calls=parallel)
    whole = parsed(syntax, text)
    assert parsed(syntax, text, range(len(text))) == whole
    assert parsed(syntax, text, random.choices(range(len(text) + 1), k=5)) == whole


@functools.cache
def real_tokenizer():
    return load_codec(GRANITE).tokenizer


@each_family
@settings(max_examples=30)
@given(reasoning=prose, text=prose, calls=st.lists(arguments, max_size=3), real=st.booleans())
def test_a_reply_is_read_back_from_its_tokens(dialect, reasoning, text, calls, real):
    """Bytes cut every character, and a real vocabulary's tokens straddle the tags."""
    calls = calls if dialect.format.is_parallel else calls[:1]
    text = "" if calls and dialect.name == "llama-3" else text
    reply = dialect.reply(text, [("f", each) for each in calls], reasoning)
    if real:
        syntax = dialect.syntax(TOOLS, marker_tokens={})
        found = read(real_tokenizer(), syntax, real_tokenizer().encode(reply).ids)
    else:
        found = from_tokens(dialect, reply)
    expected = [("reasoning", reasoning if dialect.thinks else ""), ("text", text)]
    expected = [each for each in expected if each[1]] + [((i, "f"), c) for i, c in enumerate(calls)]
    assert [(p, t if isinstance(p, str) else json.loads(t)) for p, t in found] == expected


@each_family
def test_a_long_string_streams_before_its_call_ends(dialect):
    call = dialect.format.calls[-1 if dialect.name == "granite" else 0]  # its usual name is last
    format = dataclasses.replace(dialect.format, calls=(call,))
    begun = format.write([{"name": "f", "arguments": {"text": "a" * 200 + "z"}}]).partition("az")[0]
    ((part, text),) = parts(TextParser(dialect.syntax(TOOLS)).push(begun))
    assert part == (0, "f") and text.startswith('{"text": "' + "a" * 100)


@pytest.mark.parametrize("name", ["granite", "qwen3", "qwen3.5", "glm-4.5", "llama-3", "mistral"])
@pytest.mark.parametrize(
    "text",
    [
        *("Write <tool_call> first. ", ' <tool_call>{"a": 1} x', "<tool_call>\n[{"),
        *("<function=g>\n", "Write `<function=f>` first.", '<function=f>{"a": 1}</function>'),
        *('{"name": "Alice"}', "f {text}", "[TOOL_CALLS] opens a call."),
    ],
)
def test_what_only_looks_like_a_call_stays_text(name, text):
    assert parsed(FAMILIES[name].syntax(TOOLS), text) == [("text", text)]


def test_only_its_token_ends_reasoning():
    spelt = [QWEN.tokenizer().encode(char).ids[0] for char in "a</think>b"]
    found = read(QWEN.tokenizer(), QWEN.syntax(TOOLS, reasoning="open"), spelt)
    assert found == [("reasoning", "a</think>b")]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm-4.7", "kimi-k2", "gemma-4", "mistral"])
def test_a_call_in_reasoning_counts_only_if_the_reply_ends_with_it(name):
    family = FAMILIES[name]
    draft, real = (family.reply(calls=[("f", {"count": count})]) for count in (1, 2))
    made = [("reasoning", "Hm."), ((0, "f"), '{"count": 1}')]
    closed = family.reply(reasoning=f"Hm.{draft}")
    assert from_tokens(family, closed.partition(draft)[0] + draft) == made
    assert from_tokens(family, closed) == made
    for thought in (f"Hm.{draft}", f"Hm.{draft} No.", f"Hm.{draft.partition('1')[0]}".strip()):
        found = from_tokens(family, family.reply(reasoning=thought) + real)
        assert found == [("reasoning", thought), ((0, "f"), '{"count": 2}')]


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
@pytest.mark.parametrize("after", ["", " tags.", '{"a": "', "<function=f", "<tool_call>"])
def test_reasoning_goes_on_after_an_opener_that_no_call_follows(name, after):
    thought = f"Use <tool_call>{after}"
    found = from_tokens(FAMILIES[name], f'{thought}</think>Say "}}', reasoning="open")
    assert found == [("reasoning", thought), ("text", 'Say "}')]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("<|channel|>final <|constrain|>json<|message|>{}", ("text", "{}")),
        ("<|channel|>commentary<|channel|>final<|message|>b", ("text", "b")),
        (" to=functions.f<|channel|>commentary json<|message|>{}", ((0, "f"), "{}")),
        ("<|channel|>analysis to=functions.f code<|message|>{}", ((0, "f"), "{}")),
        ("<|channel|>commentary to=functions.f<|message|>{}", ((0, "f"), "{}")),
    ],
)
def test_harmony_has_several_headers_for_one_meaning(message, expected):
    thought = HARMONY.reply(reasoning="a")
    assert from_tokens(HARMONY, thought * 2 + message) == [("reasoning", "aa"), expected]


def test_the_answers_logprobs_leave_out_its_framing():
    tokenizer, logprobs = HARMONY.tokenizer(), Logprobs(-1, ())
    parser = OutputParser(tokenizer, HARMONY.syntax([]))
    tokens = tokenizer.encode(HARMONY.reply("Hi.", reasoning="Hm.")).ids
    deltas = [delta for token in tokens for delta in parser.push(token, logprobs)]
    assert sum(len(delta.logprobs) for delta in deltas + parser.close()) == len("Hi.")


def test_a_control_token_is_left_out_of_the_answer_but_may_stop_it():
    tokenizer = QWEN.tokenizer()
    tokens = tokenizer.encode("a<|im_start|>b").ids
    assert read(tokenizer, Syntax(), tokens) == [("text", "ab")]
    assert read(tokenizer, Syntax(stop=["<|im_start|>"]), tokens) == [("text", "a")]


@each_family
def test_a_control_token_in_an_argument_is_kept(dialect):
    text = f"a{dialect.tokens[0]}b"
    ((_, found),) = from_tokens(dialect, dialect.reply(calls=[("f", {"text": text})]))
    assert json.loads(found) == {"text": text}
