"""What the chat APIs share: the switches and budgets for reasoning, and what has no text."""

import json

import pytest

from testbed.fakes.dialects import reasoning_dialects

ASK = {"role": "user", "content": "Hi"}
APIS = {"chat/completions": "messages", "responses": "input", "messages": "messages"}
every_api = pytest.mark.parametrize("api", APIS)


def send(http, api, messages=(ASK,), **body):
    return http.post(f"/v1/{api}", json={APIS[api]: messages} | body)


def reasoning_and_answer(api, response):
    reply = response.raise_for_status().json()
    if api == "chat/completions":
        message = reply["choices"][0]["message"]
        return message.get("reasoning_content", ""), message["content"]
    parts = reply.get("content") or [item["content"][0] for item in reply["output"]]
    texts = [part.get("thinking", part.get("text")) for part in parts]
    return ("", *texts)[-2:]


@every_api
@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"enable_thinking": False}, {"enable_thinking": True}),
        ({"thinking": False}, {"thinking": True}),
        ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "enabled"}}),
        ({"reasoning": {"enabled": False}}, {"reasoning": {"enabled": True}}),
        ({"reasoning": {"effort": "none"}}, {"reasoning": {"effort": "high"}}),
        ({"reasoning_budget": 0}, {"reasoning_budget": 99}),
    ],
    ids=str,
)
def test_each_spelling_of_the_switch_works_in_each_api(http, worker, api, off, on):
    for switch, ending in ((off, "</think>\n\n"), (on, "assistant\n")):
        send(http, api, **switch, n_predict=1).raise_for_status()
        assert worker.prompt.endswith(ending)


@reasoning_dialects
@pytest.mark.parametrize(
    ("api", "budget"),
    [
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 10}}),
        ("responses", {"reasoning": {"max_tokens": 10}}),
        ("chat/completions", {"thinking_budget_tokens": 10}),
    ],
)
def test_reasoning_is_closed_at_its_budget_and_no_sooner(http, worker, dialect, api, budget):
    opening = dialect.thinks.strip()
    worker.say(opening + "0123456789" + "x" * 20)
    reasoning, answer = reasoning_and_answer(api, send(http, api, **budget))
    assert reasoning == "0123456789" and set(answer) == {"x"}
    worker.say(opening + "012345678</think>" + "x" * 20)
    assert reasoning_and_answer(api, send(http, api, **budget)) == ("012345678", "x" * 20)


def test_a_budget_leaves_a_reply_that_does_not_reason_alone(http, worker):
    worker.say(text := "I would write <think> here.")
    for budget in (1, 20):
        response = send(http, "chat/completions", reasoning_budget=budget)
        assert reasoning_and_answer("chat/completions", response) == ("", text)


def test_a_budget_lets_a_character_end_and_a_schema_follow(http, worker):
    worker.say("<think>ab😀 and so on")
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    body = {"reasoning_budget": 3, "json_schema": schema | {"additionalProperties": False}}
    response = send(http, "chat/completions", **body)
    reasoning, answer = reasoning_and_answer("chat/completions", response)
    assert (reasoning, json.loads(answer)) == ("ab😀", {"a": 1})


@pytest.mark.parametrize(
    ("api", "image"),
    [
        ("chat/completions", {"type": "image_url", "image_url": {"url": "data:"}}),
        ("responses", {"type": "input_image", "image_url": "data:"}),
        ("messages", {"type": "image", "source": {"type": "base64", "data": "AA=="}}),
    ],
)
def test_with_no_encoder_an_image_is_refused_once_and_then_becomes_a_note(http, worker, api, image):
    shown = {"role": "user", "content": [{"type": "text", "text": "See:"}, image]}
    refusal = send(http, api, [shown])
    assert refusal.status_code == 400 and "--mmproj" in refusal.text
    for later in ([ASK], [{"role": "assistant", "content": "A cat."}, ASK]):
        send(http, api, [shown, *later]).raise_for_status()
        assert "See:\n[image: left out" in worker.prompt


def test_a_suffix_is_refused_by_a_model_that_cannot_fill_in(http):
    refusal = http.post("/v1/completions", json={"prompt": "a", "suffix": "b"})
    assert refusal.status_code == 400 and "fill-in-the-middle" in refusal.text


def test_truncation_drops_old_turns_so_that_most_turns_still_reuse_the_last(http, worker):
    turns, reused = [{"role": "system", "content": "Be brief."}], []
    for number in range(60):
        turns.append({"role": "user", "content": f"{number:.<200}"})
        if number >= 20:
            reply = send(http, "responses", turns, truncation="auto").raise_for_status().json()
            assert "Be brief." in worker.prompt and f"{number}..." in worker.prompt
            assert reply["status"] == "completed" and len(worker.prompt_tokens) > 2000
            reused.append(reply["usage"]["input_tokens_details"]["cached_tokens"] > 2000)
        turns.append({"role": "assistant", "content": "Hi."})
    assert "user\n0..." not in worker.prompt and sum(reused) >= 28
    assert "context_length_exceeded" in send(http, "responses", turns[:-1]).text


def test_truncation_keeps_an_agents_task_and_each_call_with_its_result(http, worker):
    items = [{"role": "user", "content": "The task."}]
    for number in range(9):
        call = {"type": "function_call", "call_id": f"{number}", "name": f"tool{number}"}
        items += [call, call | {"type": "function_call_output", "output": f"{number}" * 900}]
    send(http, "responses", items, truncation="auto").raise_for_status()
    kept = [number for number in range(9) if f"tool{number}" in worker.prompt]
    assert "The task." in worker.prompt and 8 in kept and 0 not in kept
    assert kept == [number for number in range(9) if f"{number}" * 900 in worker.prompt]
    too_long = [{"role": "user", "content": "x" * 5000}]
    assert "context_length_exceeded" in send(http, "responses", too_long, truncation="auto").text
