"""A tiny Qwen3.5 from safetensors, served over two stages with drafts, against transformers."""

import httpx
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from testbed.pictures import noise, openai_part, saved
from testbed.servers import serve
from testbed.vision import GEMMA_TOKENS

EXACT = "--quantize", "none", "--kv", "f32"
SPLIT = "--devices", "cpu0,cpu1", "--layer-split", 1
REPLY_TOKENS = 12
# Neither libmtmd nor transformers resizes these.
QWEN_IMAGES = noise((224, 96), seed=1), noise((128, 288), seed=2)
GEMMA_IMAGES = noise((480, 336), seed=1), noise((336, 480), seed=2)


@pytest.fixture(scope="module")
def model(tiny_vision):
    return tiny_vision("qwen3_5_moe")


@pytest.fixture(scope="module")
def served(model, converter):
    with serve(model.path, *EXACT, *SPLIT, "--chunk", 16, "--slots", 2, "--spec", 3) as server:
        yield server


@pytest.fixture
def client(served):
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def question(*contents):
    parts = [
        {"type": "text", "text": each} if isinstance(each, str) else openai_part(saved(each))
        for each in contents
    ]
    return {"role": "user", "content": parts}


def ask(client, *messages, max_tokens=REPLY_TOKENS, **others):
    return client.chat.completions.create(
        model="any",
        messages=messages,
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        extra_body={"ignore_eos": True} | others.pop("extra_body", {}),
        **others,
    )


def logprobs(reply):
    return [each.logprob for each in reply.choices[0].logprobs.content]


def encoder_process(served):
    children = psutil.Process(served.process.pid).children(recursive=True)
    (encoder,) = (x for x in children if "worker_svc.vision.child" in x.cmdline())
    return encoder


def assert_reply_is_transformers_own(model, client, images):
    reply = ask(client, question("Compare ", images[0], " with ", images[1], "."))

    tokenizer = Tokenizer.from_file(str(model.path / "tokenizer.json"))
    texts = "<|role|>user\nCompare ", " with ", ".<|end|><|role|>assistant\n"
    before, between, after = (tokenizer.encode(text).ids for text in texts)
    tokens = before + model.tokens(images[0]) + between + model.tokens(images[1]) + after
    assert reply.usage.prompt_tokens == len(tokens)
    expected = []
    for _ in range(REPLY_TOKENS):
        best = model.logits(tokens, images)[-1].log_softmax(-1).max(-1)
        tokens.append(int(best.indices))
        expected.append(float(best.values))
    # The encoder computes in f16.
    assert logprobs(reply) == pytest.approx(expected, abs=0.02)


def test_a_reply_to_two_images_is_transformers_own(model, client):
    assert_reply_is_transformers_own(model, client, QWEN_IMAGES)


@pytest.mark.converter
@pytest.mark.parametrize("family", ["qwen4_exp", "gemma4"])
def test_the_other_families_replies_are_too(tiny_vision, converter, family):
    model = tiny_vision(family)
    images = GEMMA_IMAGES if model.is_gemma else QWEN_IMAGES
    sizes = "--chunk", GEMMA_TOKENS, "--slots", 2
    with (
        serve(model.path, *EXACT, *SPLIT, *sizes) as served,
        openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client,
    ):
        assert_reply_is_transformers_own(model, client, images)


def test_a_next_turn_prefills_only_its_new_tokens_and_needs_no_encoder(served, client):
    messages = [question(noise((256, 256), seed=3), "What is this?")]
    first = ask(client, *messages)
    messages += [{"role": "assistant", "content": "Noise."}, question("Are you sure?")]
    encoder = encoder_process(served)
    encoder.suspend()
    try:
        second = ask(client, *messages, timeout=60)
        elsewhere = ask(
            client, question("Other words first. ", noise((256, 256), seed=3)), timeout=60
        )
    finally:
        encoder.resume()
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1
    assert elsewhere.usage.prompt_tokens_details.cached_tokens == 0
    fresh = ask(client, *messages, extra_body={"cache_prompt": False})
    assert logprobs(second) == pytest.approx(logprobs(fresh), abs=1e-4)


def test_the_same_words_with_another_image_get_another_answer(client):
    first, second = (ask(client, question(noise((256, 256), x), "What is this?")) for x in (4, 5))
    assert second.usage.prompt_tokens_details.cached_tokens == 0
    assert first.choices[0].message.content != second.choices[0].message.content


def test_penalties_and_dry_pass_over_an_images_tokens(client):
    image = noise((128, 128), seed=6)
    start = {"logit_bias": {"258": 100}}  # the reply repeats what precedes the image
    penalties = {"repetition_penalty": 1.1, "dry_multiplier": 1, "dry_allowed_length": 1}
    reply = ask(
        client, question(image), extra_body=start | penalties | {"dry_sequence_breakers": []}
    )
    assert reply.usage.completion_tokens == REPLY_TOKENS


def test_a_damaged_image_gets_a_400_and_a_killed_encoder_starts_again(served, client):
    image = noise((128, 128), seed=7)
    with pytest.raises(openai.BadRequestError, match="damaged"):
        ask(client, {"role": "user", "content": [openai_part(saved(image)[:-999])]}, stream=True)
    encoder = encoder_process(served)
    encoder.kill()
    psutil.wait_procs([encoder], timeout=0.5)
    assert ask(client, question(image)).usage.completion_tokens == REPLY_TOKENS
    assert not httpx.get(f"{served.url}/v1/status").json()["lost_workers"]


def test_a_move_keeps_a_conversation_with_an_image(served, client):
    message = question(noise((256, 128), seed=8), "What is this?")
    before = ask(client, message)
    httpx.post(
        f"{served.url}/v1/plan/apply", json={"layer_split": "3"}, timeout=120
    ).raise_for_status()
    after = ask(client, message)
    assert after.usage.prompt_tokens_details.cached_tokens == before.usage.prompt_tokens - 1
    assert logprobs(after) == pytest.approx(logprobs(before), abs=1e-4)


def test_a_reply_is_replayed_with_its_image_after_its_worker_is_killed(served, client):
    message = question(noise((256, 128), seed=9), "What is this?")
    expected = ask(client, message, max_tokens=300)
    worker = encoder_process(served).parent()
    found = []
    for chunk in ask(client, message, max_tokens=300, stream=True):
        if chunk.choices[0].logprobs:
            found += logprobs(chunk)
            if worker:
                worker.kill()
                worker = None
    assert found == pytest.approx(logprobs(expected), abs=1e-4)
    assert httpx.get(f"{served.url}/v1/status").json()["lost_workers"]


@pytest.mark.converter
def test_the_disk_cache_keeps_an_image_across_a_restart_unless_its_encoding_changes(
    model, converter
):
    def cached_tokens(*flags):
        with (
            serve(model.path, *EXACT, "--cpu-workers", 1, "--disk-cache-gib", 1, *flags) as served,
            openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as client,
        ):
            usage = ask(client, question(noise((640, 512), seed=10), "What is this?")).usage
        return usage.prompt_tokens_details.cached_tokens

    assert cached_tokens() == 0
    assert cached_tokens() > 20 * 16
    assert cached_tokens("--image-max-tokens", 300) == 0
