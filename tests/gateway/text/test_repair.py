"""A damaged call comes back as it was meant, as unfinished or as text: never whole and wrong."""

import collections
import json
import re
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.text.chat import Tool
from gateway.text.text_parser import TextParser
from testbed.fakes.families import FAMILIES, TYPED, each_family, parsed, parts, read

TOOLS = [Tool("weather", None, TYPED), Tool("clock")]
QWEN_XML, QWEN_JSON, GLM = FAMILIES["qwen3.5"], FAMILIES["qwen3"], FAMILIES["glm-4.7"]
GEMMA, HARMONY = FAMILIES["gemma-4"], FAMILIES["gpt-oss"]
TAG = r"""<\|"\|>|</?[^<>\n]+>|\[[A-Z_]+\]"""
QUOTE = r'(?<![\\|])"'

# With no tags, so that all of those in a call are the format's.
strings = st.lists(
    st.sampled_from([*"ab7 ,:{}[]'\\\né", '"a"', "count", ",path:", "="]), max_size=5
).map("".join)
arguments = st.fixed_dictionaries(
    {},
    optional={
        "text": strings,
        "count": st.integers(0, 99),
        "list": st.lists(strings, max_size=2),
        "path": strings,
        "map": st.fixed_dictionaries({"deep": st.booleans() | strings}),
    },
)


def damaged_tags(tag, random):
    """Dropped, doubled, less a bracket, and with one letter dropped, doubled, changed or swapped.

    A name or a key inside the tag is not part of its spelling.
    """
    yield from ("", tag * 2, tag[1:], tag[:-1])
    if letters := [found.start() for found in re.finditer("[A-Za-z]", tag.partition("=")[0])]:
        at = random.choice(letters[:-1])
        before, letter, after = tag[:at], tag[at], tag[at + 1 :]
        yield from (before + wrong + after for wrong in ("", letter * 2, "x"))
        yield before + after[0] + letter + after[1:]


def slips(text, family, random):
    """Every slip in a tag, a quote or the comma after one, as its span and what stands there."""
    for found in re.finditer(r'(?<!\\)"(,) "[a-z]+":|"\|>(,)[a-z]+:', text):
        at = found.start(found.lastindex)
        if text[:at].count('<|"|>') % 2 == 0 and not family.format.parameter:  # or it is content
            yield at, at + 1, ""
    for found in re.finditer(TAG, text):
        yield from ((*found.span(), wrong) for wrong in damaged_tags(found[0], random))
    for found in re.finditer(QUOTE, text):
        if not is_in_bare_string(text[: found.start()], family):
            yield from ((*found.span(), wrong) for wrong in ("", '""', "'"))


def with_slips(text, *chosen):
    for start, end, wrong in sorted(chosen, reverse=True):
        text = text[:start] + wrong + text[end:]
    return text


def damaged(text, family, random):
    return [with_slips(text, slip) for slip in slips(text, family, random)]


def two_slips(text, family, random, count):
    each = list(slips(text, family, random))
    pairs = (sorted(random.sample(each, 2)) for _ in range(count))
    return [with_slips(text, first, second) for first, second in pairs if first[1] <= second[0]]


def is_in_bare_string(before, family):
    """There a quote is content, and no parser could know that it has changed."""
    if family.name == "gemma-4":
        return True
    return bool(
        family.format.parameter
        and re.search(r'(text|path)("( string="true")?|</arg_key>\s*<arg_value)?>[^<]*\Z', before)
    )


def outcome(family, text, calls):
    """Fails if a whole call is not one of `calls`, in their order."""
    parser = TextParser(family.syntax(TOOLS, marker_tokens={}))
    found = parts(parser.push(text) + parser.close())
    made = [(part[1], written) for part, written in found if part != "text"]
    if parser.call_is_open:
        with pytest.raises(json.JSONDecodeError):
            json.loads(made.pop()[1])
    whole, meant = [(name, json.loads(written)) for name, written in made], iter(calls)
    assert all(call in meant for call in whole), text
    if parser.call_is_open:
        return "unfinished"
    assert whole == calls or len(found) > len(made), text  # what is no call is given as text
    return "repaired" if whole == calls else "text"


