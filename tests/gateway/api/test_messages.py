"""The Messages API, through Anthropic's client."""

import re

import anthropic
import jsonschema
import pydantic
import pytest

from gateway.engine.core import EngineCore
from gateway.engine.input_processor import InputProcessor
from gateway.text.prompt import Prompt
from testbed.fakes.dialects import CALLS, WEATHER, every_dialect, reasoning_dialects

ASK = {"role": "user", "content": "Weather?"}
TOOLS = [{"name": "weather", "description": "Forecasts.", "input_schema": WEATHER}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture(params=["whole", "streamed"])
def send(request, claude):
    def create(messages=(ASK,), **options):
        options = {"model": "any", "max_tokens": 2000, "messages": messages} | options
        if request.param == "whole":
            return claude.messages.create(**options)
        with claude.messages.stream(**options) as stream:
            return stream.get_final_message()

    return create


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


@every_dialect
def test_a_tool_round_trip_reads_only_the_results_on_its_second_turn(send, worker, dialect):
    said = dialect.reply("Let me see.", CALLS, "Two cities.")
    worker.say(said)
    first = send(tools=TOOLS, thinking=THINKING)
    *thinking, text, one, two = first.content
    asked = worker.prompt
    assert (first.stop_reason, text.text) == ("tool_use", "Let me see.")
    assert [(call.name, call.input) for call in (one, two)] == CALLS
    expected = [] if dialect.thinks is None else ["Two cities."]
    assert [block.thinking for block in thinking if block.signature] == expected

    worker.say(dialect.reply("Sunny."))
    results = [
        {"type": "tool_result", "tool_use_id": one.id, "content": "warm"},
        {"type": "tool_result", "tool_use_id": two.id, "content": "no city", "is_error": True},
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = send([ASK, *turns], tools=TOOLS, thinking=THINKING)
    assert (second.stop_reason, [block.text for block in second.content]) == (
        "end_turn",
        ["Sunny."],
    )
    assert worker.prompt.startswith(asked + said) and "Error: no city" in worker.prompt
    assert prompt_tokens(second.usage) == len(worker.prompt_tokens)
    held = prompt_tokens(first.usage) + first.usage.output_tokens - 1
    assert second.usage.cache_read_input_tokens >= held


@reasoning_dialects
def test_what_claude_code_sends_is_understood_and_reused(claude, worker, dialect):
    def turn(messages, billing):
        cached = {"cache_control": {"type": "ephemeral"}}
        with claude.beta.messages.stream(
            model="claude-any",
            max_tokens=128_000,
            messages=messages,
            system=[
                {
                    "type": "text",
                    "text": f"x-anthropic-billing-header: cc_version=2; cch={billing};",
                },
                {"type": "text", "text": "You are an agent.", **cached},
            ],
            tools=[TOOLS[0] | cached, {"type": "web_search_20250305", "name": "web_search"}],
            thinking={"type": "adaptive"},
            output_config={"effort": "high"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            metadata={"user_id": "me"},
            betas=["context-management-2025-06-27"],
        ) as stream:
            return stream.get_final_message()

    worker.say(dialect.reply("", CALLS[:1], "Hm."))
    history = [ASK, {"role": "system", "content": "It is Monday."}]
    first = turn(history, "1a2b3")
    assert "cch" not in worker.prompt and "web_search" not in worker.prompt

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": [image]}
    history += [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
        {"role": "system", "content": [{"type": "text", "text": "Tokens are low."}]},
    ]
    second = turn(history, "9f8e7")
    assert all(text in worker.prompt for text in ("Monday", "Tokens are low", "[image: left out"))
    held = prompt_tokens(first.usage) + first.usage.output_tokens - 1
    assert second.usage.cache_read_input_tokens >= held


@reasoning_dialects
def test_a_deferred_tool_is_described_where_it_is_found_so_the_prompt_is_reused(
    claude, worker, dialect
):
    search, deferred = {"name": "search", "input_schema": {}}, TOOLS[0] | {"defer_loading": True}
    request = {"model": "any", "max_tokens": 999, "thinking": THINKING}
    worker.say(said := dialect.reply("", [("search", {})], "Hm."))
    first = claude.messages.create(messages=[ASK], tools=[search], **request)
    asked = worker.prompt

    found = [{"type": "tool_reference", "tool_name": "weather"}]
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": found}
    clock = {"type": "tool_definition", "definition": {"name": "clock", "input_schema": {}}}
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "Tool loaded."}]},
        {"role": "system", "content": [{"type": "tool_addition", "tool": clock}]},
    ]
    worker.say(dialect.reply("", CALLS[1:], "Hm."))
    second = claude.messages.create(messages=[ASK, *turns], tools=[deferred, search], **request)
    assert worker.prompt.startswith(asked + said)
    assert "Forecasts." in worker.prompt and '"clock"' in worker.prompt
    assert second.content[-1].input == {"city": "7"}


