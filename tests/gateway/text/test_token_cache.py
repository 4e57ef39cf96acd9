"""The token cache gives the tokens of the whole prompt, and does only the work that is new."""

import functools
import random
import tracemalloc

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

from evener.checkpoint.gguf_file import read_header
from evener.checkpoint.locate import locate
from evener.errors import ContextError, InputError
from gateway.text.control_tokens import ControlTokenGuard
from gateway.text.token_cache import TokenCache
from gateway.text.tokenizer import tokenizer_from_gguf
from testbed.fakes.dialects import QWEN_JSON
from testbed.models.hub import GRANITE
from testbed.published import llama_cpp_models

CONTEXT = 2**20
WORDS = [
    *" \n\t<>|[]/",
    "  ",
    "\n\n",
    "\r\n",
    "a",
    "the",
    "'s",
    "2024",
    "e\u0301",
    "你好",
    "😀",
    "▁",
]
VOCABULARIES = ["qwen35", "llama-bpe", "llama-spm", "gemma-4", "phi-3"]


def from_hub(name):
    return Tokenizer.from_file(str(locate(name, weights=False) / "tokenizer.json"))


def from_llama_cpp(name):
    metadata = read_header(llama_cpp_models() / f"ggml-vocab-{name}.gguf").metadata
    return tokenizer_from_gguf(metadata, name)


def with_every_kind_of_added_token(normalizer=None):
    """It also marks the start of its input, as SentencePiece does, and so would show a bad cut."""
    tokenizer = from_hub(GRANITE)
    tokenizer.normalizer = normalizer
    steps = [pre_tokenizers.Metaspace(prepend_scheme="first"), tokenizer.pre_tokenizer]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_special_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<normalized>", normalized=True),
        ]
    )
    return tokenizer


class CountingGuard(ControlTokenGuard):
    characters = 0

    def encode(self, rendered):
        self.characters += len(rendered)
        return super().encode(rendered)


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(functools.partial(from_hub, GRANITE), id="granite"),
        pytest.param(functools.partial(from_hub, "HuggingFaceTB/SmolLM2-135M-Instruct"), id="smol"),
        pytest.param(with_every_kind_of_added_token, id="every-kind"),
        pytest.param(
            functools.partial(with_every_kind_of_added_token, normalizers.Strip()),
            id="every-kind-stripped",
        ),
        *(
            pytest.param(
                functools.partial(from_llama_cpp, name), id=name, marks=pytest.mark.templates
            )
            for name in VOCABULARIES
        ),
    ],
)
def test_a_growing_and_changing_prompt_gets_the_tokens_of_the_whole(make):
    tokenizer = make()
    guard = ControlTokenGuard(tokenizer, "")
    controls = sorted(guard.control_tokens.values())
    added = sorted(token.content for token in tokenizer.get_added_tokens_decoder().values())
    cache = TokenCache(guard, max_bytes=2**16, min_segment_characters=8)
    rng = random.Random(0)
    parts = []
    for _ in range(400):
        del parts[rng.randint(0, len(parts)) if rng.random() < 0.15 else len(parts) :]
        kinds = rng.choices([WORDS, controls, added], [6, 2, 1], k=rng.randint(0, 12))
        parts += map(rng.choice, kinds)
        text = "".join(parts)
        whole = tokenizer.encode(text, add_special_tokens=False)
        offsets = [len("".join(parts[: rng.randint(0, len(parts))])) for _ in range(3)]
        positions = {sum(end <= offset for _, end in whole.offsets) for offset in offsets}
        salt = rng.choice(["", "", "other", None])
        tokens, found = cache.encode(text, offsets, CONTEXT, salt)
        assert (list(tokens), found) == (whole.ids, positions), text


def turns(count, first="first"):
    messages = [first, *(f"{number} " * 1500 for number in range(count))]
    return "".join(f"<|role|>{message}<|end|>" for message in messages)


@pytest.fixture
def work():
    """A function from a prompt and a salt to the characters that one cache tokenises for them."""
    guard = CountingGuard(QWEN_JSON.tokenizer(), "")
    cache = TokenCache(guard)

    def characters(text, salt):
        guard.characters = 0
        cache.encode(text, [], CONTEXT, salt)
        return guard.characters

    return characters


def test_a_turn_tokenises_only_its_new_message_however_long_the_conversation(work):
    assert work(turns(50), "") == len(turns(50))
    assert work(turns(51), "") == len(turns(51)) - len(turns(50)) + len("<|end|>")


def test_nothing_is_reused_across_salts_or_after_a_different_start(work):
    work(turns(5), "a")
    assert work(turns(5), "a") == 0
    for text, salt in (turns(5), "b"), (turns(5), None), (turns(5), ""), (turns(5, "other"), "a"):
        assert work(text, salt) == len(text)
    assert work(turns(5), None) == len(turns(5))


@pytest.mark.parametrize("length", [1, 5000])
def test_the_cache_keeps_to_its_bytes_and_drops_the_least_recently_used(length):
    guard = CountingGuard(QWEN_JSON.tokenizer(), "")
    cache = TokenCache(guard, max_bytes=2**18)
    cache.encode("kept", [], CONTEXT, "")
    tracemalloc.start()
    try:
        for number in range(1000 if length == 1 else 40):
            cache.encode(f"{number}" + "x" * length, [1], CONTEXT, "")
            cache.encode("kept", [], CONTEXT, "")
        held_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held_bytes <= 2**18
    assert guard.characters == len("kept")


def test_a_prompt_of_far_too_many_short_messages_is_refused_before_its_end():
    guard = CountingGuard(QWEN_JSON.tokenizer(), "")
    with pytest.raises(ContextError, match=r"at least 13\d{4} tokens > 4095"):
        TokenCache(guard).encode(turns(500), [], 4096, "")
    assert guard.characters < 2**17


def test_half_of_a_surrogate_pair_is_refused(work):
    with pytest.raises(InputError, match="half of a surrogate pair"):
        work("\ud83d", "")
