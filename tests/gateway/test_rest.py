"""The REST routes, through the official client, against real processes."""

import contextlib
import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest

from testbed.models.tiny import byte_tokenizer
from testbed.waiting import eventually

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}


def prompt(length, seed):
    return random.Random(seed).choices(range(2, 258), k=length)


def complete(client, tokens, max_tokens=12, **options):
    options = {"temperature": 0, "extra_body": {"ignore_eos": True}} | options
    return client.completions.create(model="any", prompt=tokens, max_tokens=max_tokens, **options)


def slot_states(http):
    return sorted(slot["state"] for slot in http.get("/v1/status").json()["slots"])


@contextlib.contextmanager
def silent_client(served, body):
    """Sends a request, never reads the reply, and vanishes."""
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
    with socket.create_connection(("127.0.0.1", int(served.url.rpartition(":")[2]))) as connection:
        connection.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + data)
        yield


def test_concurrent_requests_each_get_the_greedy_text_of_transformers(client, tiny):
    prompts = [prompt(length, seed=length) for length in (700, 1, 65, 200)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda tokens: complete(client, tokens), prompts))
    for tokens, reply in zip(prompts, replies, strict=True):
        whole = byte_tokenizer().decode(tokens + tiny().greedy(tokens, 12))
        assert whole.endswith(reply.choices[0].text)
        assert len(reply.choices[0].text) > 4
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens), 12)
        assert reply.choices[0].finish_reason == "length"


def test_a_streamed_chat_equals_the_unstreamed_one_with_the_same_seed(client):
    request = {"model": "any", "messages": HELLO, "seed": 7, "top_p": 0.9, "max_tokens": 40}
    whole = client.chat.completions.create(**request)
    chunks = list(
        client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert text == whole.choices[0].message.content
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    other = client.chat.completions.create(**request | {"seed": 8})
    assert other.choices[0].message.content != text


def test_top_k_of_one_is_greedy(client):
    options = {"temperature": 2, "extra_body": {"top_k": 1, "ignore_eos": True}}
    assert complete(client, "abc", **options).choices == complete(client, "abc").choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_reply_before_it(client, stream):
    options = {"temperature": 1, "seed": 3, "max_tokens": 200}
    text = complete(client, "abc", **options).choices[0].text
    stop = text[20:23]
    reply = complete(client, "abc", **options, stop=stop, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"


def test_the_end_of_text_token_ends_the_reply(client):
    reply = client.completions.create(model="any", prompt="abc", temperature=50, seed=1)
    assert reply.choices[0].finish_reason == "stop"
    assert "<|end|>" not in reply.choices[0].text


def test_developer_messages_and_text_parts_are_understood(client):
    def ask(role, content):
        messages = [{"role": role, "content": content}, *HELLO]
        reply = client.chat.completions.create(model="any", messages=messages, seed=1, max_tokens=9)
        return reply.choices

    assert ask("developer", [{"type": "text", "text": "Be brief."}]) == ask("system", "Be brief.")


def test_logprobs_are_those_of_transformers(client, tiny):
    tokens = prompt(20, seed=31)
    found = complete(client, tokens, 3, logprobs=2, logit_bias={"70": 100}).choices[0].logprobs
    expected = tiny().logits([*tokens, 70, 70])[-3:].log_softmax(-1)
    assert found.tokens == [byte_tokenizer().decode([70])] * 3
    assert found.token_logprobs == pytest.approx(expected[:, 70].tolist(), abs=1e-3)
    likeliest = [max(top.values()) for top in found.top_logprobs]
    assert likeliest == pytest.approx(expected.max(-1).values.tolist(), abs=1e-3)


def test_random_weights_answer_in_a_schema_beside_a_free_reply(client):
    class Answer(pydantic.BaseModel):
        colour: Literal["rød", "blå"]
        size: int = pydantic.Field(ge=10, le=99)

    with ThreadPoolExecutor(1) as pool:
        free = pool.submit(complete, client, "abc", 60)
        reply = client.chat.completions.parse(
            model="any", messages=HELLO, response_format=Answer, seed=1
        )
    assert isinstance(reply.choices[0].message.parsed, Answer)
    assert free.result().choices == complete(client, "abc", 60).choices


def test_the_next_turn_reuses_a_conversation_that_lost_its_slot(client, tiny):
    first = prompt(500, seed=11)
    complete(client, first, 1)
    for seed in range(3):
        complete(client, prompt(30, seed=100 + seed), 1)
    second = first + prompt(20, seed=12)
    reply = complete(client, second)
    assert reply.usage.prompt_tokens_details.cached_tokens == 500
    assert (
        byte_tokenizer().decode(second + tiny().greedy(second, 12)).endswith(reply.choices[0].text)
    )


def test_a_generous_max_tokens_is_clamped_to_the_context(client):
    assert complete(client, prompt(8190, seed=1), 10**9).usage.completion_tokens == 2


def test_a_prompt_past_the_context_is_refused_with_both_numbers(client):
    with pytest.raises(openai.BadRequestError, match=r"9000 tokens.*8192") as refusal:
        complete(client, prompt(9000, seed=1), stream=True)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "prompt"),
        ({"prompt": ""}, "empty"),
        ({"prompt": [258]}, "258"),
        ({"prompt": [-1]}, "-1"),
        ({"prompt": ["a"] * 5}, "5 replies"),
        ({"prompt": [100] * 400_000 + [None]}, "prompt"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a", "temperature": -1}, "temperature"),
        ({"prompt": "a", "temperature": float("nan")}, "temperature"),
        ({"prompt": "a", "top_p": "high"}, "top_p"),
        ({"prompt": "a", "max_tokens": -2}, "max_tokens"),
        ({"prompt": "a", "best_of": 2}, "'best_of'"),
        ([], "JSON object"),
    ],
)
def test_a_bad_request_gets_400_and_the_cause(http, body, named):
    headers = {"Content-Type": "application/json"}
    response = http.post("/v1/completions", content=json.dumps(body), headers=headers)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]


