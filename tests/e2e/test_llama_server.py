"""The same ordinary requests to Evener and to llama-server, on one GGUF (make test-peer)."""

import json

import httpx
import pytest

from bench.peer import granite_gguf, llama_program
from testbed.servers import llama_server, serve

pytestmark = pytest.mark.peer

CODE = {"input_prefix": "def add(a, b):\n    return ", "input_suffix": "\n\nprint(add(1, 2))\n"}
STORY = "The capital of France is"
ASK = [{"role": "user", "content": "Name a colour."}]
CLOCK = {"name": "clock", "description": "Tells the time.", "parameters": {"type": "object"}}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
CHAT, FEW = "/v1/chat/completions", {"n_predict": 4}
DRY = {"dry_multiplier": 5, "dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 256}
XTC = {"xtc_probability": 1, "xtc_threshold": 0.001}
TYPICAL = {"typical_p": 0.5}
LOOP = "red fish, blue fish, red fish, blue fish, red fish, blue fish, red"

# Each is a path and a body, or None to GET.
REQUESTS = {
    "health": ("/v1/health", None),
    "models": ("/v1/models", None),
    "models without v1": ("/models", None),
    "props": ("/props", None),
    "chat": (CHAT, {"messages": ASK, "max_tokens": 4}),
    "chat without v1": ("/chat/completions", {"messages": ASK, "max_tokens": 4}),
    "streamed chat": (CHAT, {"messages": ASK, "max_tokens": 4, "stream": True}),
    "no limit": (CHAT, {"messages": ASK, "max_tokens": -1, "stop": [" "], "seed": -1}),
    "n_probs": (CHAT, {"messages": ASK, "n_probs": 2, **FEW}),
    "enable_thinking": (CHAT, {"messages": ASK, "enable_thinking": False, **FEW}),
    "thinking": (CHAT, {"messages": ASK, "thinking": {"type": "disabled"}, **FEW}),
    "reasoning": (CHAT, {"messages": ASK, "reasoning": {"effort": "low"}, **FEW}),
    "budget": (CHAT, {"messages": ASK, "thinking_budget_tokens": 16, **FEW}),
    "samplers": (
        CHAT,
        {"messages": ASK, "top_n_sigma": 1, "repeat_last_n": 64, "min_keep": 0, **FEW},
    ),
    "tools": (CHAT, {"messages": ASK, "tools": [{"type": "function", "function": CLOCK}], **FEW}),
    "system alone": (CHAT, {"messages": [{"role": "system", "content": "Say hi."}], **FEW}),
    "completions": ("/v1/completions", {"prompt": STORY, "max_tokens": 4, "logprobs": 2}),
    "several prompts": ("/v1/completions", {"prompt": [STORY, "1, 2,"], "max_tokens": 4}),
    "streamed completions": ("/v1/completions", {"prompt": STORY, "stream": True, **FEW}),
    "responses without v1": ("/responses", {"input": "Hi", "max_output_tokens": 4}),
    "messages": ("/v1/messages", {"messages": ASK, "max_tokens": 4}),
    "count_tokens": ("/v1/messages/count_tokens", {"messages": ASK}),
    "completion": ("/completion", {"prompt": STORY, "n_probs": 2, "return_tokens": True, **FEW}),
    "completion by its other path": ("/completions", {"prompt": STORY, **FEW}),
    "streamed completion": ("/completion", {"prompt": STORY, "stream": True, **FEW}),
    "several completions": ("/completion", {"prompt": [STORY, [1, 2, 3]], **FEW}),
    "prefill alone": ("/completion", {"prompt": STORY, "n_predict": 0}),
    "json_schema": ("/completion", {"prompt": STORY, "json_schema": SCHEMA, **FEW}),
    "biases as pairs": ("/completion", {"prompt": STORY, "logit_bias": [[9, False]], **FEW}),
    "some fields": (
        "/completion",
        {"prompt": STORY, "response_fields": ["content", "timings/prompt_n"], **FEW},
    ),
    "infill": ("/infill", {**CODE, "input_extra": [{"filename": "a.py", "text": "x = 1"}], **FEW}),
    "biases by text": ("/completion", {"prompt": STORY, "logit_bias": {" Paris": False}, **FEW}),
    "progress": ("/completion", {"prompt": STORY, "stream": True, "return_progress": True, **FEW}),
    "post_sampling_probs": (
        "/completion",
        {"prompt": STORY, "n_probs": 2, "post_sampling_probs": True, **FEW},
    ),
    "grammar": ("/completion", {"prompt": STORY, "grammar": 'root ::= " Rome"', **FEW}),
    "input_tokens": (f"{CHAT}/input_tokens", {"messages": ASK}),
    "a response's input_tokens": ("/v1/responses/input_tokens", {"input": "Hi"}),
    "slots": ("/slots", None),
    "DRY, XTC and typical": (
        CHAT,
        {"messages": ASK, "temperature": 1, **DRY, **XTC, **TYPICAL, **FEW},
    ),
    "n chats": (CHAT, {"messages": ASK, "n": 2, **FEW}),
    "n streamed chats": (CHAT, {"messages": ASK, "n": 2, "stream": True, **FEW}),
    "n completions": ("/v1/completions", {"prompt": [STORY, "1, 2,"], "n": 2, **FEW}),
    "n_cmpl": ("/completion", {"prompt": STORY, "n_cmpl": 2, **FEW}),
    "n_cmpl streamed": ("/completion", {"prompt": STORY, "n_cmpl": 2, "stream": True, **FEW}),
    "n of none": (CHAT, {"messages": ASK, "n": 0}),
    "no messages": (CHAT, {}),
    "no prompt": ("/completion", {}),
    "too long": ("/completion", {"prompt": [9] * 5000}),
    "no such token": ("/completion", {"prompt": [10**6]}),
    "no such route": ("/v1/nothing", {}),
}

# What llama-server's replies have and Evener's lack, by the end of its path.
_MODELS = "models aliases tags architecture meta/ftype meta/n_params meta/size meta/vocab_type"
_PROPS = """chat_template_caps cors_proxy_enabled endpoint_metrics endpoint_props endpoint_slots
    media_marker model_ftype ui ui_settings"""
_COMPLETION = "has_new_line id_slot prompt"
_SLOTS = "id_task []/params next_token/[]/has_new_line next_token/[]/n_remain"
_ERRORS = "error/code error/n_ctx error/n_prompt_tokens"  # our code is a string, as OpenAI's is
LEFT_OUT = set(f"{_MODELS} {_PROPS} {_COMPLETION} {_SLOTS} {_ERRORS}".split())
# Each server lists the sampling settings that it has.
OWN_KEYS = {"generation_settings", "params"}


@pytest.fixture(scope="module")
def servers():
    """llama-server's client, and then Evener's."""
    model, shared = granite_gguf(), ("--alias", "granite", "--threads", 2, "--temperature", 0)
    with (
        llama_server(llama_program("llama-server"), model, *shared, "-c", 4096, "-np", 2) as peer,
        serve(model, *shared, "--context", "2k", "--slots", 2, "--cpu-workers", 1) as ours,
        httpx.Client(base_url=peer.url, timeout=300) as to_peer,
        httpx.Client(base_url=ours.url, timeout=300) as to_ours,
    ):
        yield to_peer, to_ours


def send(client, path, body):
    """With no content type, as scripts often do. Returns the status and the reply."""
    response = client.get(path) if body is None else client.post(path, content=json.dumps(body))
    if "event-stream" not in response.headers["content-type"]:
        return response.status_code, response.json()
    events = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return response.status_code, [each if each == "[DONE]" else json.loads(each) for each in events]


def shape(value, path=()):
    """The path and the JSON type of everything in `value`, but for what is null or left out."""
    if value is None or any("/".join(path[at:]) in LEFT_OUT for at in range(len(path))):
        return set()
    kind = "number" if type(value) in (int, float) else type(value).__name__
    inner = value.items() if isinstance(value, dict) and not OWN_KEYS & set(path) else ()
    inner = [("[]", item) for item in value] if isinstance(value, list) else inner
    return {("/".join(path), kind)}.union(*(shape(item, (*path, key)) for key, item in inner))


@pytest.mark.parametrize("name", REQUESTS)
def test_a_request_gets_the_peers_status_and_fields(servers, name):
    (peer_status, peer_reply), (status, reply) = (send(each, *REQUESTS[name]) for each in servers)
    assert status == peer_status, (reply, peer_reply)
    assert sorted(shape(peer_reply) - shape(reply)) == []


TEXT = "<|start_of_role|>Grüße, 語😀!\n  x<|end_of_text|>"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"content": TEXT}),
        ("/tokenize", {"content": TEXT, "add_special": True, "with_pieces": True}),
        ("/tokenize", {"content": TEXT, "parse_special": False}),
        ("/tokenize", {}),
        ("/detokenize", {"tokens": [49152, 8279, 5788, 0]}),
        ("/apply-template", {"messages": [{"role": "system", "content": "Be brief."}, *ASK]}),
        (
            "/apply-template",
            {
                "messages": [{"role": "system", "content": "a"}, *ASK],
                "add_generation_prompt": False,
            },
        ),
    ],
)
def test_tokens_and_prompts_are_the_peers(servers, path, body):
    theirs, ours = (send(each, path, body) for each in servers)
    assert ours == theirs and ours[0] == 200


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/completion", {"prompt": STORY}),
        ("/completion", {"prompt": "1, 2, 3, 4,", "stop": ["6"]}),
        ("/completion", {"prompt": STORY, "logit_bias": [[" the", 100]]}),
        ("/completion", {"prompt": LOOP, **DRY}),
        ("/completion", {"prompt": LOOP, **DRY, "dry_sequence_breakers": ["sh, r", " blue"]}),
        ("/completion", {"prompt": "1, 2, 3, 4,", "grammar": 'root ::= (" " [0-9]){40}'}),
    ],
)
def test_greedy_text_and_its_counts_are_the_peers(servers, path, body):
    fields = ["content", "stop_type", "stopping_word", "tokens_predicted"]
    fields += ["timings/cache_n", "timings/predicted_n"]
    body = body | {"n_predict": 6, "cache_prompt": False, "response_fields": fields}
    theirs, ours = (send(each, path, body) for each in servers)
    assert ours == theirs and ours[1]["content"]


