"""Builds a tokenizer from a GGUF's metadata, and encodes prompts with it safely."""

import bisect
import itertools
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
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
    """Return the pattern of a word that ends where a capital follows a small letter."""
    capital = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    small = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    return rf"[^\r\n\p{{L}}\p{{N}}]?(?:{capital}*{small}+|{capital}+{small}*){contraction}"


def _cased(contraction: str, digits: str, after_symbols: str, but: str = "") -> str:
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
_TAG_STARTS = "<", "[", "\uff5c"  # the last begins the token in DeepSeek's DSML tags


def tokenizer_from_gguf(metadata: Mapping[str, Any], name: str) -> Tokenizer:
    kind, tokens = metadata.get("tokenizer.ggml.model"), metadata.get("tokenizer.ggml.tokens")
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
    kind = metadata.get("tokenizer.ggml.model")
    if kind == "gemma4":  # it needs one, though its first GGUFs say otherwise
        return True
    pre_name = _pre_tokenizer_name(metadata)
    pre = _PRE_TOKENIZERS.get(pre_name)
    by_default = kind == "llama" or (pre.adds_bos if pre else pre_name in _OTHERS_THAT_ADD_BOS)
    return bool(metadata.get("tokenizer.ggml.add_bos_token", by_default))


def _pre_tokenizer_name(metadata: Mapping[str, Any]) -> str:
    """Llama 3's first GGUFs are older than the key."""
    if stated := metadata.get("tokenizer.ggml.pre"):
        return str(stated)
    return "llama-bpe" if "<|begin_of_text|>" in metadata["tokenizer.ggml.tokens"] else ""


def _byte_level(metadata: Mapping[str, Any], ids: dict[str, int], name: str) -> Tokenizer:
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
    pairs = (merge.partition(" ")[::2] for merge in metadata.get("tokenizer.ggml.merges", ()))
    return [(a, b) for a, b in pairs if a in ids and b in ids and a + b in ids]


def _merges_by_score(metadata: Mapping[str, Any], ids: dict[str, int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scoring piece, which ranks merges."""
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
    _check_is_text(text)
    # Only the batch calls release the interpreter lock while they work.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    return _corrected(tokenizer, encoding.ids)


def _corrected(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Where we have no pattern, libllama cuts the text between the added tokens again."""
    if not (libllama := getattr(tokenizer, "libllama", None)):
        return ids
    added = tokenizer.get_added_tokens_decoder()
    corrected: list[int] = []
    for is_added, group in itertools.groupby(ids, added.__contains__):
        run = list(group)
        corrected += run if is_added else libllama.encode(tokenizer.decode(run))
    return corrected


def _ends_in_bytes(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """In a byte-level vocabulary, each of a token's characters stands for one byte."""
    return list(itertools.accumulate(len(tokenizer.id_to_token(id) or "") for id in ids))


def _check_is_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt holds half of a surrogate pair, so it is not text.") from None


def count_beyond(tokenizer: Tokenizer, text: str, limit: int) -> int:
    """Return a count over `limit` that the text reaches, or 0 if it has at most twice `limit`.

    Tokenising the whole may take a minute and gigabytes. So this counts in slices, and stops as
    soon as either answer is certain.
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
    """A prompt that is only somewhat too long passes, so that its refusal can give its length."""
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


class ControlTokenGuard:
    """Keeps a control token in a client's message as text, so that only the template writes any.

    The template sees a placeholder for each one that a client sent. Every control token in its
    output is then its own and gets a secret prefix, and a twin of the tokenizer knows them only by
    that prefix. The text around them gets exactly the tokens that the tokenizer itself would give.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        """Control tokens are the special ones, and other added tags that `template` holds."""
        self.tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.control_tokens: dict[int, str] = {
            id: token.content
            for id, token in added.items()
            if token.special
            or (token.content.startswith(_TAG_STARTS) and token.content in template)
        }
        texts = sorted(self.control_tokens.values(), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        # The others take the spaces before them, or are normalised along with the text before them.
        self._segment_starts = {
            token.content for token in added.values() if not (token.lstrip or token.normalized)
        }
        self._tag_names = {name for text in texts for name in (text[1:-1], text.strip("</>"))}
        self._prefix, self._nonce = secrets.token_hex(16), secrets.token_hex(16)
        self._hidden = re.compile(f"{self._nonce}([0-9a-f]*)x")
        self.nothing = self._placeholder("")  # text that a template sees, and the prompt lacks

        self._twin = Tokenizer(tokenizer.model)
        self._twin.normalizer = tokenizer.normalizer
        self._twin.pre_tokenizer = tokenizer.pre_tokenizer
        twins = {
            id: AddedToken(
                self._prefix + token.content if id in self.control_tokens else token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for id, token in added.items()
        }
        self._twin.add_tokens(list(twins.values()))
        self._real_ids = {self._twin.token_to_id(twin.content): id for id, twin in twins.items()}

    def hide(self, value: Any) -> Any:
        """A JSON value with a placeholder for each control token in it."""
        if isinstance(value, str):
            return self._control.sub(lambda found: self._placeholder(found[0]), value)
        if isinstance(value, dict):
            return {self.hide_name(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def hide_name(self, name: str) -> str:
        """Templates put keys and names in tags, whose brackets could complete a control token."""
        if name in self._tag_names:
            return self._placeholder(name)
        return re.sub("[<>]", lambda found: self._placeholder(found[0]), self.hide(name))

    def reveal(self, text: str) -> str:
        return self._hidden.sub(lambda found: bytes.fromhex(found[1]).decode(), text)

    def segment_ends(self, rendered: str, min_characters: int) -> Iterator[int]:
        """Yield offsets at which the text can be cut without changing its tokens, then its end.

        A tokenizer first splits its input at added tokens, and treats the parts one by one.
        """
        start = 0
        for found in self._control.finditer(rendered):
            if found.start() - start >= min_characters and found[0] in self._segment_starts:
                start = found.start()
                yield start
        yield len(rendered)

    def encode(self, rendered: str) -> list[int]:
        return _corrected(self.tokenizer, self._real(encode(self._twin, self._for_twin(rendered))))

    def encode_with_positions(
        self, rendered: str, offsets: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """The tokens, and for each offset in the text, how many of them lie wholly before it."""
        _check_is_text(text := self._for_twin(rendered))
        (encoding,) = self._twin.encode_batch([text], add_special_tokens=False)

        def token_end(index: int) -> int:
            span = encoding.token_to_chars(index)
            assert span  # only a token that the tokenizer adds has none
            return span[1]

        ends = (len(self._for_twin(rendered[:offset])) for offset in offsets)
        positions = [bisect.bisect_right(range(len(encoding)), end, key=token_end) for end in ends]
        ids = self._real(encoding.ids)
        if (corrected := _corrected(self.tokenizer, ids)) != ids:
            before = [0, *_ends_in_bytes(self.tokenizer, ids)]
            after = _ends_in_bytes(self.tokenizer, corrected)
            positions = [bisect.bisect_right(after, before[position]) for position in positions]
        return corrected, positions

    def _for_twin(self, rendered: str) -> str:
        return self.reveal(self._control.sub(lambda found: self._prefix + found[0], rendered))

    def _real(self, twin_ids: list[int]) -> list[int]:
        real = self._real_ids
        return [real.get(id, id) for id in twin_ids]

    def _placeholder(self, text: str) -> str:
        return f"{self._nonce}{text.encode().hex()}x"
