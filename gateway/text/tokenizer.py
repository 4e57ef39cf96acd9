"""Build a tokenizer from a GGUF's metadata, and tokenise text within limits."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gguf.constants import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from evener.errors import ContextError, InputError

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN2 = _LLAMA3.replace("{1,3}", "")  # one digit at a time
_QWEN35 = (  # accents count as letters
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[\\u4e00-\\u9fa5\\u3040-\\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
    f"|{_SPACES}",
)


def _cased_word(contraction: str, but: str = "") -> str:
    """Return the pattern of a word that ends where a capital follows a small letter.

    The pattern `contraction` follows the word, and `but` narrows its classes of letters.
    """
    capital = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    small = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    return rf"[^\r\n\p{{L}}\p{{N}}]?(?:{capital}*{small}+|{capital}+{small}*){contraction}"


def _cased(contraction: str, digits: str, after_symbols: str, but: str = "") -> str:
    """Return the whole pattern of a pre-tokenizer that cuts words by their case.

    `contraction` matches a word's endings such as "'ll", and `digits` is the quantifier of a run of
    digits, such as "{1,3}". `after_symbols` lists what, besides newlines, stays with the symbols
    before it. `but` is added to each class of letters to narrow it, as Kimi's leaves out Han.
    """
    symbols = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_symbols}]*"
    return rf"{_cased_word(contraction, but)}|\p{{N}}{digits}|{symbols}|{_SPACES}"


_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = _cased(_CONTRACTION, "{1,3}", "/")
_FLINT = *_DEEPSEEK3[:2], rf"{_cased_word(_CONTRACTION)}| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}"
_KIMI = r"\p{Han}+|" + _cased(_CONTRACTION, "{1,3}", "", but=r"&&[^\p{Han}]")


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]
    takes_whole_words: bool = False  # one that is in the vocabulary is not built by merges
    adds_bos: bool = False


# A GGUF only names the patterns that cut its text before merging. These are llama.cpp's names.
_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "chatglm-bpe": _PreTokenizer((_LLAMA3,)),
        "deepseek-v3 joyai-llm": _PreTokenizer(_DEEPSEEK3),
        "flint": _PreTokenizer(_FLINT),
        "glm4 glm5": _PreTokenizer((_LLAMA3,), takes_whole_words=True),
        "gpt-2": _PreTokenizer((_GPT2,)),
        "gpt-4o minimax-m2": _PreTokenizer((_O200K,)),
        "kimi-k2": _PreTokenizer((_KIMI,)),
        "llama3 llama-v3 llama-bpe falcon3": _PreTokenizer((_LLAMA3,), True, adds_bos=True),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_QWEN2,)),
        "qwen35": _PreTokenizer((_QWEN35,)),
        "refact smollm starcoder": _PreTokenizer((r"\p{N}", _GPT2)),
        "tekken pixtral": _PreTokenizer((_cased("", "", "/"),), True, adds_bos=True),
    }.items()
    for name in names.split()
}
# Among those that are left to libllama.
_OTHERS_THAT_ADD_BOS = "chameleon", "falcon-h1", "lfm2", "midm-2.0", "tekken-num3"

_BYTE_TOKENS = {"Ġ", "Ċ"}  # a space and a newline
_SLICE_CHARACTERS = 2**18


def tokenizer_from_gguf(metadata: Mapping[str, Any], name: str) -> Tokenizer:
    """Build the tokenizer that a GGUF's metadata describes. `name` names the model in errors."""
    kind = metadata.get("tokenizer.ggml.model")
    tokens = metadata.get("tokenizer.ggml.tokens")
    if not tokens:
        raise InputError(f"{name} has no vocabulary in it.")
    ids = {token: index for index, token in enumerate(tokens)}
    if kind == "gpt2":
        tokenizer = _byte_level(metadata, ids, name)
    elif kind == "llama":
        has_prefix = metadata.get("tokenizer.ggml.add_space_prefix", True)
        tokenizer = _sentence_piece(ids, _merges_by_score(metadata, ids), has_prefix)
    elif kind == "gemma4":
        tokenizer = _sentence_piece(ids, _listed_merges(metadata, ids), has_prefix=False)
    else:
        raise InputError(f"{name} has a '{kind}' tokenizer. Evener reads gpt2, llama and gemma4.")
    types = metadata.get("tokenizer.ggml.token_type", ())
    special = (TokenType.CONTROL, TokenType.UNKNOWN)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=token_type in special, normalized=False)
            for token, token_type in zip(tokens, types, strict=False)
            if token_type in (*special, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer


def adds_bos(metadata: Mapping[str, Any]) -> bool:
    """Return whether a GGUF's prompts start with BOS, by llama.cpp's defaults if it is silent."""
    kind = metadata.get("tokenizer.ggml.model")
    if kind == "gemma4":  # it needs one, though its first GGUFs say otherwise
        return True
    pre_name = _pre_tokenizer_name(metadata)
    pre = _PRE_TOKENIZERS.get(pre_name)
    by_default = kind == "llama" or (pre.adds_bos if pre else pre_name in _OTHERS_THAT_ADD_BOS)
    return bool(metadata.get("tokenizer.ggml.add_bos_token", by_default))


def _pre_tokenizer_name(metadata: Mapping[str, Any]) -> str:
    """Return the GGUF's pre-tokenizer. Llama 3's first GGUFs name none, so it is inferred there."""
    if stated := metadata.get("tokenizer.ggml.pre"):
        return str(stated)
    return "llama-bpe" if "<|begin_of_text|>" in metadata["tokenizer.ggml.tokens"] else ""


def _byte_level(metadata: Mapping[str, Any], ids: dict[str, int], name: str) -> Tokenizer:
    """Build a byte-level BPE tokenizer. libllama cuts the text for an unlisted pre-tokenizer.

    `ids` maps each token to its id, and `name` names the model in errors.
    """
    if not (pre_name := _pre_tokenizer_name(metadata)):
        raise InputError(
            f"{name} has no tokenizer.ggml.pre, so there is no telling how it cuts text into "
            "words. Use a newer GGUF of the model."
        )
    if pre_name not in _PRE_TOKENIZERS and not ids.keys() >= _BYTE_TOKENS:
        raise InputError(f"{name} has the pre-tokenizer '{pre_name}', which is not byte-level.")
    pre = _PRE_TOKENIZERS.get(pre_name, _PRE_TOKENIZERS["gpt-2"])
    merges = _listed_merges(metadata, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.takes_whole_words))
    if metadata.get("tokenizer.ggml.normalizer.nfc"):
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    if pre_name not in _PRE_TOKENIZERS:
        from evener.checkpoint.libllama import LibllamaEncoder  # loads libllama

        # The library's class cannot be derived from. `encode` looks for this.
        tokenizer.libllama = LibllamaEncoder(metadata, name)  # type: ignore[attr-defined]
    return tokenizer


