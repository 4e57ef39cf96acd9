"""Models that resume from snapshots, through real processes, and a stretched context."""

import json
import random
import shutil
import subprocess

import httpx
import openai
import pytest

from testbed.models.settings import VARIANTS
from testbed.models.tiny import byte_tokenizer, make_tiny
from testbed.servers import EVENER, serve

EXACT = "--quantize", "none", "--kv", "f32"


def greedy(served, model, tokens):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
        reply = client.completions.create(
            model="any", prompt=tokens, max_tokens=8, temperature=0, extra_body={"ignore_eos": True}
        )
    assert len(reply.choices[0].text) > 2
    assert byte_tokenizer().decode(tokens + model.greedy(tokens, 8)).endswith(reply.choices[0].text)
    return reply.usage.prompt_tokens_details.cached_tokens


def prompt(length, seed):
    return random.Random(seed).choices(range(2, 258), k=length)


@pytest.mark.parametrize("family", ["qwen4_exp", "gpt_oss"])
def test_a_hybrid_resumes_from_snapshots_after_losing_its_only_slot(tiny, family):
    model = tiny(family)
    with serve(model.path, *EXACT, "--slots", 1, "--chunk", 32, "--layer-split", 1) as served:
        first = prompt(100, seed=1)
        assert greedy(served, model, first) == 0
        greedy(served, model, prompt(40, seed=2))
        assert greedy(served, model, first + prompt(20, seed=3)) == 99

        def chat(*texts):
            roles = ("user", "assistant", "user")
            messages = [
                {"role": role, "content": text} for role, text in zip(roles, texts, strict=False)
            ]
            with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client:
                return client.chat.completions.create(
                    model="any", messages=messages, max_tokens=4
                ).usage

        opening = len(byte_tokenizer().encode("<|role|>assistant\n").ids)
        asked = chat("Hello").prompt_tokens
        assert chat("Hello", "Hi.", "Bye").prompt_tokens_details.cached_tokens == asked - 1
        assert chat("Hello").prompt_tokens_details.cached_tokens >= asked - opening


@pytest.mark.parametrize("stretched", [False, True], ids=["plain", "already-yarn"])
def test_rope_scaling_serves_a_context_past_the_trained_length_as_yarn_does(tmp_path, stretched):
    rope = VARIANTS["qwen3_moe"]["rope_parameters"] | {"original_max_position_embeddings": 64}
    oracle = make_tiny(
        "qwen3_moe", tmp_path / "long", max_position_embeddings=256, rope_parameters=rope
    )
    short = shutil.copytree(oracle.path, tmp_path / "short")
    config = json.loads((short / "config.json").read_text())
    config |= {"max_position_embeddings": 64, "rope_parameters": {"rope_theta": rope["rope_theta"]}}
    if stretched:
        config |= {"max_position_embeddings": 128, "rope_parameters": rope | {"factor": 2.0}}
    (short / "config.json").write_text(json.dumps(config))

    refused = subprocess.run(
        [*EVENER, "serve", short, "--port", "0", "--context", "256"], capture_output=True, text=True
    )
    assert "--rope-scaling yarn" in refused.stderr
    with serve(short, *EXACT, "--context", 256, "--rope-scaling", "yarn") as served:
        greedy(served, oracle, prompt(200, seed=1))


def test_a_hybrid_served_with_drafts_gives_the_text_that_transformers_does(tiny):
    model, prompt = tiny("qwen3_next"), random.Random(0).choices(range(2, 258), k=30)
    flags = "--quantize", "none", "--kv", "f32", "--layer-split", 2, "--spec", 4
    with serve(model.path, *flags) as served, httpx.Client(base_url=served.url) as http:

        def complete(**body):
            body |= {"prompt": prompt, "temperature": 0, "ignore_eos": True}
            return http.post("/v1/completions", json=body, timeout=60).json()["choices"][0]["text"]

        expected = byte_tokenizer().decode(prompt + model.greedy(prompt, 12))
        assert expected.endswith(complete(max_tokens=12))
        letter = byte_tokenizer().token_to_id("a")
        assert complete(max_tokens=60, logit_bias={letter: 100}) == "a" * 60
        assert http.get("/v1/status").json()["accepted_tokens"] > 30
