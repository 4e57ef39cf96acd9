"""Each family's published chat template, from the pinned llama.cpp's source, in all three APIs."""

import functools
import itertools
import json
from typing import Literal

import pydantic
import pytest

from gateway.text.chat import Chat, Message, Tool, ToolCall
from gateway.text.codec import load_codec
from gateway.text.prompt import chat_prompt
from gateway.text.reasoning import THINK, find_reasoning_format
from testbed.fakes.dialects import CALLS, WEATHER
from testbed.fakes.families import parsed
from testbed.published import PUBLISHED, published

pytestmark = pytest.mark.templates

FUNCTION = {"name": "weather", "description": "Forecasts.", "parameters": WEATHER}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASK = {"role": "user", "content": "Weather?"}


@pytest.fixture(params=PUBLISHED)
def dialect(request):
    return published(request.param)


@pytest.fixture(scope="module")
def renderers(tmp_path_factory):
    """A function from a family to our rendering of a chat and transformers', both as text."""
    import transformers

    @functools.cache
    def get(family):
        folder = family.write(tmp_path_factory.mktemp("model"))
        codec = load_codec(folder)
        oracle = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

        def ours(*messages, **options):
            return chat_prompt(codec, Chat(messages, **options), 2**20).text

        return ours, functools.partial(oracle.apply_chat_template, tokenize=False)

    return get


def calls_for(family):
    return CALLS if family.format.is_parallel else CALLS[:1]


def round_trip(family):
    """A turn of calls and their results, as the model's makers say to write it."""
    ids = [
        (family.format.call_id or "call_{index}").format(name=name, index=index)
        for index, (name, _) in enumerate(calls_for(family))
    ]
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, calls_for(family), strict=True)
    ]
    field = "thinking" if family.name == "gpt-oss" else "reasoning_content"
    turn = {"role": "assistant", "content": "", field: "Hm.", "tool_calls": calls}
    return [turn, *({"role": "tool", "tool_call_id": id, "content": "warm"} for id in ids)]


def skip_if_transformers_refuses(family):
    if ".append(" in family.template:
        pytest.skip("llama.cpp's copy appends to a list, which transformers' sandbox forbids")


@pytest.mark.parametrize("thinking", [None, True])
def test_a_plain_chat_renders_as_in_transformers(renderers, dialect, thinking):
    ours, theirs = renderers(dialect)
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Weather?")]
    expected = theirs(
        [{"role": role, "content": content} for role, content in turns],
        add_generation_prompt=True,
        **{"enable_thinking": True} if thinking else {},
    )
    assert ours(*(Message(*turn) for turn in turns), thinking=thinking) == expected


def test_a_tool_round_trip_renders_as_in_transformers(renderers, dialect):
    skip_if_transformers_refuses(dialect)
    ours, theirs = renderers(dialect)
    calls = [ToolCall(f"call_{n}", *call) for n, call in enumerate(calls_for(dialect))]
    results = [Message("tool", "warm", tool_call_id=call.id) for call in calls]
    turn = Message("assistant", "", "Hm.", tuple(calls))
    found = ours(Message(**ASK), turn, *results, tools=[Tool(**FUNCTION)])
    expected = theirs([ASK, *round_trip(dialect)], tools=TOOLS, add_generation_prompt=True)
    if dialect.name in ("deepseek-v3", "deepseek-v3.1"):  # which leave tools to a system message
        assert json.dumps(FUNCTION) in found and json.dumps(FUNCTION) not in expected
        # transformers drops a null content, for want of which V3's adds an empty turn.
        empty_turn = f"{dialect.tokens[2]}{dialect.tokens[0]}"
        assert found.endswith(expected.removeprefix("<s>").replace(empty_turn, ""))
    else:
        assert found == expected


def test_calls_as_the_template_writes_them_are_read_back_wherever_they_are_cut(renderers, dialect):
    skip_if_transformers_refuses(dialect)
    theirs = renderers(dialect)[1]
    turn = theirs([ASK, round_trip(dialect)[0]], tools=TOOLS).partition("Weather?")[2]
    text = turn[turn.index(" to=" if dialect.name == "gpt-oss" else dialect.format.starts[0]) :]
    for stop in (dialect.tokens[0], "<|call|>", "<|tool_response>"):
        text = text.partition(stop)[0]
    syntax = dialect.syntax([Tool(**FUNCTION)])
    for cuts in ([], range(len(text)), *([at] for at in range(len(text)))):
        found = [(p[1], json.loads(t)) for p, t in parsed(syntax, text, cuts) if p != "reasoning"]
        assert found == calls_for(dialect)


