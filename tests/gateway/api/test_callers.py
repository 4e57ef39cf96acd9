"""What keeps clients apart: their keys and salts, and one budget for the memory of them all."""

import json
import secrets
from concurrent.futures import ThreadPoolExecutor, as_completed

import grpc
import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from evener.rpc.auth import Credentials
from evener.v1 import gateway_pb2, gateway_pb2_grpc
from gateway.text.chat import Message
from gateway.text.tokenizer import encode
from testbed.fakes.dialects import QWEN_JSON
from testbed.fakes.scripted import scripted_gateway
from testbed.waiting import eventually

ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions", "/completion")


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    model = QWEN_JSON.write(tmp_path_factory.mktemp("shared"))
    clients = Credentials("ann", other_tokens=("bob",))
    gateway = scripted_gateway(model, QWEN_JSON.tokenizer(), clients=clients)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(gateway) as worker:
        worker.say("Hi.")
        yield worker


def post(worker, route, key="ann", **body):
    return httpx.post(worker.url + route, json=body, headers={"x-api-key": key}, timeout=60)


def cached_tokens(worker, route, text, key="ann", **fields):
    messages = [{"role": "user", "content": text}]
    if route == "grpc":
        with grpc.insecure_channel(worker.grpc) as channel:
            request = gateway_pb2.GenerateRequest(chat={"messages": messages}, **fields)
            metadata = [("authorization", f"Bearer {key}")]
            *_, last = gateway_pb2_grpc.GatewayStub(channel).Generate(request, metadata=metadata)
        return last.finish.cached_tokens
    if route.endswith(("/chat/completions", "/messages")):
        fields["messages"] = messages
    else:
        fields["input" if route.endswith("responses") else "prompt"] = text
    reply = post(worker, route, key, **fields).raise_for_status().json()
    if "timings" in reply:
        return reply["timings"]["cache_n"]
    usage = reply["usage"]
    return usage.get("input_tokens_details", {}).get(
        "cached_tokens", usage.get("cache_read_input_tokens")
    )


@pytest.mark.parametrize("route", [*ROUTES, "grpc"])
def test_only_the_same_key_and_salt_reuse_a_prompt(shared, route):
    for other in (
        {"key": "bob", "cache_salt": "s"},
        {"cache_salt": "t"},
        {},
        {"cache_salt": "s", "cache_prompt": False},
    ):
        text = secrets.token_hex(200)
        cached_tokens(shared, route, text, cache_salt="s")
        assert cached_tokens(shared, route, text, cache_salt="s") >= 399
        assert cached_tokens(shared, route, text, **other) < 64, other


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "grpc"])
def test_only_the_same_key_and_salt_reuse_a_chats_tokens(shared, route, monkeypatch):
    tokenised = []

    def noting(tokenizer, text):
        tokenised.append(text)
        return encode(tokenizer, text)

    def is_tokenised(**caller):
        tokenised.clear()
        cached_tokens(shared, route, text, **caller)
        return any(text in each for each in tokenised)

    # This is long enough to be a segment of its own, with no checkpoint inside it.
    text = secrets.token_hex(1100)
    monkeypatch.setattr("gateway.text.control_tokens.encode", noting)
    assert is_tokenised(cache_salt="s")
    assert not is_tokenised(cache_salt="s")
    assert is_tokenised(key="bob", cache_salt="s")
    assert is_tokenised(cache_salt="t")
    assert is_tokenised(cache_salt="s", cache_prompt=False)


def test_a_pin_cannot_be_read_digit_by_digit_from_the_cached_tokens(shared):
    start = "You are a bank's assistant. " * 10 + "My PIN is "
    counts = set()
    for digit in range(10):
        salt = f"guess {digit}"  # so that a guess is not compared with earlier guesses
        cached_tokens(shared, ROUTES[0], start + "4821", cache_salt=salt)
        counts.add(cached_tokens(shared, ROUTES[0], f"{start}{digit}", cache_salt=salt))
    assert len(counts) == 1


def test_no_route_shows_a_client_what_another_sent_or_was_told(shared):
    shared.say("The PIN is 48213579.")
    shared.may_go.clear()
    with ThreadPoolExecutor() as pool, httpx.Client(headers={"x-api-key": "bob"}) as bob:
        sent = pool.submit(cached_tokens, shared, ROUTES[0], "48213579", cache_salt="48213579")
        paths = bob.get(f"{shared.url}/openapi.json").json()["paths"]
        readable = [shared.url + path for path in paths if "get" in paths[path]]
        eventually(lambda: bob.get(f"{shared.url}/v1/status").text.count('"free"') < 2)
        seen = [bob.get(url).text for url in readable]
        shared.may_go.set()
        sent.result()
        seen += [bob.get(url).text for url in readable]
    assert len(readable) > 5
    assert "48213579" not in "".join(seen)


def test_large_bodies_at_once_are_held_to_one_budget_which_comes_free_again(shared):
    body = json.dumps({"prompt": "a", "metadata": "a" * 31 * 2**20}).encode()

    def send():
        headers = {"x-api-key": "ann"}
        return httpx.post(f"{shared.url}/completion", content=body, headers=headers, timeout=60)

    shared.may_go.clear()
    with ThreadPoolExecutor(6) as pool:
        sent = [pool.submit(send) for _ in range(6)]
        try:
            first = next(as_completed(sent, timeout=30)).result()
            assert post(shared, "/tokenize", content="a").is_success
        finally:
            shared.may_go.set()
    assert (first.status_code, first.headers["retry-after"]) == (429, "2")
    assert "2 GiB" in first.text
    assert 200 in [each.result().status_code for each in sent]
    assert send().is_success


@pytest.mark.parametrize(
    "fields",
    [{"json_schema": {"const": "a" * 10_000}}, {"n_probs": 20}],
    ids=["grammar", "reply"],
)
def test_a_grammar_and_a_reply_count_against_the_budget(shared, monkeypatch, fields):
    monkeypatch.setattr("gateway.engine.callers.MAX_REQUEST_BYTES", 2**20)
    monkeypatch.setattr("gateway.engine.callers.MAX_REPLY_BYTES", 0)
    shared.say("a" * 200)
    assert post(shared, "/completion", prompt="a").is_success
    assert post(shared, "/completion", prompt="a", **fields).status_code == 413


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages", "grpc"])
def test_only_the_same_key_skips_the_parsing_of_a_message(shared, route, monkeypatch):
    text = secrets.token_hex(8)
    made = []
    monkeypatch.setattr(Message, "__post_init__", lambda message: made.append(message.content))
    for key, is_parsed in (("ann", True), ("ann", False), ("bob", True)):
        made.clear()
        cached_tokens(shared, route, text, key)
        assert (text in made) == is_parsed