def calls_for(family, *arguments):
    return [
        ("weather", each) for each in (arguments if family.format.is_parallel else arguments[:1])
    ]


@each_family
@settings(max_examples=2)
@given(first=arguments, second=arguments, random=st.randoms(use_true_random=True))
def test_no_slip_gives_a_whole_call_with_a_wrong_argument(dialect, first, second, random):
    calls = calls_for(dialect, first, second)
    texts = list(damaged(dialect.reply(calls=calls), dialect, random))
    for text in texts:
        outcome(dialect, text, calls)
    syntax = dialect.syntax(TOOLS)
    for text in random.sample(texts, 5):
        assert parsed(syntax, text, range(len(text))) == parsed(syntax, text), text


@each_family
def test_most_slips_are_repaired(dialect):
    """Giving every call as text would pass the test above."""
    calls = calls_for(dialect, {"text": "Rome", "count": 2, "list": ["a", "b"]}, {"path": "c"})
    texts = damaged(dialect.reply(calls=calls), dialect, Random(0))
    outcomes = collections.Counter(outcome(dialect, text, calls) for text in texts)
    assert outcomes["repaired"] > outcomes.total() / 2


@each_family
def test_no_slip_loses_an_empty_value_or_call_or_a_files_last_newline(dialect):
    calls = calls_for(dialect, {"count": 2, "path": "", "text": "a\nb\n"}, {})
    text = dialect.reply(calls=calls)
    with_its_newline = re.sub(rf"(b\n+)({TAG})\n", r"\1", text)
    for each in (*damaged(text, dialect, Random(0)), with_its_newline):
        outcome(dialect, each, calls)


@each_family
def test_two_slips_among_plain_values_give_no_wrong_argument(dialect):
    """Among others they may make a flawless call, as where `["a", "b"]` loses its inner quotes."""
    calls = calls_for(dialect, {"text": "a b", "count": 2, "map": {"deep": "c"}}, {"path": "d"})
    for text in two_slips(dialect.reply(calls=calls), dialect, Random(0), 100):
        outcome(dialect, text, calls)


def xml(*parameters):
    return f"<tool_call>\n<function=weather>\n{''.join(parameters)}</function>\n</tool_call>"


def as_json(arguments):
    return f'<tool_call>\n{{"name": "weather", "arguments": {arguments}}}\n</tool_call>'


def gemma(arguments):
    return f"<|tool_call>call:weather{arguments}<tool_call|>".replace("§", '<|"|>')


COUNT = "<parameter=count>\n2\n</parameter>\n"
TWO = [("weather", {"text": "a"}), ("weather", {"path": "b"})]
BOTH = {"text": "a", "count": 2}


