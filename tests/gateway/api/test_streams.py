"""What every API's stream does when the model is silent, or fails."""

import anthropic
import openai
import pytest

from evener.errors import UnavailableError
from gateway.api import replies
from gateway.engine.output_processor import OutputProcessor

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "body", "sign_of_life"),
    [
        ("chat/completions", {"messages": MESSAGES}, ": waiting"),
        ("completions", {"prompt": "Hi"}, ": waiting"),
        ("responses", {"input": "Hi"}, "event: response.in_progress"),
        ("messages", {"messages": MESSAGES}, "event: ping"),
    ],
)
def test_a_silent_stream_shows_life(http, worker, monkeypatch, path, body, sign_of_life):
    monkeypatch.setattr(replies, "KEEPALIVE_S", 0.01)
    worker.may_go.clear()
    with http.stream("POST", f"/v1/{path}", json=body | {"stream": True}) as response:
        lines = response.iter_lines()
        for _ in range(3):
            assert sign_of_life in lines
        worker.may_go.set()
        assert '"H"' in "".join(lines)


def test_the_official_clients_pass_over_signs_of_life(client, claude, monkeypatch):
    monkeypatch.setattr(replies, "KEEPALIVE_S", 0.0001)
    with client.responses.stream(model="any", input="Hi") as stream:
        assert [event.type for event in stream].count("response.in_progress") > 1
        assert stream.get_final_response().output_text == "Hi."
    with claude.messages.stream(model="any", max_tokens=9, messages=MESSAGES) as stream:
        assert "".join(stream.text_stream) == "Hi."


def test_a_failure_in_mid_stream_reaches_each_client(client, claude, monkeypatch):
    def process(processor, output):
        raise UnavailableError("A worker is lost.")

    monkeypatch.setattr(OutputProcessor, "process", process)
    with pytest.raises(openai.APIError, match="A worker is lost"):
        list(client.chat.completions.create(model="any", messages=MESSAGES, stream=True))
    with pytest.raises(anthropic.APIError, match="A worker is lost") as raised:
        list(claude.messages.create(model="any", max_tokens=9, messages=MESSAGES, stream=True))
    assert raised.value.body["error"]["type"] == "overloaded_error"
    last = list(client.responses.create(model="any", input="Hi", stream=True))[-1]
    assert (last.type, last.response.error.message) == ("response.failed", "A worker is lost.")
