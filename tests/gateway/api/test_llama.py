"""llama-server's routes, and the defaults that its flags set. `make test-peer` runs beside it."""

import json
import math

import httpx
import openai
import pytest
import structlog
from anyio.from_thread import start_blocking_portal

from evener.pipeline.step import ALL_TOKENS, Breaker
from evener_cli.flags.requests import RequestFlags
from gateway.api import middleware, other_fields
from gateway.engine import generation
from testbed.fakes.dialects import QWEN_JSON
from testbed.fakes.scripted import scripted_gateway
from testbed.waiting import eventually
from tests.gateway.api.conftest import KEY

ASK = {"role": "user", "content": "Hi"}
FIM = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>", "<|repo_name|>"
TEMPLATE = "{{ greeting }}" + QWEN_JSON.template


@pytest.fixture(scope="module")
def coder(tmp_path_factory, stack):
    folder, tokenizer = tmp_path_factory.mktemp("coder"), QWEN_JSON.tokenizer()
    model = QWEN_JSON.write(folder / "model", top_k=20, top_p=0.8, suppress_tokens=[280, 999])
    tokenizer.add_special_tokens(list(FIM))
    tokenizer.save(f"{model}/tokenizer.json")
    (folder / "own.jinja").write_text(TEMPLATE)
    flags = RequestFlags(
        alias="coder, gpt-4",
        temperature=0.25,
        top_k=7,
        repeat_last_n=64,
        dry_penalty_last_n=-1,
        dry_sequence_breakers='["a"]',
        seed=3,
        max_tokens=40,
        reasoning_budget=5,
        chat_template_file=folder / "own.jinja",
        chat_template_kwargs='{"greeting": "Ahoy", "enable_thinking": false}',
    )
    settings = {"aliases": flags.aliases(), "defaults": flags.defaults()}
    gateway = scripted_gateway(model, tokenizer, context=256, **settings)
    portal = stack.enter_context(start_blocking_portal())
    return stack.enter_context(portal.wrap_async_context_manager(gateway))


@pytest.fixture
def worker(coder):
    coder.say("one, two")
    return coder


def post(http, path, **body):
    return http.post(path, json=body).raise_for_status().json()


def events(http, path, **body):
    lines = http.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_a_flag_overrides_the_model_and_a_request_overrides_the_flag(http, worker):
    worker.say("x" * 99)
    assert post(http, "/completion", prompt="a", n_predict=-1, seed=-1)["tokens_predicted"] == 40
    sampling = worker.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.25, 7, 0.8)
    assert (sampling.seed, sampling.repeat_last_n) == (3, 64)
    own = {"temperature": 0, "top_k": 0, "seed": 0, "repeat_last_n": 0, "top_n_sigma": 1.5}
    assert post(http, "/completion", prompt="a", max_tokens=50, **own)["tokens_predicted"] == 50
    assert {name: getattr(worker.sampling, name) for name in own} == own


def test_the_template_and_its_variables_are_the_flags_unless_a_request_differs(http, worker):
    def prompt(**body):
        post(http, "/chat/completions", messages=[ASK], **body)
        assert post(http, "/apply-template", messages=[ASK], **body)["prompt"] == worker.prompt
        return worker.prompt

    assert prompt().startswith("Ahoy") and prompt().endswith("</think>\n\n")
    assert prompt(chat_template_kwargs={"greeting": "Hello"}).startswith("Hello")
    assert prompt(reasoning_effort="low").endswith("assistant\n")
    assert prompt(reasoning_effort="low", reasoning_budget=0).endswith("</think>\n\n")


def test_the_flags_reasoning_budget_holds_unless_a_request_has_its_own(http, worker):
    worker.say("<think>" + "abcdefghij" * 3)
    for own, thought in ((-1, "abcde"), (8, "abcdefgh")):
        body = {"messages": [ASK], "enable_thinking": True, "thinking_budget_tokens": own}
        (choice,) = post(http, "/v1/chat/completions", **body)["choices"]
        assert choice["message"]["reasoning_content"] == thought