def _listed_merges(metadata: Mapping[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    """Return the GGUF's BPE merges whose two halves and result are all in the vocabulary `ids`."""
    pairs = (merge.partition(" ")[::2] for merge in metadata.get("tokenizer.ggml.merges", ()))
    return [
        (left, right)
        for left, right in pairs
        if left in ids and right in ids and left + right in ids
    ]


def _merges_by_score(metadata: Mapping[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    """Return BPE merges that, like SentencePiece, make the best-scoring piece first."""
    scores: Sequence[float] = metadata.get("tokenizer.ggml.scores") or [0] * (max(ids.values()) + 1)
    types = enumerate(metadata.get("tokenizer.ggml.token_type", ()))
    control = {id for id, token_type in types if token_type == TokenType.CONTROL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ids, key=lambda piece: (-scores[ids[piece]], len(piece)))
        if ids[piece] not in control  # or text that spells one would merge into it
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]


def _sentence_piece(
    ids: dict[str, int], merges: list[tuple[str, str]], has_prefix: bool
) -> Tokenizer:
    """Build a BPE tokenizer that treats spaces and unknown bytes as SentencePiece does.

    With `has_prefix`, a space is put before the text, and decoding takes it off again.
    """
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    to_marks: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    to_text = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if has_prefix:
        to_marks.insert(0, normalizers.Prepend("▁"))
        to_text.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(to_marks)
    tokenizer.decoder = decoders.Sequence(to_text)
    return tokenizer


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    check_is_text(text)
    # Only the batch calls release the interpreter lock while they work.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return recut_by_libllama(tokenizer, encoding.ids)


def recut_by_libllama(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Return `ids` with the text between added tokens tokenised again by libllama, if need be.

    That is needed only if Evener lacks the GGUF's pre-tokenizer, so that words may be cut wrongly.
    """
    if not (libllama := getattr(tokenizer, "libllama", None)):
        return ids
    added = tokenizer.get_added_tokens_decoder()
    corrected: list[int] = []
    for is_added, group in itertools.groupby(ids, added.__contains__):
        run = list(group)
        corrected += run if is_added else libllama.encode(tokenizer.decode(run))
    return corrected


def check_is_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt holds half of a surrogate pair, so it is not text.") from None


def count_beyond(tokenizer: Tokenizer, text: str, limit: int) -> int:
    """Count a text's tokens until they pass `limit`, and return that count, or else 0.

    Tokenising the whole may take a minute and gigabytes, so this counts in slices. It also returns
    0 as soon as the text cannot have more than twice `limit`.
    """
    count = 0
    bytes_left = len(text.encode(errors="replace"))
    for start in range(0, len(text), _SLICE_CHARACTERS):
        if count + bytes_left <= 2 * limit:  # a token has at least a byte
            break
        part = text[start : start + _SLICE_CHARACTERS]
        count += len(encode(tokenizer, part))
        if count > limit:
            return count
        bytes_left -= len(part.encode())
    return 0


def refuse_far_too_long(
    tokenizer: Tokenizer, text: str, context: int, tokens_before: int = 0
) -> None:
    """Raise if a text is far beyond the context, without tokenising all of it.

    A prompt that is only somewhat too long passes, so that its refusal can give its length.
    `tokens_before` counts the prompt's tokens before this text.
    """
    limit = max(2 * context, _SLICE_CHARACTERS // 2) - tokens_before
    if count := count_beyond(tokenizer, text, limit):
        raise too_long(f"at least {tokens_before + count}", context)


def too_long(tokens: int | str, context: int) -> ContextError:
    # Claude Code compacts its conversation when it meets these words and numbers.
    return ContextError(
        f"The prompt is too long: {tokens} tokens > {context - 1} maximum. The context is "
        f"{context} tokens for prompt and reply together. Shorten it, or serve with a larger "
        "--context."
    )