def test_harmless_unknown_fields_are_ignored(http):
    body = {"prompt": "a", "max_tokens": 1, "user": "me", "n": 1, "presence_penalty": 0}
    assert http.post("/v1/completions", json=body).status_code == 200


def test_an_oversized_body_is_refused(http):
    assert http.post("/v1/completions", json={"prompt": "a" * 33 * 2**20}).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_vanished_clients_give_up_their_slots_and_their_places_in_the_queue(served, http, stream):
    with contextlib.ExitStack() as clients:
        for seed in range(4):
            body = {"prompt": prompt(9, seed), "stream": stream, **ENDLESS}
            clients.enter_context(silent_client(served, body))
        eventually(lambda: len(http.get("/v1/status").json()["queue"]) == 2)
        refusal = http.post("/v1/completions", json={"prompt": "a"})
        assert refusal.status_code == 429 and "--max-queue" in refusal.text
        assert int(refusal.headers["Retry-After"]) > 0
    eventually(lambda: slot_states(http) == ["free", "free"])
    status = http.get("/v1/status").json()
    assert not status["queue"]
    assert all(slot["tokens"] < 4000 for slot in status["slots"])


def test_a_client_that_never_reads_does_not_hold_up_another(served, http, client):
    with silent_client(served, {"prompt": "a", "stream": True, **ENDLESS}):
        eventually(lambda: "decoding" in slot_states(http))
        assert complete(client, prompt(300, seed=5)).usage.completion_tokens == 12
        assert slot_states(http) == ["decoding", "free"]
    eventually(lambda: slot_states(http) == ["free", "free"])


def test_a_repeated_request_id_cannot_cancel_its_namesake(http):
    body = {"prompt": "a", "stream": True, **ENDLESS}
    request = {"method": "POST", "url": "/v1/completions", "headers": {"x-request-id": "twin"}}
    with http.stream(**request, json=body) as first:
        assert first.headers["x-request-id"] == "twin"
        with http.stream(**request, json=body):
            eventually(lambda: slot_states(http) == ["decoding", "decoding"])
        eventually(lambda: slot_states(http) == ["decoding", "free"])
        assert "twin" in [slot["request_id"] for slot in http.get("/v1/status").json()["slots"]]
    eventually(lambda: slot_states(http) == ["free", "free"])


def test_status_shows_piece_decisions_and_each_stages_chunks(client, http):
    complete(client, prompt(200, seed=21), 1)
    status = http.get("/v1/status").json()
    assert [piece["tokens"] for piece in status["pieces"][-4:-1]] == [64, 64, 64]
    assert len(status["stages"]) == 2
    for stage in status["stages"]:
        assert [chunk["tokens"] for chunk in stage["chunks"][-4:-1]] == [64, 64, 64]
        assert stage["chunks"][-1]["compute_ms"] > 0 < stage["busy_share"]


def test_the_model_and_its_plan_are_listed(client, http):
    assert [model.id for model in client.models.list()] == ["granitemoe"]
    assert client.models.retrieve("granitemoe").owned_by == "evener"
    assert http.get("/health").json() == {"status": "ok"}
    assert http.get("/live").status_code == http.get("/ready").status_code == 200
    plan = http.get("/v1/plan").json()["plans"][0]
    assert (sorted(plan["devices"]), plan["chunk"], len(plan["split"])) == (["cpu0", "cpu1"], 64, 1)


def test_posting_options_asks_the_planner_again(http):
    assert http.post("/v1/plan", json={"layer_split": "1"}).json()["plans"][0]["split"] == [1]
    refusal = http.post("/v1/plan", json={"layer_split": "9"})
    assert refusal.status_code == 400
    assert "past the model's last layer" in refusal.json()["error"]["message"]
