"""Published weights, fetched from the hub and quantised as a user's would be."""

from typing import Literal

import openai
import pydantic
import pytest

from testbed.models.hub import GRANITE
from testbed.servers import serve

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def ask(served, question):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        messages = [{"role": "user", "content": question}]
        reply = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=40
        )
    return reply.choices[0].message.content


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE, "--quantize", "q8_0", "--layer-split", 12) as served:
        yield served


@pytest.fixture
def client(granite):
    with openai.OpenAI(base_url=f"{granite.url}/v1", api_key="unused") as client:
        yield client


def test_granite_answers_rightly_and_alike_at_any_split(granite):
    texts = []
    with serve(GRANITE, "--quantize", "q8_0", "--layer-split", 5) as other:
        for served in (granite, other):
            assert "Paris" in ask(served, "What is the capital of France?")
            texts.append(ask(served, "Describe a harness for two horses."))
    assert len(texts[0]) > 80
    assert texts[0] == texts[1]


class City(pydantic.BaseModel):
    """Get the current weather in a city."""

    city: str


def test_granite_calls_a_tool_and_answers_from_its_result(client):
    tools = [openai.pydantic_function_tool(City, name="get_weather")]
    messages = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    request = {"model": "any", "tools": tools, "temperature": 0, "max_tokens": 60}
    with client.chat.completions.stream(messages=messages, **request) as stream:
        (asked,) = stream.get_final_completion().choices
    (call,) = asked.message.tool_calls
    assert (call.function.name, call.function.parsed_arguments) == (
        "get_weather",
        City(city="Paris"),
    )

    result = {
        "role": "tool",
        "tool_call_id": call.id,
        "content": '{"celsius": 17, "sky": "cloudy"}',
    }
    reply = client.chat.completions.create(messages=[*messages, asked.message, result], **request)
    assert "17" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens < 60


class Capital(pydantic.BaseModel):
    city: str
    continent: Literal["Africa", "Asia", "Europe"]
    on_the_coast: bool


def test_granite_answers_in_a_schema(client):
    messages = [{"role": "user", "content": "Describe the capital of Japan in JSON."}]
    reply = client.chat.completions.parse(
        model="any", messages=messages, response_format=Capital, temperature=0, max_tokens=60
    )
    capital = reply.choices[0].message.parsed
    assert (capital.city, capital.continent) == ("Tokyo", "Asia")


def test_a_llama_model_answers_rightly():
    with serve(SMOL) as served:
        assert "Paris" in ask(served, "What is the capital of France?")