def test_the_model_goes_by_its_aliases_and_tells_its_context(http):
    first, second = http.get("/models").json()["data"]
    assert (first["id"], second["id"]) == ("coder", "gpt-4")
    assert first["meta"]["n_ctx"] == first["max_model_len"] == first["context_length"] == 256
    assert post(http, "/v1/messages", messages=[ASK])["model"] == "coder"
    props = http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], props["total_slots"], props["chat_template"]) == (256, 2, TEMPLATE)
    assert (settings["params"]["top_k"], settings["params"]["n_predict"]) == (7, 40)
    assert http.get("/v1/health").json() == {"status": "ok"}


def test_text_survives_tokenising_and_a_control_token_is_one_only_on_request(http):
    text = "é<|role|>"
    pieces = post(http, "/tokenize", content=text, with_pieces=True)["tokens"]
    assert [each["piece"] for each in pieces] == [[0xC3], [0xA9], "<|role|>"]
    spelt = post(http, "/tokenize", content=text, parse_special=False)["tokens"]
    assert len(spelt) == len(text.encode())
    for tokens in ([each["id"] for each in pieces], spelt):
        assert post(http, "/detokenize", tokens=tokens) == {"content": text}
    assert "token 999" in http.post("/detokenize", json={"tokens": [999]}).text


def test_infill_and_a_suffix_give_the_same_prompt_and_end_at_the_next_file(http, client, worker):
    worker.say("1 + <|file_sep|>more")
    reply = post(http, "/infill", input_prefix="x ", prompt="= ", input_suffix="2 # <|role|>")
    assert (reply["content"], reply["stop_type"]) == ("1 + ", "eos")
    assert worker.prompt == "<|fim_prefix|>x = <|fim_suffix|>2 # <|role|><|fim_middle|>"
    tokens = worker.prompt_tokens
    assert worker.tokenizer.token_to_id("<|role|>") not in tokens
    reply = client.completions.create(model="any", prompt="x = ", suffix="2 # <|role|>")
    assert (reply.choices[0].text, worker.prompt_tokens) == ("1 + ", tokens)


def test_infill_keeps_the_last_of_the_other_files_that_fit(http, worker):
    files = [{"filename": name, "text": name * 80} for name in "abc"]
    post(http, "/infill", input_prefix="p", input_suffix="s", input_extra=files)
    names = [part.partition("\n")[0] for part in worker.prompt.split("<|file_sep|>")]
    assert names == ["<|repo_name|>project", "b", "c", "file"]


def test_a_streamed_completion_adds_up_to_the_whole_one(http, worker):
    body = {"prompt": "Count", "stop": ["w"], "n_probs": 1, "return_tokens": True}
    whole, parts = post(http, "/completion", **body), events(http, "/completion", **body)
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == ("one, t", "word", "w")
    assert "".join(part["content"] for part in parts) == whole["content"]
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert [each["id"] for each in whole["completion_probabilities"]] == worker.script[:6]
    assert [part["stop"] for part in parts] == [False] * (len(parts) - 1) + [True]


def test_a_prompt_can_be_prefilled_alone_and_its_reuse_declined(http):
    def counts(**body):
        fields = ["timings/cache_n", "timings/prompt_n", "timings/predicted_n"]
        reply = post(http, "/completion", prompt="0123456789", response_fields=fields, **body)
        return list(reply.values())

    assert counts(n_predict=0) == [0, 10, 0]
    assert counts(n_predict=2) == [9, 1, 2]
    assert counts(n_predict=2, cache_prompt=False) == [0, 10, 2]