@pytest.mark.parametrize("settings", [XTC, TYPICAL], ids=["XTC", "typical"])
def test_a_sampler_leaves_the_peers_tokens(servers, settings):
    """The third and fourth tokens nearly tie, and llama-server's own cache can swap them."""
    body = {"prompt": STORY, "temperature": 1, "top_k": 2, "top_p": 1, "min_p": 0, "n_predict": 1}
    body |= {"n_probs": 3, "post_sampling_probs": True}

    def left(client, more):
        (first,) = client.post("/completion", json=body | more).json()["completion_probabilities"]
        return {each["id"] for each in first["top_probs"]}

    theirs, ours = (left(each, settings) for each in servers)
    assert ours == theirs != left(servers[1], {})


def test_n_replies_are_numbered_and_counted_as_the_peers(servers):
    body = {"messages": ASK, "n": 2, "max_tokens": 1}
    theirs, ours = (each.post(CHAT, json=body).json() for each in servers)
    assert [x["index"] for x in ours["choices"]] == [x["index"] for x in theirs["choices"]]
    for count in ("prompt_tokens", "completion_tokens"):
        assert ours["usage"][count] == theirs["usage"][count]


def test_a_completion_ends_at_the_peers_indentation(servers):
    """llama-server may notice a token later, so the counts of tokens are not compared."""
    body = {"prompt": "def one():\n    return 1", "n_indent": 4, "n_predict": 20}
    body["response_fields"] = ["content", "stop_type"]
    theirs, ours = (send(each, "/completion", body) for each in servers)
    assert ours == theirs


def test_infill_continues_the_prompt_that_the_peer_builds(servers):
    """llama-server also puts the end of a repository's header before it."""
    peer, ours = servers
    built = peer.post("/infill", json=CODE | FEW).json()["prompt"]
    built = built[built.index("<fim_prefix>") :]
    expected = peer.post("/completion", json={"prompt": built} | FEW).json()
    reply = ours.post("/infill", json=CODE | FEW).json()
    for field in ("content", "tokens_evaluated"):
        assert reply[field] == expected[field]