def say(worker, dialect, ask, text="", calls=(), thought="Hm."):
    """Script a reply, with reasoning where the prompt that `ask` sends leaves room for it."""
    worker.say("")
    ask()
    prompt, marks = worker.prompt.rstrip(), find_reasoning_format(dialect.template) or THINK
    may_reason = marks.start in (dialect.thinks or "") and not prompt.endswith(marks.end)
    reasoning = thought if may_reason else ""
    reply = dialect.reply(text, calls, reasoning)
    worker.say(reply.partition(marks.start)[2] if prompt.endswith(marks.start) else reply)
    return reasoning


def chat_completions(client, claude, streams, history):
    options = {"model": "any", "messages": [ASK, *history], "tools": TOOLS}
    options["reasoning_effort"] = "high"
    if streams:
        with client.chat.completions.stream(**options) as stream:
            reply = stream.until_done().current_completion_snapshot
    else:
        reply = client.chat.completions.create(**options)
    message = reply.choices[0].message
    calls = message.tool_calls or ()
    results = [{"role": "tool", "tool_call_id": call.id, "content": "warm"} for call in calls]
    return (
        getattr(message, "reasoning_content", ""),
        message.content or "",
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        [message.model_dump(), *results],
    )


def responses(client, claude, streams, history):
    tools = [{"type": "function", "strict": False, **FUNCTION}]
    options = {"model": "any", "input": [ASK, *history], "tools": tools}
    options["reasoning"] = {"effort": "high"}
    if streams:
        *_, last = client.responses.create(**options, stream=True)
    reply = last.response if streams else client.responses.create(**options)
    calls = [item for item in reply.output if item.type == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "warm"}
        for call in calls
    ]
    return (
        "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
        reply.output_text,
        [(call.name, json.loads(call.arguments)) for call in calls],
        [*reply.output, *results],
    )


def messages(client, claude, streams, history):
    tools = [{"name": "weather", "input_schema": WEATHER}]
    options = {"model": "any", "max_tokens": 2000, "messages": [ASK, *history], "tools": tools}
    options["thinking"] = {"type": "adaptive"}
    if streams:
        with claude.messages.stream(**options) as stream:
            blocks = stream.get_final_message().content
    else:
        blocks = claude.messages.create(**options).content
    calls = [block for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "warm"} for call in calls]
    beside = {"type": "text", "text": "Go on."}
    return (
        "".join(block.thinking for block in blocks if block.type == "thinking"),
        "".join(block.text for block in blocks if block.type == "text"),
        [(call.name, call.input) for call in calls],
        [{"role": "assistant", "content": blocks}, {"role": "user", "content": [*results, beside]}],
    )


@pytest.mark.parametrize("api", [chat_completions, responses, messages])
def test_a_tool_round_trip_works_in_each_api(client, claude, worker, dialect, api):
    """Each token is one byte or one tag, so that a stream is cut wherever it can be."""
    ask = functools.partial(api, client, claude)
    preamble = "" if dialect.name == "llama-3" else "Let me see."
    reasoning = say(worker, dialect, lambda: ask(False, []), preamble, calls_for(dialect))
    for streams in (False, True):
        *found, history = ask(streams, [])
        assert found == [reasoning, preamble, calls_for(dialect)]
    reasoning = say(worker, dialect, lambda: ask(False, history), "Sunny.")
    assert ask(True, history)[:3] == (reasoning, "Sunny.", [])
    assert worker.prompt.count("warm") == len(calls_for(dialect)) and "rich" in worker.prompt


def test_a_named_strict_tool_is_called_once_reasoning_has_had_its_budget(client, worker, dialect):
    """The model would rather reason at length, and then talk."""
    schema = WEATHER | {"properties": {"city": {"enum": ["Rome"]}}}
    tool = {"type": "function", "function": FUNCTION | {"parameters": schema, "strict": True}}
    choice = {"type": "function", "function": {"name": "weather"}}
    options = {"model": "any", "messages": [ASK], "tools": [tool], "reasoning_effort": "high"}
    ask = functools.partial(client.chat.completions.create, **options)
    reasons = say(worker, dialect, functools.partial(ask, max_tokens=1), "No.", thought="a" * 99)
    reply = ask(tool_choice=choice, extra_body={"reasoning_budget": 10})
    assert not reasons or reply.choices[0].message.reasoning_content in ("a" * 9, "a" * 10)
    (call,) = reply.choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Rome"}


