"""`evener serve` with several models, and with one that sleeps, through the official clients."""

import contextlib
import os
import shutil
import signal
import string
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import anthropic
import grpc
import httpx
import openai
import psutil
import pytest
import torch

from evener.v1 import gateway_pb2, gateway_pb2_grpc
from testbed.models.tiny import byte_tokenizer, write_gguf
from testbed.servers import EVENER, Served, free_port, running, serve, services, wait_for
from testbed.waiting import eventually

KEY = "a-key"
EXACT = "--quantize", "none", "--kv", "f32", "--cpu-workers", 1, "--threads", 1
PROMPT = list(range(40, 190)) * 2  # long enough for the disk cache
# Only letters are sampled, so that equal text means equal tokens.
LETTERS = {
    id: text for text, id in byte_tokenizer().get_vocab().items() if text in string.ascii_letters
}
BIASES = {id: -100 for id in byte_tokenizer().get_vocab().values() if id not in LETTERS}


def expected(model, tokens=12):
    """What transformers samples."""
    ids = [*PROMPT]
    for _ in range(tokens):
        with torch.no_grad():
            logits = model.model(torch.tensor([ids])).logits[0, -1]
        ids.append(max(LETTERS, key=lambda id: logits[id]))
    return "".join(LETTERS[id] for id in ids[len(PROMPT) :])


class Client:
    def __init__(self, served):
        self.served = served
        self.http = httpx.Client(
            base_url=served.url, headers={"x-api-key": KEY}, timeout=300, trust_env=False
        )
        self.openai = openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0)

    def complete(self, model, tokens=12, **others):
        return self.openai.completions.create(
            model=model,
            prompt=PROMPT,
            max_tokens=tokens,
            temperature=0,
            logit_bias=BIASES,
            **others,
        )

    def status(self):
        return self.http.get("/v1/status").json()

    def states(self):
        return {each["id"]: each["status"] for each in self.status()["models"]}

    def children(self):
        return psutil.Process(self.served.process.pid).children(recursive=True)


@contextlib.contextmanager
def serving(*arguments, **others):
    with serve(*arguments, *EXACT, "--api-key", KEY, **others) as served:
        client = Client(served)
        with client.http, client.openai:
            yield client


@pytest.fixture(scope="module")
def models(tiny):
    return {"first": tiny(), "second": tiny("qwen3_moe")}


@pytest.fixture(scope="module")
def several(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    write_gguf(models["first"], folder / "first.gguf")
    write_gguf(models["first"], folder / "vanishes.gguf")
    (folder / "damaged.gguf").write_text("not a model")
    config = folder / "evener.yaml"
    config.write_text(
        f"models-dir: {folder}\ncontext: 512\nmodels:\n"
        f"  second:\n    model: {models['second'].path}\n    context: 1k\n    alias: other\n"
    )
    with serving(f"--config={config}") as client:
        (folder / "vanishes.gguf").unlink()
        yield client


def test_nothing_loads_until_a_request_names_a_model(several):
    listed = {each.id: each.max_model_len for each in several.openai.models.list()}
    assert listed == {"second": 1024, "other": 1024, "first": 512, "vanishes": 512}
    assert several.openai.models.retrieve("first").status == {"value": "unloaded"}
    for path in "/health", "/live", "/metrics", "/props", "/", "/models":
        assert several.http.get(path).status_code == 200
    assert several.http.get("/v1/plan").status_code == 503

    with pytest.raises(openai.NotFoundError, match="Did you mean 'first'"):
        several.complete("frist")
    with (
        anthropic.Anthropic(base_url=several.served.url, api_key=KEY) as client,
        pytest.raises(anthropic.NotFoundError),
    ):
        client.messages.count_tokens(model="x", messages=[{"role": "user", "content": "Hi"}])
    for body in b"{}", b"[]", b"{", b'{"model": 3}', b"\xff":
        assert several.http.post("/v1/completions", content=body).status_code == 400
    for path in "/v1/completions", "/models/load":
        stranger = several.http.post(path, json={"model": "first"}, headers={"x-api-key": "no"})
        assert stranger.status_code == 401
    assert several.http.post("/health", json={"model": "first"}).status_code == 405
    assert not several.children()


def test_two_clients_that_alternate_between_two_models_all_get_right_replies(several, models):
    def plain(name):
        reply = several.complete(name)
        return reply.model, reply.choices[0].text

    def streamed(name):
        chunks = list(several.complete(name, stream=True))
        return chunks[0].model, "".join(chunk.choices[0].text for chunk in chunks)

    right = {name: expected(model) for name, model in models.items()}
    assert right["first"] != right["second"]
    orders = {plain: ["first", "second", "first"], streamed: ["second", "first", "second"]}
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda ask: list(map(ask, orders[ask])), orders))
    assert replies == [[(name, right[name]) for name in order] for order in orders.values()]


