"""Chat Completions and Completions, through OpenAI's client."""

import json
import re
import time

import jsonschema
import openai
import pydantic
import pytest

from gateway.engine.input_processor import InputProcessor
from testbed.fakes.dialects import CALLS, WEATHER, every_dialect, reasoning_dialects
from testbed.fakes.families import FAMILIES

ASK = {"role": "user", "content": "Weather?"}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "clock", "description": "Tells the time."}},
]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def create(messages=(ASK,), **options):
        options |= {"model": "any", "messages": messages}
        if request.param == "whole":
            return client.chat.completions.create(**options)
        with client.chat.completions.stream(
            **options, stream_options={"include_usage": True}
        ) as stream:
            return stream.until_done().current_completion_snapshot

    return create


def calls_of(reply):
    calls = reply.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def test_each_of_n_choices_is_a_whole_message_with_its_own_calls(chat, worker, dialect):
    worker.say(dialect.reply("Let me see.", CALLS))
    one, three = chat(tools=TOOLS), chat(tools=TOOLS, n=3)
    assert [choice.index for choice in three.choices] == [0, 1, 2]
    for choice in three.choices:
        assert (choice.message.role, choice.message.content) == ("assistant", "Let me see.")
        assert choice.finish_reason == "tool_calls"
        assert calls_of(three.model_copy(update={"choices": [choice]})) == CALLS
    assert three.usage.prompt_tokens == one.usage.prompt_tokens
    assert three.usage.completion_tokens == 3 * one.usage.completion_tokens