@pytest.mark.parametrize("name", [*PUBLISHED, "google-gemma-2-2b-it"])
def test_a_system_message_reaches_the_model_wherever_it_stands(renderers, name):
    ours = renderers(published(name))[0]
    system, hi, answer = Message("system", "Be brief."), Message(**ASK), Message("assistant", "a")
    for chat in ([system], [system, hi], [hi, system], [hi, answer, system, hi]):
        assert "Be brief." in ours(*chat)


@pytest.mark.parametrize("name", ["LFM2.5-8B-A1B", "poolside-Laguna-XS.2"])
def test_a_template_with_generation_tags_renders_as_in_transformers(renderers, name):
    ours, theirs = renderers(published(name))
    turns = [ASK, {"role": "assistant", "content": "Where?"}, ASK]
    assert "endgeneration" in published(name).template
    assert ours(*(Message(**turn) for turn in turns)) == theirs(turns, add_generation_prompt=True)


def conversation(roles):
    """A message for each letter: system, user, assistant, a call with text before it, a tool's."""
    messages, call_id = [], "lost"
    for at, role in enumerate(roles):
        text = f"text{at}."
        if role == "c":
            call = ToolCall(call_id := f"id{at}", "weather", {"city": f"city{at}."})
            messages.append(Message("assistant", text, "", (call,)))
        else:
            name = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}[role]
            messages.append(Message(name, text, tool_call_id=call_id if role == "t" else ""))
    return messages


def test_messages_in_any_order_all_reach_the_prompt_in_that_order(renderers, dialect):
    ours = renderers(dialect)[0]
    for roles in itertools.chain(*(itertools.product("suact", repeat=n) for n in (1, 2, 3))):
        prompt = ours(*conversation(roles), tools=[Tool(**FUNCTION)])
        places = [prompt.index(f"text{at}.") for at in range(len(roles))]
        # Mistral Nemo was trained with the system prompt in the last question.
        places = places[dialect.name == "mistral-nemo" and roles[0] == "s" :]
        assert places == sorted(places), roles
        assert all(f"city{at}." in prompt for at, role in enumerate(roles) if role == "c"), roles
        assert not prompt.rstrip().endswith(dialect.tokens[0]), roles


@pytest.mark.parametrize("round", ["ct", "cts"], ids=["plain", "with reminders"])
def test_each_round_of_a_tool_loop_extends_the_last(renderers, dialect, round):
    ours = renderers(dialect)[0]
    rounds = ["suau" + round * count for count in range(4)]
    prompts = [ours(*conversation(roles), tools=[Tool(**FUNCTION)]) for roles in rounds]
    for roles, prompt, following in zip(rounds, prompts, prompts[1:], strict=False):
        assert following.startswith(prompt[: prompt.index(f"text{len(roles) - 1}.")])


class Stop(pydantic.BaseModel):
    harbour: str
    nights: int | None = None


class Trip(pydantic.BaseModel):
    description: str = pydantic.Field(description="In a sentence.")
    type: Literal[1, 2] = 1
    berth: Literal["deck", "cabin", None] = None
    stops: list[Stop]
    first: Stop | None = None


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (Trip.model_json_schema(), ["In a sentence.", "berth", "stops", "harbour", "nights"]),
        ({"properties": {"type": {"type": "string", "description": "Ferry."}}}, ["Ferry."]),
        ({"properties": {"knots": {"type": "integer", "enum": [7, 9], "default": 7}}}, ["knots"]),
        ({"properties": {"cargo": True, "crew": {"type": ["array", "null"]}}}, ["cargo", "crew"]),
        ({"anyOf": [{"properties": {"port": {}}}, {"properties": {"quay": {}}}]}, ["port", "quay"]),
    ],
    ids=["pydantic", "a keyword's name", "a number as default", "odd types", "a choice"],
)
def test_each_parameter_of_a_tool_reaches_the_prompt(renderers, dialect, schema, words):
    tools = [Tool("sail", "Books it.", {"type": "object"} | schema), Tool("moor")]
    prompt = renderers(dialect)[0](Message(**ASK), tools=tools)
    assert [word for word in ("sail", "Books it.", "moor", *words) if word not in prompt] == []
    if "$defs" not in schema and len(words) == 1:
        assert "as a JSON Schema" not in prompt  # the template's own notation is enough
