"""Turn tokens back into bytes, and a stream of them into text."""

import codecs
import re
from collections.abc import Sequence

from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer, decoders

# A byte-level vocabulary spells each byte as one printable character.
_BYTES_BY_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# SentencePiece has one of these tokens for each byte, to spell what its other tokens cannot.
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_MAX_UNFINISHED_BYTES = 3  # of one character in UTF-8


class TokenBytes:
    """This lookup gives the bytes of a token, which may be only part of a character.

    The tokenizer's own `decode` gives only text, in which such a part is lost.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # A tokenizer with no decoder joins its tokens with spaces, as this one does.
        self._decoder = tokenizer.decoder or decoders.WordPiece(cleanup=False)
        self._is_byte_level = self._decoder.decode(["a", "Ġ"]) == "a "  # Ġ spells a space there

    def __call__(self, token: int) -> bytes:
        """Return the token's bytes. An id that only pads the vocabulary has none."""
        piece = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level and _BYTES_BY_CHARACTER.keys() >= set(piece):
            return bytes(_BYTES_BY_CHARACTER[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return self._decoder.decode(["a", piece])[1:].encode()  # so that it keeps a leading space


class Detokenizer:
    """A detokenizer turns tokens into text as they come, and holds back an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        """`before` has the tokens that the text continues, which may end in mid-character."""
        self.token_bytes = TokenBytes(tokenizer)
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_at_start = not before
        self._utf8.decode(b"".join(map(self.token_bytes, before[-_MAX_UNFINISHED_BYTES:])))

    @property
    def is_mid_character(self) -> bool:
        held_bytes, _ = self._utf8.getstate()
        return bool(held_bytes)

    def push(self, token: int) -> str:
        """Return the characters that this token completes."""
        data = self.token_bytes(token)
        # SentencePiece puts a space before a text's first word, which decoding takes off again.
        if self._is_at_start and self._tokenizer.decode([token]).encode() == data[1:]:
            data = data.removeprefix(b" ")
        self._is_at_start = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Give up on a character that is held back, and return U+FFFD in its place."""
        return self._utf8.decode(b"", final=True)