def test_each_of_several_prompts_gets_its_choice(client, http):
    request = {"model": "any", "prompt": ["a", "bcd", "e" * 253]}
    whole = client.completions.create(**request)
    expected = [(0, "one, two", "stop"), (1, "one, two", "stop"), (2, "one", "length")]
    assert [(c.index, c.text, c.finish_reason) for c in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (257, 21)
    chunks = events(http, "/v1/completions", **request)
    for index, text, reason in expected:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert ("".join(c["text"] for c in own), own[-1]["finish_reason"]) == (text, reason)
    assert chunks[-1]["timings"]["predicted_n"] == 21
    replies = post(http, "/completion", prompt=["a", [5, 6]])
    assert [(each["index"], each["tokens_evaluated"]) for each in replies] == [(0, 1), (1, 2)]


def test_one_bad_prompt_of_several_leaves_none_running(http, worker):
    worker.may_go.clear()
    try:
        assert http.post("/v1/completions", json={"prompt": ["a", "b" * 999]}).status_code == 400
        assert {slot["state"] for slot in http.get("/v1/status").json()["slots"]} == {"free"}
    finally:
        worker.may_go.set()


def test_openais_client_needs_no_v1_and_a_script_keeps_its_completions(connect, http, worker):
    bare = connect(openai.OpenAI, worker.url)
    assert bare.completions.create(model="any", prompt="a").choices[0].text == "one, two"
    assert bare.responses.create(model="any", input="a").output_text == "one, two"
    assert post(http, "/completions", prompt="a")["content"] == "one, two"


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain"])
def test_a_body_is_json_whatever_its_type_but_not_from_a_foreign_page(worker, kind):
    def status(headers):
        url, headers = (
            f"{worker.url}/completion",
            headers | ({"content-type": kind} if kind else {}),
        )
        return httpx.post(url, content='{"prompt": "a"}', headers=headers).status_code

    assert status({}) == 200
    assert status({"origin": "https://page.example.org"}) == status({"origin": "null"}) == 403


def test_each_request_has_one_line_in_the_log_with_none_of_its_text(http, monkeypatch):
    captured = structlog.testing.LogCapture()
    log = structlog.wrap_logger(
        None,
        [structlog.contextvars.merge_contextvars, captured],
        structlog.make_filtering_bound_logger(20),
    )
    for module in (other_fields, middleware, generation):
        monkeypatch.setattr(module, "log", log)
    for _ in range(2):
        post(http, "/completion", prompt="Secret", stop=",", n_keep=2, user="Secret", Secret=1)
    post(http, "/tokenize", content="Secret")
    http.post("/completion", json={"prompt": "a", "top_p": "Secret"})
    http.get("/v1/status")
    lines = [(line["event"], line["route"], line.get("status")) for line in captured.entries]
    assert lines == [
        ("a request has fields that Evener ignores", "POST /completion", None),
        *[("request finished", "POST /completion", None)] * 2,
        ("request answered", "POST /tokenize", 200),
        ("request refused", "POST /completion", 400),
    ]
    assert captured.entries[0]["names"] == "n_keep"
    assert "Secret" not in str(captured.entries)


@pytest.mark.parametrize(
    "field",
    [{"lora": [{"id": 0, "scale": 1}]}, {"best_of": 2}, {"regex": "a+"}, {"options": {"top_k": 1}}],
    ids=str,
)
def test_a_field_that_would_change_the_reply_is_refused_by_name_in_every_api(http, field):
    for path, body in {
        "/completion": {"prompt": "a"},
        "/v1/chat/completions": {"messages": [ASK]},
        "/v1/responses": {"input": "a"},
        "/v1/messages": {"messages": [ASK]},
    }.items():
        refusal = http.post(path, json=body | field)
        assert refusal.status_code == 400 and f"'{next(iter(field))}'" in refusal.text
        post(http, path, **body, lora=[], n_cmpl=1)


def test_a_sampler_that_the_request_leaves_out_is_off(http, worker):
    for samplers in (["top-k", "infill"], "ki"):
        post(http, "/completion", prompt="a", samplers=samplers, repeat_penalty=1.5)
        used = worker.sampling
        assert (used.top_k, used.top_p, used.temperature, used.repeat_last_n) == (7, 1, 1, 0)


def test_dry_xtc_and_typical_reach_the_worker_with_their_breakers_as_tokens(http, worker):
    own = {"typical_p": 0.5, "xtc_probability": 0.25, "xtc_threshold": 0.2, "dry_multiplier": 0.8}
    own |= {"dry_base": 2, "dry_allowed_length": 3, "dry_penalty_last_n": 99}
    reply = post(http, "/completion", prompt="a", dry_sequence_breakers=["\t\n"], **own)
    assert {name: getattr(worker.sampling, name) for name in own} == own
    assert reply["generation_settings"].items() >= own.items()
    tab, newline = worker.tokenizer.encode("\t\n").ids
    assert Breaker(tab.to_bytes(4, "little"), (newline,)) in worker.sampling.dry_breakers

    post(http, "/completion", prompt="a", dry_multiplier=1, dry_base=0)
    (breaker,) = worker.sampling.dry_breakers
    assert worker.tokenizer.token_to_id("a") in memoryview(breaker.heads).cast("I")
    assert (worker.sampling.dry_base, worker.sampling.dry_penalty_last_n) == (1.75, ALL_TOKENS)

    post(http, "/completion", prompt="a", samplers="k", **own)
    used = worker.sampling
    assert (used.typical_p, used.xtc_probability, used.dry_multiplier) == (1, 0, 0)


def test_n_replies_to_each_prompt_have_their_own_seeds_and_count_the_prompt_once(http, worker):
    replies = post(http, "/completion", prompt=["a", "bc"], n_cmpl=2, seed=10)
    assert [
        (x["index"], x["tokens_evaluated"], x["generation_settings"]["seed"]) for x in replies
    ] == [(0, 1, 10), (1, 1, 11), (2, 2, 10), (3, 2, 11)]
    streamed = events(http, "/infill", input_prefix="a", input_suffix="b", n=2)
    assert [each["index"] for each in streamed if each["stop"]] == [0, 1]
    reply = post(http, "/v1/completions", prompt=["a", "bc"], n=3, max_tokens=2)
    assert [choice["index"] for choice in reply["choices"]] == [*range(6)]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 12)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "a", "n": 2}),
        ("/v1/messages", {"messages": [ASK], "n": 2}),
        ("/completion", {"prompt": "a", "n": 0}),
        ("/completion", {"prompt": "a", "n": 1000}),
        ("/completion", {"prompt": "a", "n": 10**12}),
    ],
)
def test_an_n_that_a_route_or_the_queue_cannot_take_is_refused(http, worker, path, body):
    assert http.post(path, json=body).status_code == 400