@pytest.mark.parametrize(
    ("family", "text", "expected"),
    [
        (QWEN_XML, xml("<parameter=text>\na\n", COUNT), BOTH),
        (QWEN_XML, xml("<parameter=text>\na", COUNT), BOTH),
        (QWEN_XML, xml("<parameter=text>\na\n\n", COUNT), BOTH),
        (QWEN_XML, xml("<parameter=text>\na\nb\n"), {"text": "a\nb"}),
        (QWEN_XML, xml(COUNT, "</parameter>\n"), {"count": 2}),
        (QWEN_XML, "<function=weather><parameter=text>a<parameter=count>2</function>", BOTH),
        (QWEN_XML, xml("<parameter=text\na\n</parameter>\n", COUNT), BOTH),
        (QWEN_XML, xml("<parameter=text>\na\n</text>\n", COUNT), BOTH),
        (QWEN_XML, xml("<parameter=text>\na\n</param>\n", COUNT), BOTH),
        (QWEN_XML, xml("<parameter=text>\n<b>a</b>\n"), {"text": "<b>a</b>"}),
        (QWEN_XML, xml(COUNT).replace("weather>", "weather"), {"count": 2}),
        (QWEN_XML, xml("<parameter=list>['oak', 'elm']</parameter>"), {"list": ["oak", "elm"]}),
        (QWEN_XML, xml("<parameter=map>{'deep': True}</parameter>"), {"map": {"deep": True}}),
        (QWEN_XML, xml('<parameter=list>\n["a, "b"]\n</parameter>\n'), {"list": ["a", "b"]}),
        (QWEN_XML, xml(COUNT) + "\n</function_invocation>", {"count": 2}),
        (QWEN_XML, xml(COUNT).replace("/function", "/function_invocation"), {"count": 2}),
        (
            QWEN_XML,
            "<function=weather><parameter=count>few</parameter></tool_call>",
            {"count": "few"},
        ),
        (QWEN_XML, "<function=weather><parameter=new>[1]</parameter></function>", {"new": [1]}),
        (QWEN_JSON, as_json(r'{"text": "v\d+"}'), {"text": r"v\d+"}),
        (QWEN_JSON, as_json('{\n"text": "a\n\tb \\\nc"}'), {"text": "a\n\tb \\\nc"}),
        (QWEN_JSON, as_json("{'text': 'it\\'s', 'flag': False,}"), {"text": "it's", "flag": False}),
        (QWEN_JSON, as_json('{"text": "a, "count": 2}'), BOTH),
        (QWEN_JSON, as_json('{"text": "a", "count": 2'), BOTH),
        (QWEN_JSON, as_json('{"list": "[\\"a\\"]", "count": "2"}'), {"list": ["a"], "count": 2}),
        (QWEN_JSON, as_json(json.dumps(json.dumps(BOTH))), BOTH),
        (QWEN_JSON, '{"name": "weather", "arguments": {"count": 2}}', {"count": 2}),
        (QWEN_JSON, as_json('{"text": "a" "count": 2}'), BOTH),
        (HARMONY, HARMONY.reply(calls=[("weather", BOTH)]).replace("commentary", "comment"), BOTH),
        (HARMONY, HARMONY.reply(calls=[("weather", BOTH)]).replace("json", "yaml"), BOTH),
        (GEMMA, gemma("{count:2,text:a§}"), BOTH),
        (GEMMA, gemma("{text:[7, {b}]\n§,count:2}"), {"text": "[7, {b}]\n", "count": 2}),
        (
            GEMMA,
            gemma("{list:[a§,§b§,7§],maybe:null,path:§c§}"),
            {"list": ["a", "b", "7"], "maybe": None, "path": "c"},
        ),
        (GEMMA, gemma("{text:§a§count:2}"), BOTH),
        (GEMMA, gemma("{text:§a§\ncount:2}"), BOTH),
        (GEMMA, gemma("(text=§a§,count=2)"), BOTH),
        (GEMMA, gemma('(text="a", count=2)'), BOTH),
        (GEMMA, gemma("(list=['a'], map={'deep': True})"), {"list": ["a"], "map": {"deep": True}}),
        (GLM, GLM.reply(calls=[("weather", BOTH)]).replace("<arg_key>", "", 1), BOTH),
        (FAMILIES["granite"], '<|tool_call|> {"name": "weather"}', {}),
    ],
)
def test_a_common_slip_gives_the_call_alone(family, text, expected):
    ((part, found),) = parsed(family.syntax(TOOLS), text)
    assert (part, json.loads(found)) == ((0, "weather"), expected)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        (QWEN_XML, xml("<parameter=text>\na\n</parameter>\n2\n</parameter>\n")),
        (QWEN_XML, xml("<parameter=text>\na\n<parameter=unlisted>\n2\n</parameter>\n")),
        (QWEN_XML, xml("<parameter=text>\na</div>\n", COUNT)),
        (QWEN_XML, xml('<parameter=list>\n["say "a", "b"]\n</parameter>\n')),
        (QWEN_JSON, as_json(r'{"text": "\bv\d+"}')),
        (QWEN_JSON, as_json('{"text": "say "hi" now"}')),
        (QWEN_JSON, as_json('{"text": "a"}}, "count": 2}')),
        (QWEN_JSON, as_json('{"count: 2, text": "a"}')),
        (FAMILIES["mistral"], '[TOOL_CALLS]weather[ARGS]{"text": ""}[a"}'),
        (FAMILIES["gemma-4"], '<|tool_call>call:weather{path:<|"|>a,text:<|"|>}\nb<|"|>}'),
        (QWEN_XML, xml("<parameter=text>\nWrite <parameter=path> first.\n</parameter>\n")),
        (GLM, GLM.reply(calls=TWO).replace("</arg_value></tool_call>", "</arg_value", 1)),
        (QWEN_JSON, as_json('{"list": ' + "[" * 5000)),
        (QWEN_JSON, as_json('{"text":  ", "count": 2}')),
        (QWEN_JSON, as_json("""{"text": 'a", "count": 2, "path": "b'}""")),
        (QWEN_JSON, as_json("""{"map": {"deep': true}, 'path": "b"}}""")),
        (QWEN_XML, xml("<parameter=text>\na\n</paramter>\n\n2\n</parameter>\n")),
        (QWEN_XML, xml("<parameter=text>\na\nb\n\n", COUNT)),
        (FAMILIES["gemma-4"], '<|tool_call>call:weather{path:<|"|>a,text:|"|>b<|"|>}<tool_call|>'),
        (
            FAMILIES["mistral-nemo"],
            '[TOOL_CALLS][{"name": "weather", "arguments": {"text": ""}] a"}}]',
        ),
        (GEMMA, gemma("{text: a§}")),
        (GEMMA, gemma("{path:a,text:b§}")),
        (GEMMA, gemma("{path:§a,text:§maybe:b§}")),
        (GEMMA, gemma("{text:§a§unlisted:2}")),
        (GEMMA, gemma("(§a§)")),
        (GEMMA, gemma("{path:§§,text:b§}")),
        (QWEN_JSON, as_json('{"text": "a b, "count: 2}')),
        (FAMILIES["mistral"], '[TOOL_CALLS]weather[ARGS]{"text": "int f() {}'),
        (QWEN_XML, xml("<parameter=text>\na\n\n", COUNT[1:])),
        (QWEN_XML, xml("<parameter=text>\na\n\n").replace("</function>", "/function>")),
    ],
    ids=range(30),
)
def test_a_call_in_doubt_is_left_unfinished(family, text):
    assert outcome(family, text, []) == "unfinished"


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.5", "glm-4.7", "minimax-m2"])
def test_a_value_may_hold_a_whole_call(name):
    family = FAMILIES[name]
    calls = [("weather", {"text": family.reply(calls=[("other", {"a": 1, "b": 2})]), "count": 2})]
    assert outcome(family, family.reply(calls=calls), calls) == "repaired"