def text_block(text):
    return {"type": "text", "text": text}


def after_a_call(inside="warm", beside=()):
    call = {"type": "tool_use", "id": "1", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": inside}
    thought = {"type": "thinking", "thinking": "Ask it.", "signature": ""}
    return [
        ASK,
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result, *beside]},
    ]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "document", "source": {"type": "text", "data": "Rain."}},
        {"type": "document", "source": {"type": "content", "content": [text_block("Rain.")]}},
        {"type": "search_result", "source": "almanac", "content": [text_block("Rain.")]},
    ],
)
def test_a_document_of_text_is_read_in_a_message_and_in_a_result(send, worker, block):
    block = block | {"title": "May"}
    for messages in ([{"role": "user", "content": [block]}], after_a_call([block])):
        send(messages)
        assert "May\nRain." in worker.prompt and "left out" not in worker.prompt


@pytest.mark.parametrize(
    ("block", "shown", "is_new_turn"),
    [
        (text_block("Thanks."), "Thanks.", True),
        (text_block("<system-reminder>Be brief."), "Be brief.", False),
        ({"type": "image", "source": {"type": "base64", "data": "AA=="}}, "[image: left", False),
        ({"type": "document", "source": {"type": "base64", "data": "AA=="}}, "[document: l", False),
    ],
)
def test_only_the_users_own_words_beside_a_result_begin_a_new_turn(
    send, worker, block, shown, is_new_turn
):
    send(after_a_call(beside=[block]))
    assert shown in worker.prompt
    assert ("Ask it." not in worker.prompt) == is_new_turn


def test_the_model_is_told_of_a_tool_that_is_removed(send, worker):
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}}
    send([ASK, {"role": "system", "content": [removal]}], tools=TOOLS)
    assert "weather can no longer be called" in worker.prompt


@pytest.mark.parametrize(
    "body",
    [
        {"thread": {"type": "create"}},
        {"compaction": {"type": "summarize"}},
        {"max_completion_tokens": 1},
        {"top_logprobs": 2},
        {"continue_final_message": True},
        {"max_tokens": -2},
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(send, body):
    with pytest.raises(anthropic.BadRequestError, match=next(iter(body))):
        send(extra_body=body)


@reasoning_dialects
def test_a_model_does_not_think_unless_asked(send, worker):
    worker.say("Rain.")
    assert [block.text for block in send().content] == ["Rain."]
    assert worker.prompt.endswith("</think>\n\n")


def test_a_last_assistant_message_is_continued(send, worker):
    worker.say(" sunny.")
    assert send([ASK, {"role": "assistant", "content": "It is"}]).content[0].text == " sunny."
    assert worker.prompt.endswith("assistant\nIt is")


def test_the_stop_reason_tells_a_stop_sequence_from_the_limit(send, worker):
    worker.say("One. Two! Three.")
    stopped, cut = send(stop_sequences=["Three", "!"]), send(max_tokens=3)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "!")
    assert (stopped.content[0].text, cut.content[0].text) == ("One. Two", "One")
    assert (cut.stop_reason, cut.stop_sequence) == ("max_tokens", None)


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_required_call_is_made(send, choice):
    (call,) = send(tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True}).content
    jsonschema.validate(call.input, WEATHER)


