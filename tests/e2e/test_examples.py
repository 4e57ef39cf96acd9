"""The examples and the documented settings, against a real gateway that has a key."""

import json
import os
import re
import subprocess
import sys
import tomllib

import anthropic
import openai
import pytest

from testbed.documented import KEY, ROOT, documented, exported
from testbed.servers import serve

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def served(tiny):
    with serve(tiny().path, "--cpu-workers", 1, "--api-key", KEY, "--quantize", "none") as server:
        yield server


def run(*command, key=KEY):
    environment = os.environ | {"EVENER_API_KEY": key}
    return subprocess.run(command, env=environment, capture_output=True, timeout=120)


def output(*command):
    done = run(*command)
    assert done.returncode == 0, done
    return done.stdout.decode()


def export(block, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "OPENAI_"))]:
        monkeypatch.delenv(name)
    for name, value in exported(block).items():
        monkeypatch.setenv(name, value)


def test_the_curl_example_gets_an_answer_from_each_api(served):
    *events, response, message, ranking = filter(
        None, output(ROOT / "examples/curl.sh", served.url).split("\n")
    )
    assert events[-1] == "data: [DONE]"
    assert json.loads(response)["usage"]["output_tokens"] > 0
    assert json.loads(message)["usage"]["output_tokens"] > 0
    assert json.loads(ranking)["objective"] == "prompt"


def test_the_python_client_streams_a_reply_and_explains_a_refusal(served):
    command = sys.executable, ROOT / "examples/grpc_client.py", served.grpc
    assert re.search(r"\[[1-9]\d* tokens in, [1-9]\d* out: (stop|length)\]\n$", output(*command))
    refused = run(*command, key="wrong")
    assert refused.returncode == 1
    assert b"UNAUTHENTICATED: " in refused.stderr


def test_the_plan_example_ranks_a_preset_at_the_gateways_port(served):
    command = sys.executable, ROOT / "examples/grpc_plan.py", served.grpc
    assert re.match(r"gpu\d 0-.*47: prefill [1-9]\d*, decode [1-9]", output(*command))
    assert b"UNAUTHENTICATED: " in run(*command, key="wrong").stderr


@pytest.mark.programs
def test_the_grpcurl_example_needs_no_proto_files(served):
    printed = output(ROOT / "examples/grpcurl.sh", served.grpc)
    for expected in "evener.v1.Gateway.WatchStatus", '"SERVING"', '"reason"':
        assert expected in printed


def test_claude_codes_settings_reach_the_gateway(served, monkeypatch):
    export(documented("Claude Code", served.url), monkeypatch)
    request = {"model": os.environ["ANTHROPIC_MODEL"], "messages": MESSAGES}
    with anthropic.Anthropic(max_retries=0) as client:
        counted = client.beta.messages.count_tokens(**request)
        with client.beta.messages.stream(**request, max_tokens=4) as stream:
            usage = stream.get_final_message().usage
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens


def test_codexs_settings_reach_the_gateway(served):
    config = tomllib.loads(documented("Codex", served.url))
    provider = config["model_providers"][config["model_provider"]]
    key = {"EVENER_API_KEY": KEY}[provider["env_key"]]
    with openai.OpenAI(base_url=provider["base_url"], api_key=key, max_retries=0) as client:
        *_, last = getattr(client, provider["wire_api"]).create(
            model=config["model"], input=MESSAGES, max_output_tokens=16, store=False, stream=True
        )
    assert last.response.usage.output_tokens > 0


def test_open_webuis_settings_reach_the_gateway(served, monkeypatch):
    export(documented("Open WebUI", served.url), monkeypatch)
    with openai.OpenAI(base_url=os.environ["OPENAI_API_BASE_URL"], max_retries=0) as client:
        (model,) = client.models.list()
        *_, last = client.chat.completions.create(
            model=model.id, messages=MESSAGES, max_tokens=4, stream=True
        )
    assert last.choices[0].finish_reason
