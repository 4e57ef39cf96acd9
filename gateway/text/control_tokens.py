"""Tokenise a rendered chat so that no client can write one of the model's control tokens."""

import bisect
import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from gateway.text.tokenizer import check_is_text, encode, recut_by_libllama

_TAG_STARTS = "<", "[", "\uff5c"  # the last begins the token in DeepSeek's DSML tags


class ControlTokenGuard:
    """The guard keeps a client's control tokens as text, so that only the template writes any.

    The template sees a placeholder for each one that a client sent. Every control token in its
    output is then its own and gets a secret prefix, and a twin of the tokenizer knows them only by
    that prefix. The text around them gets exactly the tokens that the tokenizer itself would give.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        """Find the control tokens, and build a twin tokenizer that knows them only by a prefix.

        Control tokens are the special tokens, and any other added tag that occurs in `template`,
        the chat template's source. The prefix is secret, so no client's text can become such a
        token.
        """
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
        self._prefix = secrets.token_hex(16)
        self._nonce = secrets.token_hex(16)  # which starts each placeholder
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
        """Return a JSON value with a placeholder for each control token in it."""
        if isinstance(value, str):
            return self._control.sub(lambda found: self._placeholder(found[0]), value)
        if isinstance(value, dict):
            return {self.hide_name(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list) else value

    def hide_name(self, name: str) -> str:
        """Return a client's key or name with placeholders for its control tokens, `<` and `>`.

        A name that the template's own brackets could turn into a control token is replaced whole.
        """
        if name in self._tag_names:
            return self._placeholder(name)
        return re.sub("[<>]", lambda found: self._placeholder(found[0]), self.hide(name))

    def reveal(self, text: str) -> str:
        """Undo `hide`: replace each placeholder with the text whose hex it holds."""
        return self._hidden.sub(lambda found: bytes.fromhex(found[1]).decode(), text)

    def segment_ends(self, rendered: str, min_characters: int) -> Iterator[int]:
        """Yield offsets at which a rendered prompt can be cut and keep its tokens, then its end.

        The cuts are at least `min_characters` apart. Each is just before a control token, since a
        tokenizer first splits its input at added tokens, and treats the parts one by one.
        """
        start = 0
        for found in self._control.finditer(rendered):
            if found.start() - start >= min_characters and found[0] in self._segment_starts:
                start = found.start()
                yield start
        yield len(rendered)

    def encode(self, rendered: str) -> list[int]:
        """Tokenise a template's output. Control tokens that `hide` replaced become plain text."""
        return recut_by_libllama(
            self.tokenizer, self._real(encode(self._twin, self._for_twin(rendered)))
        )

    def encode_with_positions(
        self, rendered: str, offsets: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """Return the tokens, and for each offset in the text, how many lie wholly before it."""
        text = self._for_twin(rendered)
        check_is_text(text)
        (encoding,) = self._twin.encode_batch([text], add_special_tokens=False)

        def token_end(index: int) -> int:
            span = encoding.token_to_chars(index)
            assert span  # only a token that the tokenizer adds has none
            return span[1]

        ends = (len(self._for_twin(rendered[:offset])) for offset in offsets)
        positions = [bisect.bisect_right(range(len(encoding)), end, key=token_end) for end in ends]
        ids = self._real(encoding.ids)
        if (corrected := recut_by_libllama(self.tokenizer, ids)) != ids:
            before = [0, *_ends_in_bytes(self.tokenizer, ids)]
            after = _ends_in_bytes(self.tokenizer, corrected)
            positions = [bisect.bisect_right(after, before[position]) for position in positions]
        return corrected, positions

    def _for_twin(self, rendered: str) -> str:
        """Return a template's output as input for the twin tokenizer.

        The twin knows a control token only after a secret prefix. The template's own get that
        prefix, and then the client's are restored from their placeholders without it, to stay plain
        text.
        """
        return self.reveal(self._control.sub(lambda found: self._prefix + found[0], rendered))

    def _real(self, twin_ids: list[int]) -> list[int]:
        """Turn the twin tokenizer's ids into the model's. Only those of added tokens differ."""
        real = self._real_ids
        return [real.get(id, id) for id in twin_ids]

    def _placeholder(self, text: str) -> str:
        """Return a stand-in for `text` that `reveal` turns back: a secret, its hex, and "x"."""
        return f"{self._nonce}{text.encode().hex()}x"


def _ends_in_bytes(tokenizer: Tokenizer, ids: Sequence[int]) -> list[int]:
    """Return the byte offset of each token's end. Each byte-level character stands for a byte."""
    return list(itertools.accumulate(len(tokenizer.id_to_token(id) or "") for id in ids))