def test_a_switch_waits_for_the_open_stream_and_serves_grpc_too(several, models):
    stream = several.complete("other", 700, stream=True, stream_options={"include_usage": True})
    request = gateway_pb2.GenerateRequest(
        model="first", token_ids={"ids": PROMPT}, max_tokens=12, temperature=0, logit_bias=BIASES
    )
    with grpc.insecure_channel(several.served.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        stub = gateway_pb2_grpc.GatewayStub(channel)
        events = stub.Generate(request, metadata=[("authorization", f"Bearer {KEY}")])
        assert list(stream)[-1].usage.completion_tokens == 700
        assert "".join(event.text for event in events) == expected(models["first"])
    assert several.states() == {"second": "unloaded", "first": "loaded", "vanishes": "unloaded"}
    assert several.http.get("/props?model=second").json()["model_alias"] == "second"

    assert several.http.post("/models/unload", json={"model": "first"}).json() == {"success": True}
    assert not several.children()
    assert several.http.post("/models/unload", json={"model": "first"}).status_code == 400


def test_unloading_a_model_leaves_the_one_that_was_waiting_loaded(several):
    def waiting():
        return {each["id"]: each["waiting"] for each in several.status()["models"]}

    several.complete("second")
    workers = several.children()
    with ThreadPoolExecutor() as pool:
        for worker in workers:  # so that the next request stays open, well within the watchdog
            worker.suspend()
        try:
            pool.submit(several.complete, "second")
            eventually(lambda: any(slot["request_id"] for slot in several.status()["slots"]))
            reply = pool.submit(several.complete, "first")
            eventually(lambda: waiting()["first"])
            unloading = pool.submit(several.http.post, "/models/unload", json={"model": "second"})
            assert not wait([unloading], timeout=1).done
        finally:
            for worker in workers:
                worker.resume()
    assert unloading.result().json() == {"success": True}
    assert reply.result().model == "first"
    assert several.states() == {"second": "unloaded", "first": "loaded", "vanishes": "unloaded"}


def test_a_model_that_cannot_load_fails_its_own_requests_and_no_others(several):
    with pytest.raises(openai.InternalServerError, match="'vanishes' failed to load"):
        several.complete("vanishes")
    assert several.openai.models.retrieve("vanishes").status["failed"]
    assert several.http.post("/models/load", json={"model": "first"}).json() == {"success": True}
    assert several.http.get("/v1/plan").is_success


def test_a_sleeping_server_has_no_workers_and_wakes_with_its_conversations(models, tmp_path):
    model = shutil.copytree(models["first"].path, tmp_path / "sleeper")
    flags = "--sleep-idle-seconds", 1, "--disk-cache-gib", 0.1
    with serving(model, *flags, environment=os.environ | {"TMPDIR": str(tmp_path)}) as client:
        before = client.complete("any name")
        eventually(lambda: client.status()["sleeping"], 60)
        assert not client.children()
        for path in "/health", "/v1/models", "/metrics":
            assert client.http.get(path).status_code == 200
        assert client.http.get("/props").json()["is_sleeping"]
        assert client.states() == {"sleeper": "sleeping"}
        (speeds,) = Path(tmp_path).glob("evener-speeds-*/*")
        measured_ns = speeds.stat().st_mtime_ns

        after = client.complete("any name")
        assert before.choices[0].text == after.choices[0].text == expected(models["first"])
        assert after.usage.prompt_tokens_details.cached_tokens >= len(PROMPT) // 2
        assert speeds.stat().st_mtime_ns == measured_ns

        client.served.process.send_signal(signal.SIGTERM)
        assert client.served.process.wait(60) == 0
        assert not speeds.parent.exists()


def test_running_workers_serve_each_model_in_turn(models, tmp_path):
    for name, model in models.items():
        write_gguf(model, tmp_path / f"{name}.gguf")
    with (
        services(("worker", "--threads", 1)) as (worker,),
        serve(f"--models-dir={tmp_path}", "--kv", "f32", "--workers", worker) as served,
    ):
        client = Client(served)
        with client.http, client.openai:
            for name, model in models.items():
                assert client.complete(name).choices[0].text == expected(model)


@pytest.mark.parametrize("flags", [(), ("--sleep-idle-seconds", 1)])
def test_a_server_is_alive_but_not_healthy_until_its_model_has_loaded(models, flags):
    port = free_port()
    absent_worker = f"127.0.0.1:{free_port()}"
    arguments = "serve", models["first"].path, "--port", port, "--workers", absent_worker, *flags
    with running(*EVENER, *arguments, stderr=subprocess.DEVNULL) as process:
        served = Served(process, f"http://127.0.0.1:{port}")
        wait_for(served, "/live")
        assert httpx.get(f"{served.url}/health", trust_env=False).status_code == 503
        process.terminate()
        assert process.wait(60) == 0
