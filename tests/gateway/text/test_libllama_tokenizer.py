"""A GGUF whose pre-tokenizer Evener has no pattern for."""

import random

import pytest
from tokenizers import pre_tokenizers

from evener.checkpoint.libllama import MAX_PART_CHARACTERS
from evener.errors import InputError
from gateway.text.control_tokens import ControlTokenGuard
from gateway.text.tokenizer import encode, tokenizer_from_gguf

MERGES = ["1 2", "12 3", "123 4", "a b", "Ġ ab"]
TOKENS = [
    *("<|end|>", "<think>"),
    *sorted(pre_tokenizers.ByteLevel.alphabet()),
    *(merge.replace(" ", "") for merge in MERGES),
]


def tokenizer_with(pre, tokens=TOKENS):
    metadata = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": MERGES}
    metadata["token_type"] = [3, 4]
    return tokenizer_from_gguf({f"tokenizer.ggml.{k}": v for k, v in metadata.items()}, "mine")


def test_words_end_where_its_own_pattern_says():
    ids = encode(tokenizer_with("dbrx"), "1234<|end|> ab")  # it takes three digits at a time
    assert [TOKENS[id] for id in ids] == ["123", "4", "<|end|>", "Ġab"]


def test_it_agrees_with_our_pattern_for_the_same_words_however_long_the_text():
    ours, theirs = tokenizer_with("chatglm-bpe"), tokenizer_with("dbrx")
    words = ["ab", " ab", " ", "\n", "12341", "é", "😀", "\0"]
    text = "".join(random.Random(0).choices(words, k=5 * MAX_PART_CHARACTERS))
    assert encode(theirs, text) == encode(ours, text)
    rendered, offsets = f"<|end|>1234 ab<think>{text[:99]}", [0, 7, 11, 14, 21]
    guards = (ControlTokenGuard(each, "<think>") for each in (ours, theirs))
    expected, found = (guard.encode_with_positions(rendered, offsets) for guard in guards)
    assert found == expected


def test_control_tokens_in_a_clients_text_stay_text():
    guard = ControlTokenGuard(tokenizer_with("dbrx"), "<think>")
    ids = guard.encode("<think>" + guard.hide("<think><|end|>"))
    assert "".join(TOKENS[id] for id in ids[1:]) == "<think><|end|>"
    assert ids[0] == 1 and min(ids[1:]) > 1


@pytest.mark.parametrize(("pre", "unit"), [("falcon", "a"), ("bloom", "a"), ("exaone-moe", "a ")])
def test_one_endless_word_does_not_end_the_process(pre, unit):
    tokenizer, text = tokenizer_with(pre), unit * (60_000 // len(unit))
    assert tokenizer.decode(encode(tokenizer, text)) == text


def test_one_that_libllama_cannot_stand_in_for_is_refused():
    with pytest.raises(InputError, match="mine needs the pre-tokenizer 'unheard-of'"):
        tokenizer_with("unheard-of")
    with pytest.raises(InputError, match="not byte-level"):
        tokenizer_with("sarvam-moe", ["a", "▁"])