def test_biases_go_by_id_or_by_text_and_never_lift_the_models_own_bans(http, worker):
    a, b = worker.tokenizer.encode("ab").ids
    for biases in ({"ab": 2, str(a): 1, "9": False, "280": 5}, [["ab", 2], [a, 1], [9, False]]):
        reply = http.post("/completion", json={"prompt": "a", "logit_bias": biases})
        assert dict(worker.sampling.logit_bias) == {a: 3, b: 2, 9: -math.inf, 280: -math.inf}
        assert "Infinity" not in reply.text
    assert http.post("/completion", json={"prompt": "a", "logit_bias": {a: -101}}).is_client_error


def test_an_editors_limits_end_a_completion_at_a_line(http, worker):
    worker.say("a\n    b\n  c\nd")
    for limits, content in (
        ({"n_indent": 4}, "a\n    b\n  "),
        ({"n_indent": 2}, "a\n    b\n  c\n"),
        ({"t_max_predict_ms": 1e-6}, "a\n"),
    ):
        reply = post(http, "/infill", input_prefix="", input_suffix="", **limits)
        assert (reply["content"], reply["stop_type"]) == (content, "limit")


def test_each_streamed_piece_has_its_own_tokens_however_far_the_reader_lags(http, worker):
    worker.say("abcé" * 8)
    _, *parts = events(http, "/completion", prompt=["a", "b"])
    for part in parts:
        assert worker.tokenizer.decode(part["tokens"]) == part["content"]
    assert parts[-1]["generation_settings"]["n_predict"] == 40


