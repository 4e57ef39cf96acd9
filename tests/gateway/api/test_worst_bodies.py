"""`make bench NAME=bodies` times these at full size. Here they must only be answered properly."""

import pytest
from pydantic import ValidationError

from gateway.api.anthropic.request import MessagesBody
from gateway.api.llama.completion import InfillBody, LlamaCompletionBody
from gateway.api.openai.chat import ChatCompletionBody
from gateway.api.openai.responses_body import ResponsesBody
from gateway.text.chat import MAX_EMBEDDED_VALUES
from testbed import worst_bodies

SHARE = 1 / 2000
BODIES = {
    "/v1/chat/completions": ChatCompletionBody,
    "/v1/completions": LlamaCompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/infill": InfillBody,
}


@pytest.mark.parametrize("dialect", ["qwen-xml"], indirect=True)
def test_each_is_served_or_plainly_refused(http):
    document = http.get("/openapi.json").json()
    for body in (
        *worst_bodies.each_field(document, SHARE),
        *worst_bodies.combinations("<|end|>", 50, SHARE),
    ):
        if "plan" not in body.route:  # the scripted gateway has no planner
            reply = http.post(body.route, content=body.content)
            assert reply.status_code in (200, 400, 413), body[:2]
            assert "met a bug" not in reply.text and "panic" not in reply.text, body[:2]


def test_a_list_of_wrong_items_is_read_only_as_far_as_the_first(http):
    document, refused = http.get("/openapi.json").json(), 0
    for body in worst_bodies.each_field(document, SHARE):
        if body.route in BODIES:
            try:
                BODIES[body.route].model_validate_json(body.content)
            except ValidationError as error:
                refused += 1
                assert error.error_count() < 10, body[:2]
    assert refused > 20


def test_json_within_strings_has_a_limit_of_its_own(http):
    call = {"function": {"name": "f", "arguments": "[" + "1," * (MAX_EMBEDDED_VALUES // 2)}}
    messages = [{"role": "assistant", "tool_calls": [call]}] * 2
    assert http.post("/v1/chat/completions", json={"messages": messages}).status_code == 413


def test_references_cannot_multiply_a_tools_description_without_limit(http):
    (body,) = (x for x in worst_bodies.combinations("<|end|>", 50, SHARE) if "long tool" in x.name)
    assert http.post(body.route, content=body.content).status_code == 413