@every_dialect
def test_a_tool_round_trip_reads_only_the_results_on_its_second_turn(chat, worker, dialect):
    said = dialect.reply("Let me see.", CALLS, "Two cities.")
    worker.say(said)
    first = chat(tools=TOOLS)
    message, asked = first.choices[0].message, worker.prompt
    assert (message.content, calls_of(first)) == ("Let me see.", CALLS)
    assert first.choices[0].finish_reason == "tool_calls"
    assert len({call.id for call in message.tool_calls}) == 2

    worker.say(dialect.reply("Sunny."))
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ("warm", "cold"), strict=True)
    ]
    second = chat([ASK, message.model_dump(), *reversed(results)], tools=TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == (
        "Sunny.",
        "stop",
    )
    assert worker.prompt.startswith(asked + said)
    assert worker.prompt.index("warm") < worker.prompt.index("cold")
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_a_streamed_call_gives_its_id_and_name_once_and_then_its_arguments(client, worker, dialect):
    worker.say(dialect.reply(calls=[("weather", {"city": "Villefranche-sur-Mer"})] * 2))
    chunks = client.chat.completions.create(model="any", messages=[ASK], tools=TOOLS, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    for index in (0, 1):
        first, *rest = (part for part in parts if part.index == index)
        assert first.id and first.type == "function" and first.function.name == "weather"
        assert len(rest) > 2 and not any(part.id or part.function.name for part in rest)


@every_dialect
@pytest.mark.parametrize(
    "choice", ["required", {"type": "function", "function": {"name": "clock"}}]
)
def test_a_required_call_is_made_by_a_model_that_would_rather_talk(chat, choice):
    calls = calls_of(chat(tools=TOOLS, tool_choice=choice))
    assert calls == [("clock", {})] or choice == "required"
    assert calls
    for name, arguments in calls:
        jsonschema.validate(arguments, WEATHER if name == "weather" else {"const": {}})


def test_only_allowed_tools_are_called(chat, worker, dialect):
    worker.say(dialect.reply(calls=CALLS))
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "clock"}}]}
    reply = chat(tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
    assert {name for name, _ in calls_of(reply)} == {"clock"}


@reasoning_dialects
def test_a_choice_of_none_keeps_the_prompt_and_prevents_calls(chat, worker, dialect):
    worker.say(dialect.reply(calls=CALLS))
    chat(tools=TOOLS, max_tokens=1)
    with_tools = worker.prompt
    reply = chat(tools=TOOLS, tool_choice="none")
    assert worker.prompt == with_tools
    assert not calls_of(reply) and "tool_call" not in reply.choices[0].message.content


@every_dialect
def test_without_parallel_calls_the_reply_ends_after_the_first(chat, worker, dialect):
    worker.say(dialect.reply(calls=CALLS))
    reply = chat(tools=TOOLS, parallel_tool_calls=False)
    assert (calls_of(reply), reply.choices[0].finish_reason) == (CALLS[:1], "tool_calls")


@reasoning_dialects
def test_a_call_that_is_cut_short_says_so_and_can_be_sent_back(client, worker, dialect):
    worker.say(dialect.reply(calls=[("weather", {"city": "x" * 200})]))
    request = {"model": "any", "tools": TOOLS, "max_tokens": 100}
    (choice,) = client.chat.completions.create(messages=[ASK], **request).choices
    assert choice.finish_reason == "length"
    assert choice.message.tool_calls[0].function.arguments.endswith("xxx")
    client.chat.completions.create(messages=[ASK, choice.message, ASK], **request)


@reasoning_dialects
def test_a_call_that_the_model_leaves_open_is_cut_in_every_api(client, claude, worker, dialect):
    worker.say(dialect.reply(calls=CALLS).partition("days")[0])
    reply = client.chat.completions.create(model="any", messages=[ASK], tools=TOOLS)
    assert reply.choices[0].finish_reason == "length"
    tools = [{"type": "function", "name": "weather"}]
    response = client.responses.create(model="any", input=[ASK], tools=tools)
    assert (response.status, response.output[-1].status) == ("incomplete", "incomplete")
    tools = [{"name": "weather", "input_schema": WEATHER}]
    message = claude.messages.create(model="any", max_tokens=999, messages=[ASK], tools=tools)
    assert (message.stop_reason, message.content[-1].type) == ("max_tokens", "tool_use")


@reasoning_dialects
def test_reasoning_is_kept_apart_and_no_stop_string_ends_it(chat, worker, dialect):
    worker.say(dialect.reply("Rain. And more.", reasoning="Hm. Well."))
    reply = chat(stop=".")
    message = reply.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm. Well.", "Rain")
    assert 9 < reply.usage.completion_tokens_details.reasoning_tokens < 16


@reasoning_dialects
@pytest.mark.parametrize(
    "switch", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_reasoning_can_be_switched_off(client, worker, switch):
    worker.say("Rain.")
    reply = client.chat.completions.create(model="any", messages=[ASK], extra_body=switch)
    assert worker.prompt.endswith("<think>\n\n</think>\n\n")
    assert reply.choices[0].message.content == "Rain."


class Forecast(pydantic.BaseModel):
    sunny: bool
    hours: list[bool] = pydantic.Field(max_length=3)


@every_dialect
def test_a_schema_is_enforced_after_the_reasoning(client, worker, dialect):
    worker.say(dialect.reply("Not JSON.", reasoning="Free {text"))
    reply = client.chat.completions.parse(model="any", messages=[ASK], response_format=Forecast)
    message = reply.choices[0].message
    assert isinstance(message.parsed, Forecast)
    assert dialect.thinks is None or message.reasoning_content == "Free {text"


def test_json_mode_gives_an_object(chat):
    reply = chat(response_format={"type": "json_object"})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_logprobs_spell_the_answer_and_nothing_else(chat, worker, dialect):
    worker.say(dialect.reply("Sun 😀", reasoning="Hm."))
    entries = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == "Sun 😀"
    assert (entries[0].token, entries[0].logprob) == ("S", -0.5)
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [
        ("S", -0.5),
        ("T", -1.5),
    ]


def test_a_completion_has_logprobs_in_its_own_shape(client, worker):
    worker.say("aéb")
    (choice,) = client.completions.create(model="any", prompt="x", logprobs=1).choices
    assert choice.logprobs.tokens == ["a", "\ufffd", "\ufffd", "b"]
    assert choice.logprobs.text_offset == [0, 1, 2, 2]
    assert choice.logprobs.top_logprobs[0] == {"a": -0.5}


@pytest.mark.parametrize("beside", [{}, {"add_generation_prompt": False}])
def test_the_last_message_is_continued_on_request(chat, worker, beside):
    worker.say(" sunny.")
    begun = {"role": "assistant", "content": "It is"}
    reply = chat([ASK, begun], extra_body={"continue_final_message": True} | beside)
    assert worker.prompt.endswith("assistant\nIt is")
    assert reply.choices[0].message.content == " sunny."


def test_the_time_to_the_first_token_includes_tokenising(client, monkeypatch):
    def slowly(*arguments):
        time.sleep(0.2)
        return prepare(*arguments)

    prepare = InputProcessor.prepare
    monkeypatch.setattr(InputProcessor, "prepare", slowly)
    assert client.completions.create(model="any", prompt="x").timings["prompt_ms"] >= 200


def test_sampling_settings_reach_the_worker_over_the_models_own(client, worker):
    client.chat.completions.create(model="any", messages=[ASK])
    assert (worker.sampling.top_k, worker.sampling.temperature) == (20, 1)
    given = {"min_p": 0.25, "presence_penalty": 1.5, "frequency_penalty": -0.5, "temperature": 0}
    others = {"top_k": -1, "repeat_penalty": 1.25, "logit_bias": {"9": -100}}
    client.chat.completions.create(model="any", messages=[ASK], extra_body=given | others)
    sampling = worker.sampling
    assert {name: getattr(sampling, name) for name in given} == given
    assert (sampling.top_k, sampling.repetition_penalty) == (0, 1.25)
    assert sampling.logit_bias == ((9, -100),)


def test_what_open_webui_sends_is_understood(client, worker):
    call = {"id": "1", "index": 0, "type": "function", "function": {"name": "clock"}}
    image = {"type": "image_url", "image_url": {"url": "data:"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Time?"}]},
        {"role": "assistant", "content": "<think>Ask it.</think>\n", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "9"}, image]},
    ]
    extra = {"chat_id": "c", "metadata": {}, "mirostat": 0, "num_ctx": 2048}
    tools = [*TOOLS, {"type": "web_search"}]
    client.chat.completions.create(model="any", messages=messages, tools=tools, extra_body=extra)
    assert "<think>\nAsk it.\n</think>\n\n<tool_call>" in worker.prompt
    assert "<result>9\n[image: left out" in worker.prompt


IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
UNIQUE = {"name": "a", "schema": {"type": "array", "uniqueItems": True}}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"messages": [IMAGE]}, "without a vision encoder"),
        ({"messages": [{"role": "robot", "content": ""}]}, "'robot'"),
        ({"messages": [{"content": ""}]}, "messages.0: 'role' is missing"),
        ({"messages": []}, "no messages"),
        ({"mirostat": 2}, "'mirostat'"),
        ({"xtc_probability": 2}, "xtc_probability"),
        ({"dry_sequence_breakers": ["x" * 41]}, "dry_sequence_breakers"),
        ({"functions": [{"name": "f"}]}, "'functions'"),
        ({"stop_sequences": ["."]}, "'stop_sequences'"),
        ({"max_output_tokens": 1}, "'max_output_tokens'"),
        ({"system": "Be brief."}, "'system'"),
        ({"instructions": "Be brief."}, "'instructions'"),
        ({"add_generation_prompt": False}, "add_generation_prompt"),
        ({"tool_choice": "required"}, "no tool"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "'f'"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools.0.function.name"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "'a b'"),
        ({"response_format": {"type": "json_schema", "json_schema": UNIQUE}}, "uniqueItems"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "ignore_eos"),
        ({"reasoning_effort": "heroic"}, "'heroic'"),
        ({"continue_final_message": True}, "assistant"),
        ({"logit_bias": {"9999": 1}}, "logit_bias has token 9999"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "logprobs to be true"),
        ({"min_p": 2}, "min_p"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(client, body, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="any", messages=[ASK], stream=True, extra_body=body)
    assert re.search(named, refusal.value.body["message"])


@reasoning_dialects
def test_reasoning_reaches_the_prompt_beside_a_null_of_its_other_name(http, worker):
    for names in (("reasoning", "reasoning_content"), ("reasoning_content", "reasoning")):
        turn = {"role": "assistant", "content": "Hi."} | dict(
            zip(names, ("I pondered.", None), strict=True)
        )
        http.post("/v1/chat/completions", json={"messages": [ASK, turn]}).raise_for_status()
        assert "I pondered." in worker.prompt


def test_a_custom_tool_is_carried_both_ways(client, http, worker, dialect):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "SELECT .*"}}
    body = {
        "model": "any",
        "tools": [{"type": "custom", "custom": {"name": "sql", "format": grammar}}],
    }
    worker.say(said := dialect.reply("", [("sql", {"input": 'SELECT "a"'})]))
    message = client.chat.completions.create(messages=[ASK], **body).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.input) == (
        "custom",
        'SELECT "a"',
    ) and "SELECT .*" in worker.prompt
    streamed = http.post("/v1/chat/completions", json=body | {"messages": [ASK], "stream": True})
    assert '"custom":{"name":"sql","input":"SELECT \\"a\\""}' in streamed.text
    result = {"role": "tool", "tool_call_id": call.id, "content": "1 row"}
    client.chat.completions.create(messages=[ASK, message.model_dump(), result], **body)
    assert said in worker.prompt and "1 row" in worker.prompt


def test_a_call_in_the_older_form_reaches_the_prompt(http, worker):
    called = {"role": "assistant", "function_call": {"name": "clock", "arguments": "{}"}}
    messages = [ASK, called, {"role": "function", "name": "clock", "content": "Noon."}]
    http.post("/v1/chat/completions", json={"messages": messages}).raise_for_status()
    assert '"name": "clock"' in worker.prompt and "<result>Noon." in worker.prompt


def test_a_messages_name_reaches_the_template(workers, connect):
    worker = workers(FAMILIES["qwen3"])  # its template writes the messages as JSON
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    messages = [
        {"role": "user", "name": "Ann", "content": "When?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": "Big Ben", "tool_call_id": "1", "content": "Noon."},
    ]
    connect(openai.OpenAI, f"{worker.url}/v1").chat.completions.create(model="", messages=messages)
    assert '"name": "Ann"' in worker.prompt
    assert '"name": "Big Ben"' in worker.prompt
