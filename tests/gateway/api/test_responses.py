"""The Responses API, through OpenAI's client."""

import json

import openai
import pydantic
import pytest

from testbed.fakes.dialects import CALLS, WEATHER, every_dialect

ASK = {"role": "user", "content": "Weather?"}
TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def create(input="Weather?", **options):
        if request.param == "whole":
            return client.responses.create(model="any", input=input, **options)
        with client.responses.stream(model="any", input=input, **options) as stream:
            return list(stream)[-1].response

    return create


@every_dialect
def test_a_tool_round_trip_reads_only_the_results_on_its_second_turn(respond, worker, dialect):
    said = dialect.reply("Let me see.", CALLS, "Two cities.")
    worker.say(said)
    first = respond([ASK], tools=TOOLS, instructions="Be brief.")
    *_, message, one, two = first.output
    asked = worker.prompt
    assert (first.status, message.content[0].text) == ("completed", "Let me see.")
    assert [(call.name, json.loads(call.arguments)) for call in (one, two)] == CALLS
    assert dialect.thinks is None or first.output[0].content[0].text == "Two cities."

    worker.say(dialect.reply("Sunny."))
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "warm"}
        for call in (one, two)
    ]
    second = respond([ASK, *first.output, *results], tools=TOOLS, instructions="Be brief.")
    assert second.output_text == "Sunny."
    assert worker.prompt.startswith(asked + said)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_events_are_numbered_and_each_items_deltas_add_up_to_it(client, worker, dialect):
    worker.say(dialect.reply("Let me see.", CALLS, "Hm."))
    events = list(client.responses.create(model="any", input="?", tools=TOOLS, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == output
    assert len({item.id for item in output}) == 4
    for item in output:
        deltas = [e.delta for e in events if e.type.endswith(".delta") and e.item_id == item.id]
        whole = item.arguments if item.type == "function_call" else item.content[0].text
        assert len(deltas) > 1 and "".join(deltas) == whole


@every_dialect
def test_what_codex_sends_is_understood(respond, worker, dialect):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
        {"type": "namespace", "name": "mcp__sky", "description": "Sky.", "tools": TOOLS},
        {"type": "web_search", "external_web_access": False},
    ]
    options = {
        "tools": tools,
        "instructions": "You are an agent.",
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high", "summary": "auto"},
        "prompt_cache_key": "k",
        "text": {"verbosity": "low"},
    }
    history = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in (("developer", "No network."), ("user", "Fix it."))
    ]
    patch = '*** Begin Patch\n+print("é")\n*** End Patch\n'
    calls = [("apply_patch", {"input": patch}), ("mcp__sky__weather", {"city": "Rome"})]
    worker.say(said := dialect.reply("", calls, "Hm."))
    output = respond(history, **options).output
    *_, custom, namespaced = output
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
    assert (namespaced.namespace, namespaced.name) == ("mcp__sky", "weather")
    assert all(text in worker.prompt for text in ("start: PATCH", "an agent", "No network"))
    assert "web_search" not in worker.prompt

    results = [
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Done."},
        {"type": "function_call_output", "call_id": namespaced.call_id, "output": "warm"},
    ]
    respond([*history, *output, *results], **options, max_output_tokens=1)
    assert said in worker.prompt and "Done." in worker.prompt


def test_tools_and_messages_among_the_input_items_reach_the_model(client, worker):
    task = [{"type": "encrypted_content", "encrypted_content": "Check the sky."}]
    tools = [{"type": "namespace", "name": "functions", "description": "", "tools": TOOLS}]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": tools},
        {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": task},
    ]
    client.responses.create(model="any", input=items)
    assert '"name": "weather"' in worker.prompt and "user\nCheck the sky." in worker.prompt


def test_a_named_tool_is_called_once(respond):
    output = respond(tools=TOOLS, tool_choice={"type": "function", "name": "weather"}).output
    (call,) = (item for item in output if item.type != "reasoning")
    assert "city" in json.loads(call.arguments)


def test_a_schema_is_enforced(client):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    with client.responses.stream(model="any", input="?", text_format=Forecast) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Forecast)


def test_a_reply_that_runs_out_of_tokens_is_incomplete(respond):
    response = respond(max_output_tokens=2)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert (response.incomplete_details.reason, response.output_text) == ("max_output_tokens", "Hi")


def test_logprobs_are_included_on_request(respond):
    response = respond(include=["message.output_text.logprobs"], top_logprobs=1)
    logprobs = response.output[0].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in logprobs] == [(c, 1) for c in "Hi."]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"stop": ["."]}, "'stop'"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "store: false"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "--mmproj"),
        ({"tool_choice": {"type": "web_search"}}, "web_search"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(client, body, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(model="any", input="?", extra_body=body)


PATCH = {"type": "update_file", "path": "a.py", "diff": "@@\n-a\n+b\n"}
EXITED = {"stdout": "a.py", "stderr": "careful", "outcome": {"type": "exit", "exit_code": 3}}


@pytest.mark.parametrize(
    ("tool", "arguments", "result", "shown"),
    [
        ("shell", {"commands": ["ls"]}, {"output": [EXITED]}, "a.py\ncareful\n[exit code 3]"),
        ("local_shell", {"command": ["ls", "-l"]}, {"output": "total 0"}, "total 0"),
        ("apply_patch", PATCH, {"status": "failed", "output": "No a."}, "failed: No a."),
    ],
)
def test_a_tool_that_the_client_runs_is_carried_both_ways(
    respond, worker, dialect, tool, arguments, result, shown
):
    worker.say(said := dialect.reply("", [(tool, arguments)]))
    (call,) = respond([ASK], tools=[{"type": tool}]).output
    assert f'"name": "{tool}"' in worker.prompt and call.type == f"{tool}_call"
    action = call.operation if tool == "apply_patch" else call.action
    assert arguments.items() <= action.model_dump().items()
    result |= {
        "type": f"{tool}_call_output",
        "id" if tool == "local_shell" else "call_id": call.call_id,
    }
    respond([ASK, call, result], tools=[{"type": tool}], max_output_tokens=1)
    assert said in worker.prompt and f"<result>{shown}</result>" in worker.prompt


def test_a_wrong_or_cut_call_of_such_a_tool_does_not_come_as_one_to_run(respond, worker, dialect):
    for arguments, limit in (({"type": "update_file", "path": "a.py"}, 999), (PATCH, 95)):
        worker.say(dialect.reply("", [("apply_patch", arguments)]))
        (call,) = respond(tools=[{"type": "apply_patch"}], max_output_tokens=limit).output
        assert (call.type, call.name) == ("function_call", "apply_patch")


@pytest.mark.parametrize("kind", ["compaction", "mcp_call", "computer_call", "of_next_year"])
def test_an_item_that_only_openai_can_read_becomes_a_note(http, worker, kind):
    items = [{"type": kind, "encrypted_content": "gAAAA"}, ASK]
    http.post("/v1/responses", json={"input": items}).raise_for_status()
    assert f"[{kind}: left out" in worker.prompt and "gAAAA" not in worker.prompt
