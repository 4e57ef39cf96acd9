"""What ends one request, on a real gateway over a scripted worker."""

import asyncio

import httpx
import pytest

from evener.pipeline.constraint import GrammarConstraint
from gateway.text.output_parser import OutputParser
from testbed.fakes.dialects import QWEN_JSON
from testbed.fakes.scripted import scripted_gateway

TEXT = "one, two, three, four"


@pytest.fixture
async def http(tmp_path):
    async with (
        scripted_gateway(QWEN_JSON.write(tmp_path / "model"), QWEN_JSON.tokenizer()) as worker,
        httpx.AsyncClient(base_url=worker.url) as http,
    ):
        worker.say(TEXT)
        yield http


def complete(http, **body):
    return http.post("/v1/completions", json={"prompt": "Count:"} | body)


@pytest.mark.parametrize(
    ("owner", "method", "body"),
    [
        (OutputParser, "_with_logprobs", {"logprobs": 1, "max_tokens": 50}),
        (GrammarConstraint, "mask", {"response_format": {"type": "json_object"}}),
    ],
    ids=["parser", "grammar"],
)
async def test_an_unexpected_exception_ends_only_its_own_request(
    http, monkeypatch, owner, method, body
):
    original = getattr(owner, method)

    def faulty(self, given):
        if len(given) and (owner is GrammarConstraint or self._unsent):
            raise ZeroDivisionError("a secret")
        return original(self, given)

    monkeypatch.setattr(owner, method, faulty)
    failed, other = await asyncio.gather(complete(http, **body), complete(http))
    assert failed.status_code == 503
    assert failed.headers["x-request-id"] in failed.text and "a secret" not in failed.text
    assert other.json()["choices"][0]["text"] == TEXT
    metrics = (await http.get("/metrics")).text
    assert 'evener_requests_total{outcome="failed"} 1.0' in metrics
    assert "evener_pipeline_losses_total 0.0" in metrics
    assert 'evener_slots{state="free"} 2.0' in metrics


async def test_a_stop_string_frees_the_slot_and_counts_no_token_after_it(http):
    reply = (await complete(http, stop=",")).json()
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == ("one", 4)
    status = (await http.get("/v1/status")).json()
    assert [slot["state"] for slot in status["slots"]] == ["free", "free"]
