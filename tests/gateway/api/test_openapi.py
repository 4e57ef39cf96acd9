"""The OpenAPI document, and requests generated from it."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from testbed.fakes.dialects import QWEN_XML
from tests.gateway.api.conftest import KEY

HEADERS = {"x-api-key": KEY}
EXAMPLES = int(os.environ.get("OPENAPI_EXAMPLES", "25"))  # for each route and mode
APIS = {
    f"/v1/{api}"
    for api in ("chat/completions", "completions", "responses", "messages", "messages/count_tokens")
}


@pytest.fixture(scope="module")
def document(workers):
    worker = workers(QWEN_XML, context=512)  # a reply that ignores its end token fills it
    worker.say(QWEN_XML.reply("Hi.", [("f", {"a": 1})], "Hm."))
    return schemathesis.openapi.from_url(f"{worker.url}/openapi.json", headers=HEADERS)


def test_the_document_is_valid_and_covers_the_apis(document):
    document.validate()
    assert document.raw_schema["paths"].keys() >= APIS


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_generated_request_gets_a_server_error_or_an_undocumented_reply(document, mode):
    checks, answered = [not_a_server_error, response_schema_conformance], set()
    for operation in (result.ok() for result in document.get_all_operations()):
        if mode is GenerationMode.NEGATIVE and operation.method != "post":
            continue

        # llama-server's bodies are mostly those of OpenAI's routes again.
        examples = EXAMPLES if operation.path.startswith("/v1") else EXAMPLES // 8

        @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=HealthCheck)
        @given(operation.as_strategy(generation_mode=mode))
        def send(case):
            response = case.call_and_validate(headers=HEADERS, checks=checks)
            answered.add((case.path, response.status_code))
            if response.status_code == 200 and case.path in APIS:
                case.body["stream"] = not case.body.get("stream")
                case.call_and_validate(headers=HEADERS, checks=checks)

        send()
    status = 200 if mode is GenerationMode.POSITIVE else 400
    assert {(path, status) for path in APIS} <= answered