def test_a_value_may_hold_an_element_named_like_one_of_its_tools_parameters():
    family = FAMILIES["minimax-m2"]
    calls = [("weather", {"text": '<a>\n  <parameter name="path">b</parameter>\n</a>'})]
    assert outcome(family, family.reply(calls=calls), calls) == "repaired"


@pytest.mark.parametrize("name", ["qwen3.5", "minimax-m2"])
@pytest.mark.parametrize("text", ["a\n</parameters>\n</method>", "<parametre>\na\n</parametre>\nb"])
def test_a_value_may_hold_tags_that_look_like_a_misspelt_end(name, text):
    calls = [("weather", {"text": text, "count": 2})]
    assert outcome(FAMILIES[name], FAMILIES[name].reply(calls=calls), calls) == "repaired"


def test_a_name_that_ran_into_its_first_key_is_cut_only_where_that_is_certain():
    def names(*tools):
        text = "<tool_call>run_jobcode</arg_key><arg_value>1</arg_value></tool_call>"
        return [part for part, _ in parsed(GLM.syntax(tools), text)]

    run_job = Tool("run_job", None, {"properties": {"code": {}}})
    assert names(Tool("run"), run_job) == [(0, "run_job")]
    assert names(Tool("run", None, {"properties": {"_jobcode": {}}}), run_job) == ["text"]


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["tools", "none"])
@pytest.mark.parametrize(
    "header", ["finall", "fianl", "Final", "final json", "final <|constrain|>yaml", "answer", ""]
)
def test_a_channels_header_never_lands_in_the_answer(tools, header):
    text = "<|channel|>analyis<|message|>Hm.<|end|><|start|>assistant"
    text += f"<|channel|>{header}<|message|>Yes."
    syntax, tokenizer = HARMONY.syntax(tools), HARMONY.tokenizer()
    expected = [("reasoning", "Hm."), ("text", "Yes.")]
    assert read(tokenizer, syntax, tokenizer.encode(text).ids) == expected
    assert parsed(syntax, text) == parsed(syntax, text, range(len(text))) == expected
