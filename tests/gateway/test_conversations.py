"""What real servers keep of conversations: nothing wrong, nothing of another's, nothing unasked."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import httpx
import psutil
import pytest
import safetensors.numpy

from evener.v1 import gateway_pb2, gateway_pb2_grpc
from testbed.models.tiny import byte_tokenizer, make_tiny
from testbed.servers import peak_bytes, serve
from testbed.waiting import eventually

SMALL = "--quantize", "none", "--threads", 1, "--context", 512
OVERFLOWING = "~"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVENER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def post(served, path, **body):
    return httpx.post(served.url + path, json={"temperature": 0} | body, timeout=60)


def complete(served, prompt, count=8):
    """Return the greedy text, and the prompt tokens that were cached."""
    reply = post(served, "/v1/completions", prompt=prompt, max_tokens=count, ignore_eos=True).json()
    return reply["choices"][0]["text"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt(length, seed=0):
    return random.Random(seed).choices(range(2, 258), k=length)


@pytest.fixture(scope="module")
def overflowing(tiny, tmp_path_factory):
    """A server in f16, of a model in which one token's values are too large for that."""
    folder = shutil.copytree(tiny("llama").path, tmp_path_factory.mktemp("models") / "overflowing")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][byte_tokenizer().token_to_id(OVERFLOWING), 0] = 1
    tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e5
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVENER_CACHE_DIR", str(folder.parent))
        with serve(folder, *SMALL, "--layer-split", 1, "--disk-cache-gib", 1) as served:
            yield served


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_an_overflow_is_an_error_that_names_the_remedy(overflowing, path, stream):
    messages = [{"role": "user", "content": "Long enough to be stored. " * 12 + OVERFLOWING}]
    body = {"input": messages} if "responses" in path else {"messages": messages, "max_tokens": 9}
    reply = post(overflowing, path, stream=stream, **body)
    assert reply.status_code == 503 or stream
    assert "--kv f32" in reply.text and "error" in reply.text
    assert httpx.get(f"{overflowing.url}/v1/status").json()["stored_conversations"] == 0


def test_an_overflow_is_an_error_over_grpc(overflowing):
    request = gateway_pb2.GenerateRequest(text=f"a{OVERFLOWING}b", max_tokens=9)
    with (
        grpc.insecure_channel(overflowing.grpc) as channel,
        pytest.raises(grpc.RpcError, match="--kv f32"),
    ):
        list(gateway_pb2_grpc.GatewayStub(channel).Generate(request))


def test_an_overflow_in_a_reply_spares_the_streams_beside_it_and_later_requests(overflowing):
    texts = [f"Stream {number}" for number in range(3)]
    token = byte_tokenizer().token_to_id(OVERFLOWING)
    banned = {"logit_bias": {token: -100}, "ignore_eos": True, "max_tokens": 200}

    def stream(text):
        return post(overflowing, "/v1/completions", prompt=text, **banned).json()["choices"]

    expected = [stream(text) for text in texts]
    with ThreadPoolExecutor(3) as pool:
        streams = [pool.submit(stream, text) for text in texts]
        while not all(each.done() for each in streams):
            bad = post(overflowing, "/v1/completions", prompt="Say", logit_bias={token: 100})
            assert bad.status_code == 503
    assert [each.result() for each in streams] == expected == [stream(text) for text in texts]


def test_a_pin_cannot_be_read_from_the_cached_tokens(overflowing):
    def cached_tokens(text):
        messages = [{"role": "user", "content": text}]
        reply = post(overflowing, "/v1/chat/completions", messages=messages, max_tokens=1)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached_tokens("My PIN is 4821")
    assert {cached_tokens(f"My PIN is {guess}") for guess in (3, 4, 5, 47, 48, 4820)} == {0}


