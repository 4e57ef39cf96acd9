import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from evener.checkpoint.hf import read_json
from evener.checkpoint.locate import locate
from evener.errors import InputError
from gateway.text.chat_template import ChatTemplate
from gateway.text.codec import Codec
from gateway.text.detokenizer import Detokenizer, TokenBytes
from gateway.text.grammar import GrammarCompiler
from gateway.text.output_parser import OutputParser
from gateway.text.reply import Syntax
from gateway.text.tokenizer import tokenizer_from_gguf
from testbed.fakes.scripted import allowed_tokens
from testbed.models.tiny import byte_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALPHABET = "ab \né你😀"
_PIECES = ["<unk>", "<s>", "▁", "a", "b", "ab", "▁a", "▁ab", "▁▁"]
SENTENCE_PIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _PIECES + [f"<0x{byte:02X}>" for byte in range(256)],
    "tokenizer.ggml.scores": [0, 0, -9, -9, -9, -1, -2, -3, -8] + [0] * 256,
    "tokenizer.ggml.token_type": [2, 3] + [1] * 7 + [6] * 256,
}


@pytest.fixture(scope="module")
def smol():
    return Tokenizer.from_file(str(locate(SMOL, weights=False) / "tokenizer.json"))


@pytest.fixture(scope="module", params=["bytes", "sentence-piece", "smol"])
def tokenizer(request, smol):
    if request.param == "sentence-piece":
        return tokenizer_from_gguf(SENTENCE_PIECE, "test")
    return smol if request.param == "smol" else byte_tokenizer()


def streamed(tokenizer, tokens, stop=(), before=()):
    parser = OutputParser(tokenizer, Syntax(stop), before)
    deltas = []
    for token in tokens:
        deltas += parser.push(token)
        if parser.text.stopped:
            break
    return "".join(delta.text for delta in deltas + parser.close())


@given(
    text=st.text(ALPHABET, max_size=30), stop=st.lists(st.text(ALPHABET, max_size=3), max_size=3)
)
def test_streamed_text_ends_at_the_first_stop_string_wherever_tokens_cut(tokenizer, text, stop):
    expected = text
    for end in range(len(text) + 1):
        if hits := [len(each) for each in stop if each and text[:end].endswith(each)]:
            expected = text[: end - max(hits)]
            break
    assert streamed(tokenizer, tokenizer.encode(text).ids, stop) == expected


@given(tokens=st.lists(st.integers(0, 257), max_size=30))
def test_bytes_that_are_not_text_stream_as_they_decode(tokens):
    tokenizer = byte_tokenizer()
    assert streamed(tokenizer, tokens) == tokenizer.decode(tokens)


def test_a_stray_byte_after_a_character_of_byte_tokens_does_not_end_the_reply():
    tokenizer = tokenizer_from_gguf(SENTENCE_PIECE, "test")
    tokens = map(tokenizer.token_to_id, ["<0xC3>", "<0xA9>", "<0xFF>", "a"])
    assert streamed(tokenizer, tokens) == "é\ufffda"


def test_a_run_of_bytes_that_begin_no_character_is_not_held_back():
    tokenizer = tokenizer_from_gguf(SENTENCE_PIECE, "test")
    detokenizer = Detokenizer(tokenizer)
    assert [detokenizer.push(tokenizer.token_to_id("<0x80>")) for _ in range(3)] == ["\ufffd"] * 3


def test_each_token_of_a_real_vocabulary_has_the_bytes_that_the_tokenizer_decodes(smol):
    token_bytes = TokenBytes(smol)
    for token in range(smol.get_vocab_size() + 1):  # the last only pads the vocabulary
        text = token_bytes(token).decode(errors="replace")
        assert text == smol.decode([token], skip_special_tokens=False)


@pytest.mark.parametrize(
    ("decoder", "pieces"),
    [
        (decoders.Metaspace(), ["▁a", "b", "▁é"]),
        (decoders.WordPiece(), ["a", "##b", "é"]),
        (None, ["a", "b", "é"]),
    ],
)
def test_a_vocabulary_without_byte_tokens_streams_as_it_decodes(decoder, pieces):
    tokenizer = Tokenizer(models.WordLevel({piece: id for id, piece in enumerate(pieces)}, "a"))
    tokenizer.decoder = decoder
    assert streamed(tokenizer, [0, 1, 2]) == tokenizer.decode([0, 1, 2])


def test_a_completion_keeps_the_space_that_follows_its_prompt():
    tokenizer = tokenizer_from_gguf(SENTENCE_PIECE, "test")
    first, second = tokenizer.encode("a ab").ids
    assert streamed(tokenizer, [second], before=[first]) == " ab"


@pytest.mark.parametrize("cut", [2, 3, 4])
def test_a_completion_finishes_the_character_that_its_prompt_ends_in(cut):
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("a😀b", add_special_tokens=False).ids
    assert streamed(tokenizer, tokens[cut:], before=tokens[:cut]) == "😀b"


def test_a_schema_is_enforced_over_any_kind_of_vocabulary(tokenizer):
    codec = Codec(tokenizer, ChatTemplate(None, {}), [1], {})
    grammars, output = GrammarCompiler(codec, tokenizer.get_vocab_size()), []
    constraint = grammars.compile(Syntax(schema={"const": "ab é"}), lambda nbytes: None).constraint
    while (token := allowed_tokens(constraint.mask(output))[-1]) != 1:
        output.append(token)
    assert b"".join(map(TokenBytes(tokenizer), output)).decode() == '"ab é"'


def test_sentence_piece_merges_the_best_scoring_pair_first():
    tokenizer = tokenizer_from_gguf(SENTENCE_PIECE, "test")
    assert tokenizer.encode("ab aab é").tokens == ["▁ab", "▁a", "ab", "▁", "<0xC3>", "<0xA9>"]


@pytest.fixture(scope="module")
def smol_from_gguf(smol):
    model, vocabulary = read_json(locate(SMOL, weights=False) / "tokenizer.json"), smol.get_vocab()
    metadata = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.merges": model["model"]["merges"],
        "tokenizer.ggml.token_type": [3] * len(model["added_tokens"]),
    }
    return tokenizer_from_gguf(metadata, SMOL)


@given(parts=st.lists(st.text() | st.sampled_from(["<|im_end|>", " 12345", "it's  the\n\n end"])))
def test_a_tokenizer_built_from_gguf_metadata_matches_the_original(smol, smol_from_gguf, parts):
    text = "".join(parts)
    assert smol_from_gguf.encode(text).ids == smol.encode(text).ids


def test_a_byte_level_vocabulary_that_names_no_pre_tokenizer_is_refused():
    metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": ["a", "b"]}
    with pytest.raises(InputError, match=r"old has no tokenizer\.ggml\.pre"):
        tokenizer_from_gguf(metadata, "old")
