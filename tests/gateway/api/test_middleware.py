"""The door in front of a route that echoes. `test_access` has it in front of the real ones."""

import json
from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI, Request
from hypothesis import given
from hypothesis import strategies as st

from evener.errors import InputError
from evener.rpc.auth import Credentials
from gateway.api.limits import (
    MAX_BODY_BYTES,
    MAX_CONTAINERS,
    MAX_DEPTH,
    MAX_DIGITS,
    MAX_STRINGS,
    MAX_VALUES,
    BodyLimiter,
)
from gateway.api.middleware import add_middleware
from gateway.api.origins import parse_origin
from gateway.engine.callers import MemoryBudget

APP = "https://chat.example.org"


async def post(headers=(), content=b"{}", method="POST", **credentials):
    app = FastAPI()
    add_middleware(app, SimpleNamespace(clients=Credentials(**credentials)), MemoryBudget())

    @app.api_route("/", methods=["GET", "POST"])
    async def size(request: Request):
        return len(await request.body())

    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1:8080") as client:
        return await client.request(method, "/", headers=headers, content=content)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"host": "localhost:8080", "origin": "http://localhost:8080"},
        {"host": "[::1]:8080", "origin": "http://[::1]:8080"},
        {"host": "host.docker.internal:8080"},
        {"host": "gateway:8080"},
        {"origin": APP, "sec-fetch-site": "same-origin"},
        {"origin": "http://box.example.org", "x-forwarded-host": "box.example.org"},
    ],
)
async def test_programs_and_the_gateways_own_pages_pass_directly_or_through_a_proxy(headers):
    assert (await post(headers)).status_code == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": APP},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"},
        {"origin": "http://127.0.0.1:8080.example.org"},
        # DNS rebinding, where the page is of the same origin and may add any header.
        {"host": "page.example.org:8080"},
        {"host": "localhost.example.org", "origin": "http://localhost.example.org"},
        {"host": "127.0.0.1.example.org", "x-forwarded-host": "localhost"},
    ],
)
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_page_of_another_origin_is_refused(headers, method):
    refusal = await post(headers, method=method, origins=("http://localhost:3000",))
    assert refusal.status_code == 403
    assert "--allow-origin" in refusal.json()["error"]["message"]
    assert "access-control-allow-origin" not in refusal.headers


async def test_with_a_key_any_name_is_answered_but_a_foreign_page_cannot_borrow_the_key():
    headers = {"host": "llm.example.org", "x-api-key": "k"}
    assert (await post(headers | {"origin": "https://llm.example.org"}, token="k")).is_success
    assert (await post(headers | {"origin": APP}, token="k")).status_code == 403


@pytest.mark.parametrize("allowed", [APP, "*"])
async def test_an_allowed_origin_gets_its_preflight_and_may_read_even_a_refusal(allowed):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key",
    }
    for status, method, headers in (
        (200, "OPTIONS", asking),
        (200, "POST", {"x-api-key": "k"}),
        (401, "POST", {}),
    ):
        reply = await post(headers | {"origin": APP}, method=method, token="k", origins=(allowed,))
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (
            status,
            allowed,
        )
    assert (await post({"host": "chat.example.org"}, origins=(allowed,))).is_success


def test_an_origin_is_read_as_a_browser_writes_it():
    assert parse_origin("HTTPS://Chat.Example.org:443/") == APP
    assert parse_origin("http://[::1]:3000") == "http://[::1]:3000"
    for wrong in ("chat.example.org", f"{APP}/chat", "null", "https://*.example.org"):
        with pytest.raises(InputError, match="SCHEME://HOST"):
            parse_origin(wrong)


@pytest.mark.parametrize(
    ("headers", "start", "filler", "status", "most_parts"),
    [
        ({"x-api-key": "wrong"}, b'"', b"a", 401, 0),
        ({"content-length": str(MAX_BODY_BYTES + 1)}, b'"', b"a", 413, 0),
        ({}, b'"', b"a", 413, MAX_BODY_BYTES // 2**16),
        ({}, b"[", b"0,", 413, 2 * MAX_VALUES // 2**16),
        ({}, b"[", b'"a",', 413, 1 + 4 * MAX_STRINGS // 2**16),
        ({}, b"[", b"1", 413, MAX_DIGITS // 2**16 + 1),
        ({}, b"[", b"1.5,", 413, 1 + 4 * MAX_STRINGS // 2**16),
        ({}, b"[", b"[], ", 413, 4 * MAX_CONTAINERS // 2**16),
        ({}, b"[", b'{"":', 400, 1),
    ],
)
async def test_a_body_is_read_no_further_than_its_first_fault(
    headers, start, filler, status, most_parts
):
    sent = 0

    async def parts():
        nonlocal sent
        yield start
        while sent < 1000:
            sent += 1
            yield filler * (2**16 // len(filler))

    refusal = await post({"x-api-key": "k"} | headers, parts(), token="k")
    assert (refusal.status_code, sent) == (status, most_parts)


@pytest.mark.parametrize(
    "prompt", [[248_319] * 400_000, '語{"[\\\n' * 4 * 400_000], ids=["ids", "text"]
)
async def test_a_prompt_of_400_000_tokens_is_within_the_limits(prompt):
    body = json.dumps({"prompt": prompt}).encode()
    assert (await post(content=body)).json() == len(body)


TRICKY = st.text('[]{}",\\a\n語', max_size=6)
VALUES = st.recursive(TRICKY, lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner))


def depth(value):
    if isinstance(value, str):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


@given(VALUES, st.integers(1, 9))
def test_depth_is_exact_whatever_strings_hold_and_wherever_the_body_is_cut(value, step):
    def follow(total_depth):
        around = total_depth - depth(value)
        body = ("[" * around + json.dumps(value) + "]" * around).encode()
        gauge = BodyLimiter()
        for start in range(0, len(body), step):
            gauge.add(body[start : start + step])

    follow(MAX_DEPTH)
    with pytest.raises(InputError, match=f"{MAX_DEPTH} levels"):
        follow(MAX_DEPTH + 1)


def test_a_body_in_another_encoding_cannot_hide_its_nesting():
    with pytest.raises(InputError, match="UTF-8"):
        BodyLimiter().add(('["∀",' + "[" * 99).encode("utf-16"))