def test_a_move_and_a_kill_leave_no_file(tiny, cache):
    flags = "--devices", "cpu0,cpu1", "--layer-split", 1
    with serve(tiny("qwen3_next").path, *SMALL, *flags) as served:
        text, _ = complete(served, prompt(300))
        before = set(cache.rglob("*"))
        moved = httpx.post(f"{served.url}/v1/plan/apply", json={"layer_split": "3"}, timeout=60)
        assert moved.is_success and complete(served, prompt(300)) == (text, 299)
        server = psutil.Process(served.process.pid)
        for process in [*server.children(), server]:
            process.kill()
    assert not [path for path in set(cache.rglob("*")) - before if "profiles" not in path.parts]


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def test_a_changed_model_misses_and_a_second_server_leaves_the_firsts_files(cache, tmp_path):
    """The embedding is too large for a fingerprint's sample to reach the rows that change."""
    model = make_tiny(
        "llama", tmp_path / "model", vocab_size=2**14, rope_parameters=LLAMA3_ROPE
    ).path
    rope, rows = (shutil.copytree(model, tmp_path / name) for name in ("rope", "rows"))
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"]["factor"] = 32.0
    (rope / "config.json").write_text(json.dumps(config))
    tensors = safetensors.numpy.load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][prompt(3)] *= -1
    safetensors.numpy.save_file(tensors, rows / "model.safetensors")

    def stored():
        return {path for path in cache.glob("conversations/v1/**/*") if path.is_file()}

    flags = *SMALL, "--cpu-workers", 1, "--disk-cache-gib"
    with serve(model, *flags, 1) as first:
        complete(first, prompt(300))
        eventually(lambda: any(path.suffix == ".v" for path in stored()))
        files = {path for path in stored() if not path.name.startswith("partial")}
        cached = []
        for changed, budget_gib in (rope, 1), (rows, 0.0004):
            with serve(changed, *flags, budget_gib) as second:
                cached.append(complete(second, prompt(300))[1])
                complete(second, prompt(300, seed=1))
        assert (cached, files - stored()) == ([0, 0], set())


def test_what_the_first_release_stored_is_a_miss_once_the_model_has_changed(cache, tmp_path):
    release = Path(__file__).parents[1] / "promises" / "c64ec46"
    model = shutil.copytree(release / "hybrid", tmp_path / "hybrid")
    shutil.copytree(release / "conversations", cache / "conversations")
    (model / "config.json").write_text((model / "config.json").read_text() + "\n")
    turn = json.loads((release / "turns.json").read_text())["hybrid"][0]
    with serve(model, *SMALL, "--cpu-workers", 1, "--disk-cache-gib", 1) as served:
        assert complete(served, turn["prompt"])[1] == 0 < turn["cached"]


LARGE_STATES = {
    "qwen3_next": {
        "linear_num_value_heads": 128,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "gpt_oss": {
        "sliding_window": 1024,
        "max_position_embeddings": 2048,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 128,
    },
}


@pytest.mark.recovery
@pytest.mark.parametrize("family", LARGE_STATES)
def test_with_snapshots_and_parking_full_each_worker_keeps_within_its_plan(tiny, family):
    """A snapshot takes about 25 MB here, so each slot may keep three."""
    flags = "--quantize", "none", "--threads", 1, "--kv", "f32", "--context", 1024, "--chunk", 64
    flags += "--devices", "cpu0,cpu1", "--layer-split", 2, "--slots", 4
    flags += "--park-gib", 0.3, "--snapshot-gib", 0.42
    with serve(tiny(family, **LARGE_STATES[family]).path, *flags) as served:
        plan = httpx.get(f"{served.url}/v1/plan").json()["plans"][0]
        children = psutil.Process(served.process.pid).children()
        workers = sorted(child.pid for child in children if "worker" in child.cmdline())
        idle_bytes = [psutil.Process(pid).memory_info().rss for pid in workers]
        for number in range(10):
            messages = [
                {"role": "system", "content": str(number)},
                {"role": "user", "content": "Hi"},
                {"role": "assistant", "content": "Yes?"},
                {"role": "system", "content": "Go on."},
            ]
            assert post(served, "/v1/chat/completions", messages=messages, max_tokens=2).is_success
        parked = httpx.get(f"{served.url}/v1/status").json()["parked_conversations"]
        peaks = [peak_bytes(pid) for pid in workers]
    assert plan["max_snapshots"] == 3 and 2 <= parked < 6
    for stage, idle, peak in zip(plan["stages"], idle_bytes, peaks, strict=True):
        kept = stage["snapshot_bytes"] + stage["parked_bytes"]
        memory = stage["memory"]
        assert peak <= sum(memory.values()) + kept
        # The runtime's allowance must not be what makes room for them.
        assert kept / 2 < peak - idle <= memory["kv_bytes"] + memory["buffer_bytes"] + kept
