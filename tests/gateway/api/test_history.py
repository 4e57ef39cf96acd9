"""A body whose first messages were seen before gives the prompt that it would give alone."""

import dataclasses
import gc
import json
from random import Random

import grpc
import pytest

from bench.agent_bodies import agent_round, chat_body, grpc_request, messages_body, responses_body
from evener.v1 import gateway_pb2_grpc
from gateway.text.chat import Message
from testbed.waiting import eventually
from tests.gateway.api.conftest import KEY
from tests.gateway.api.test_bodies import ASK, send

BODIES = {"chat/completions": chat_body, "responses": responses_body, "messages": messages_body}
every_api = pytest.mark.parametrize("api", [*BODIES, "grpc"])


def rounds_of(numbers):
    return [dataclasses.replace(agent_round(n), reasoning="", result=f"r{n}") for n in numbers]


@pytest.fixture
def prompt_of(http, worker):
    def post(api, rounds, **options):
        body = BODIES[api](rounds) | options
        del body["tools"][1:]
        http.post(f"/v1/{api}", json=body).raise_for_status()

    def call(rounds, **options):
        request = grpc_request(rounds)
        request.MergeFrom(type(request)(**options))
        del request.chat.tools[1:]
        list(stub.Generate(request, metadata=[("authorization", f"Bearer {KEY}")]))

    def prompt(api, rounds, **options):
        call(rounds, **options) if api == "grpc" else post(api, rounds, **options)
        return worker.prompt

    with grpc.insecure_channel(worker.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = gateway_pb2_grpc.GatewayStub(channel)
        yield prompt


@every_api
def test_a_growing_and_changing_chat_gets_the_prompt_of_a_fresh_one(prompt_of, api):
    random = Random(0)
    numbers = []
    for _ in range(12):
        numbers.append(random.randrange(20))
        if random.random() < 0.4:
            del numbers[random.randrange(len(numbers))]
        rounds = rounds_of(numbers)
        assert prompt_of(api, rounds) == prompt_of(api, rounds, cache_prompt=False)


@every_api
def test_only_new_messages_are_made_unless_the_salt_is_another(prompt_of, api, monkeypatch):
    made = []
    monkeypatch.setattr(Message, "__post_init__", lambda message: made.append(message.content))

    def makes_first_result(count, **options):
        made.clear()
        prompt_of(api, rounds_of(range(count)), **options)
        return "r0" in made

    assert makes_first_result(3, cache_salt="a")
    assert not makes_first_result(4, cache_salt="a")
    assert makes_first_result(4, cache_salt="b")
    assert makes_first_result(4, cache_salt="c", cache_prompt=False)
    assert makes_first_result(4, cache_salt="c")


def test_a_body_means_what_a_json_parser_says_whatever_looks_like_its_messages(http, worker):
    known = json.dumps(ASK)
    other = json.dumps(ASK | {"content": "Other"})
    send(http, "chat/completions").raise_for_status()
    for body in (
        f'{{"metadata": {{"messages": [{known}]}}, "messages": [{other}]}}',
        f'{{"messages": [{known}], "messages": [{other}]}}',
        f'\ufeff{{"messages" :\n[ {other}\t]}}',
    ):
        http.post("/v1/chat/completions", content=body).raise_for_status()
        assert "Other" in worker.prompt and "Hi" not in worker.prompt
    for after in (",]}", f" {other}]}}", "]", "]}}"):
        assert (
            http.post("/v1/chat/completions", content=f'{{"messages": [{known}{after}').status_code
            == 400
        )


def test_a_fault_after_known_messages_is_named_by_its_place(http):
    send(http, "chat/completions", [ASK, ASK]).raise_for_status()
    assert (
        "messages.2"
        in send(http, "chat/completions", [ASK, ASK, {"role": "user", "content": 7}]).text
    )


def test_a_kept_message_holds_nothing_of_a_later_one_that_was_joined_to_it(http):
    reply = {"role": "assistant", "content": "Kept."}
    send(http, "responses", [ASK, reply, ASK]).raise_for_status()
    later = reply | {"content": "Not to be kept."}
    send(http, "responses", [ASK, reply, later, ASK], cache_prompt=False).raise_for_status()
    send(http, "responses").raise_for_status()  # the server's frames now hold another request

    def is_forgotten():
        gc.collect()
        texts = [each.content for each in gc.get_objects() if type(each) is Message]
        return "Kept." in texts and not any("Not to be kept." in text for text in texts)

    eventually(is_forgotten)