def test_echo_starts_the_reply_with_the_text_that_it_continues(client, http, worker):
    for prompt in ("Say ", worker.tokenizer.encode("Say ").ids):
        for limit, text in ((0, "Say "), (3, "Say one")):
            reply = client.completions.create(model="m", prompt=prompt, echo=True, max_tokens=limit)
            assert reply.choices[0].text == text
    begun = {"messages": [ASK, {"role": "assistant", "content": "Say "}], "echo": True}
    (choice,) = post(http, "/v1/chat/completions", **begun, continue_final_message=True)["choices"]
    assert choice["message"]["content"] == "Say one, two"
    scored = {"prompt": "a", "echo": True, "logprobs": 1}
    assert "'echo' with logprobs" in http.post("/v1/completions", json=scored).text


def test_a_template_can_be_applied_without_opening_a_reply(http):
    reply = post(http, "/apply-template", messages=[ASK], add_generation_prompt=False)
    assert reply == {"prompt": "Ahoy<|role|>user\nHi<|end|>"}


def test_input_tokens_counts_the_prompt_that_a_request_would_have(client, http, worker):
    used = client.responses.create(model="m", input="Hi").usage.input_tokens
    assert client.responses.input_tokens.count(model="m", input="Hi").input_tokens == used
    assert post(http, "/v1/chat/completions/input_tokens", messages=[ASK])["input_tokens"] == used


@pytest.mark.parametrize("path", ["/completion", "/v1/completions", "/v1/chat/completions"])
def test_a_stream_tells_its_prefills_progress_and_the_slots_show_it(http, worker, path):
    body = {"messages": [ASK]} if "chat" in path else {"prompt": "0123"}
    body |= {"stream": True, "return_progress": True, "cache_prompt": False}
    told = []
    worker.may_go.clear()
    with http.stream("POST", path, json=body) as reply:
        for line in reply.iter_lines():
            if "prompt_progress" in line:
                told.append(json.loads(line[6:])["prompt_progress"])
            if len(told) == 1 and not worker.may_go.is_set():
                slots = http.get("/slots").json()
                worker.may_go.set()
    assert told[0]["processed"] < told[0]["total"] == told[-1]["processed"]
    (busy,) = (slot for slot in slots if slot["is_processing"])
    assert (busy["n_prompt_tokens"], busy["n_ctx"], len(slots)) == (told[0]["total"], 256, 2)


def test_embeddings_are_refused_with_where_to_get_them(client):
    with pytest.raises(openai.NotFoundError, match="another server"):
        client.embeddings.create(model="m", input="a")


def test_a_grammar_holds_a_completion_and_a_chats_answer(http):
    grammar = 'root ::= "yes" | "no"'
    assert post(http, "/completion", prompt="a", grammar=grammar)["content"] in ("yes", "no")
    (choice,) = post(http, "/v1/chat/completions", messages=[ASK], grammar=grammar)["choices"]
    assert choice["message"]["content"] in ("yes", "no")


def test_the_prompt_log_has_the_raw_text_and_is_its_owners_alone(workers, tmp_path):
    (path := tmp_path / "prompts.jsonl").touch(0o644)
    worker = workers(QWEN_JSON, log_prompts=path)
    worker.say("<think>Hm.</think>Hi.")
    headers = {"x-api-key": KEY, "x-request-id": "mine"}
    httpx.post(f"{worker.url}/v1/chat/completions", json={"messages": [ASK]}, headers=headers)
    eventually(lambda: path.read_text().endswith("\n"))
    entry = json.loads(path.read_text())
    assert (entry["request_id"], entry["prompt"]) == ("mine", worker.prompt)
    assert entry["reply"] == "<think>Hm.</think>Hi.<|end|>"
    assert path.stat().st_mode & 0o777 == 0o600


def test_probabilities_after_sampling_come_under_llama_servers_names(http, worker):
    reply = post(http, "/completion", prompt="a", n_probs=2, post_sampling_probs=True)
    first = reply["completion_probabilities"][0]
    assert worker.sampling.post_sampling_probs and "logprob" not in first
    assert [each["prob"] for each in first["top_probs"]] == [math.exp(-0.5), math.exp(-1.5)]
