"""Real processes keep conversations through a short KV pool, restarts and kills."""

import contextlib
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from testbed.servers import serve
from testbed.waiting import eventually

EXACT = "--quantize", "none", "--kv", "f32", "--threads", 1
# Once armed, a worker kills its server and itself as it is about to put a layer's keys in place.
KILLER = """
import os, signal, sys

def kill(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith(".k"):
        if os.path.exists(os.environ["EVENER_CACHE_DIR"] + "/armed"):
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
"""


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path))
    (tmp_path / "sitecustomize.py").write_text(KILLER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return tmp_path / "conversations" / "v1"


def prompt(length, seed):
    return random.Random(seed).choices(range(2, 258), k=length)


def complete(served, tokens, count=8, **others):
    """The greedy text, and the prompt tokens that were cached."""
    body = {"prompt": tokens, "max_tokens": count, "temperature": 0, "ignore_eos": True} | others
    reply = httpx.post(f"{served.url}/v1/completions", json=body, timeout=300).json()
    assert reply["usage"]["completion_tokens"] == count
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_four_conversations_that_outgrow_the_pool_get_the_text_that_they_get_alone(tiny):
    flags = "--slots", 4, "--context", 1024, "--kv-tokens", "1k", "--layer-split", 2, "--spec", 2
    prompts = [prompt(200, seed) for seed in range(4)]
    with serve(tiny("qwen3_next").path, *EXACT, *flags) as served, ThreadPoolExecutor(4) as pool:
        together = [pool.submit(complete, served, each, 120) for each in prompts]
        texts = [reply.result()[0] for reply in together]
        status = httpx.get(f"{served.url}/v1/status").json()
        alone = [complete(served, each, 120, cache_prompt=False)[0] for each in prompts]
    assert texts == alone and len(set(texts)) == 4
    assert (status["kv_pool_tokens"], status["kv_pool_used_tokens"]) == (1024, 0)
    assert status["parked_conversations"] >= 2


@pytest.mark.recovery
def test_25_000_tokens_outlive_a_stop_and_a_kill_in_the_middle_of_a_write(tiny, stored):
    model = tiny("qwen3_next", max_position_embeddings=32768).path
    flags = *EXACT, "--context", "32k", "--slots", 1, "--disk-cache-gib", 1
    first, other = prompt(25_000, 1), prompt(25_000, 2)
    turn = first + prompt(100, 3)
    with serve(model, *flags, "--layer-split", 1) as served:
        assert complete(served, first)[1] == 0
        served.process.send_signal(signal.SIGTERM)
        assert served.process.wait(60) == 0

    with serve(model, *flags, "--layer-split", 3) as served:
        text, cached = complete(served, turn)
        assert cached == 24_999
        assert complete(served, turn, cache_prompt=False) == (text, 0)

        (stored.parents[1] / "armed").touch()
        with contextlib.suppress(httpx.TransportError):
            complete(served, other)
        assert served.process.wait(60) == -signal.SIGKILL
    assert list(stored.glob("partial-*"))

    (stored.parents[1] / "armed").unlink()
    with serve(model, *flags, "--layer-split", 2) as served:
        resumed, cached = complete(served, other)
        assert cached < 24_999 and complete(served, other, cache_prompt=False) == (resumed, 0)
        assert complete(served, turn) == (text, 25_099)


@pytest.mark.recovery
@pytest.mark.parametrize("kills_a_worker", [False, True])
def test_the_split_moves_under_four_open_streams(tiny, stored, kills_a_worker):
    flags = "--slots", 4, "--devices", "cpu0,cpu1", "--layer-split", 1, "--context", 4096
    prompts = [prompt(300, seed) for seed in range(4)]
    with (
        serve(tiny("qwen3_next").path, *EXACT, *flags) as served,
        httpx.Client(base_url=served.url, timeout=120) as http,
        ThreadPoolExecutor(5) as pool,
    ):

        def status():
            return http.get("/v1/status").json()

        def prefilled():
            lines = http.get("/metrics").text.splitlines()
            return [x for x in lines if x.startswith("evener_stage_tokens") and "prompt" in x]

        expected = [complete(served, each, 400)[0] for each in prompts]
        streams = [pool.submit(complete, served, each, 400) for each in prompts]
        eventually(
            lambda: all(x["state"] == "decoding" and x["tokens"] > 320 for x in status()["slots"])
        )
        before = prefilled()
        moving = pool.submit(http.post, "/v1/plan/apply", json={"layer_split": "3"})
        assert len(eventually(lambda: status()["queue"])) == 4
        if kills_a_worker:
            children = psutil.Process(served.process.pid).children()
            next(child for child in children if "worker" in child.cmdline()).kill()
        assert [stream.result()[0] for stream in streams] == expected
        is_moved = moving.result().is_success
        assert http.get("/v1/plan").json()["plans"][0]["split"] == [3 if is_moved else 1]
        assert kills_a_worker or (is_moved and prefilled() == before != [])
