"""Real weights, from safetensors over two stages, beside llama-server (make test-peer)."""

import anthropic
import openai
import pytest

from bench.images import smolvlm_files
from bench.peer import llama_program
from testbed.pictures import SMOLVLM, anthropic_part, openai_part, picture, saved
from testbed.servers import llama_server, serve

pytestmark = pytest.mark.peer

COLOUR = "What colour is the shape?"
SHAPE = "Is the shape a circle or a square?"


@pytest.fixture(scope="module")
def served(converter):
    with serve(SMOLVLM, "--cpu-workers", 2) as server:
        yield server


@pytest.fixture(scope="module")
def peer(converter):
    model, mmproj = smolvlm_files()
    with llama_server(
        llama_program("llama-server"), model, "--mmproj", mmproj, "-c", 4096
    ) as server:
        yield server


def through_openai(server, data, question):
    """Return the answer and the prompt's tokens."""
    content = [openai_part(data), {"type": "text", "text": question}]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        reply = client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": content}],
            max_tokens=16,
            temperature=0,
        )
    return reply.choices[0].message.content.lower(), reply.usage.prompt_tokens


def through_anthropic(server, data, question):
    content = [anthropic_part(data), {"type": "text", "text": question}]
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        reply = client.messages.create(
            model="any",
            messages=[{"role": "user", "content": content}],
            max_tokens=16,
            extra_body={"temperature": 0},
        )
    usage = reply.usage
    return reply.content[0].text.lower(), usage.input_tokens + (usage.cache_read_input_tokens or 0)


@pytest.mark.parametrize(
    ("ask", "colour", "shape", "size"),
    [
        (through_openai, "red", "circle", (512, 128)),
        (through_anthropic, "blue", "square", (400, 200)),
    ],
)
def test_it_names_a_drawn_shape_and_its_colour_in_llama_servers_tokens(
    served, peer, ask, colour, shape, size
):
    data = saved(picture(colour, shape, size))
    answer, tokens = ask(served, data, COLOUR)
    assert colour in answer
    assert tokens == ask(peer, data, COLOUR)[1]
    assert shape in ask(served, data, SHAPE)[0]