def test_a_schema_is_enforced(claude):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    reply = claude.messages.parse(
        model="any", max_tokens=999, messages=[ASK], output_format=Forecast
    )
    assert isinstance(reply.parsed_output, Forecast)


def test_the_count_of_tokens_is_what_the_model_then_reads(claude, worker):
    request = {"model": "any", "messages": [ASK], "tools": TOOLS, "system": "Be brief."}
    count = claude.messages.count_tokens(**request).input_tokens
    claude.messages.create(**request, max_tokens=1)
    assert count == len(worker.prompt_tokens)


def test_a_count_holds_a_place_in_the_queue(claude, http, monkeypatch):
    def count_within_a_count(inputs, chat, context):
        inner = http.post("/v1/messages/count_tokens", json={"messages": [ASK]})
        return Prompt([0] * inner.status_code)

    monkeypatch.setattr(InputProcessor, "chat_prompt", count_within_a_count)
    monkeypatch.setattr(EngineCore, "max_requests", 1)
    assert claude.messages.count_tokens(model="any", messages=[ASK]).input_tokens == 429


def test_the_model_is_listed(claude):
    assert [model.display_name for model in claude.models.list()] == ["model"]


def test_errors_have_anthropics_shape(claude):
    def refusal(kind, client=claude, content="?"):
        with pytest.raises(kind) as raised:
            messages = [{"role": "user", "content": content}]
            client.messages.create(model="any", max_tokens=9, messages=messages)
        assert raised.value.body["type"] == "error"
        return raised.value.body["error"]

    stranger = claude.with_options(api_key="wrong")
    assert refusal(anthropic.AuthenticationError, stranger)["type"] == "authentication_error"
    too_long = refusal(anthropic.BadRequestError, content="x" * 5000)
    assert too_long["type"] == "invalid_request_error"
    assert re.search(r"prompt is too long: 50\d\d tokens > 4095 maximum", too_long["message"])
    image = {"type": "image", "source": {"type": "url", "url": "a.png"}}
    assert "--mmproj" in refusal(anthropic.BadRequestError, content=[image])["message"]


@pytest.mark.parametrize(
    ("kind", "name", "parameter"),
    [
        ("bash_20250124", "bash", "restart"),
        ("text_editor_20250124", "str_replace_editor", "undo_edit"),
        ("text_editor_20250728", "str_replace_based_edit_tool", "insert_text"),
        ("memory_20250818", "memory", "new_path"),
    ],
)
def test_a_tool_that_the_client_runs_is_offered_with_its_schema(
    send, worker, dialect, kind, name, parameter
):
    worker.say(dialect.reply("", [(name, {"command": "view"})]))
    (call,) = send(tools=[{"type": kind, "name": name}]).content
    assert parameter in worker.prompt
    assert (call.type, call.name, call.input) == ("tool_use", name, {"command": "view"})


def test_a_summary_is_shown_and_a_block_that_only_anthropic_can_read_becomes_a_note(http, worker):
    blocks = [{"type": "compaction", "content": "We chose Rome."}, {"type": "mcp_tool_use"}]
    messages = [ASK, {"role": "assistant", "content": blocks}, ASK]
    http.post("/v1/messages", json={"messages": messages}).raise_for_status()
    assert "We chose Rome.\n[mcp_tool_use: left out" in worker.prompt


def test_a_tools_examples_reach_the_prompt(send, worker):
    send(tools=[TOOLS[0] | {"input_examples": [{"city": "Ghent"}]}])
    assert "Forecasts." in worker.prompt and "Ghent" in worker.prompt
