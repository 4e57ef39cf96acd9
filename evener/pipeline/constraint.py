"""Mask the tokens that would break a grammar, in the gateway and in a loop on the last stage."""

import json
import sys
import threading
import zlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

Result = TypeVar("Result")

# Ten and twenty times the defaults: an object's row has four items for each optional property.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=1_000_000)
# llguidance compiles by recursion, and a chain of 3,000 references overflows a stack of 8 MiB.
_STACK_BYTES = 256 * 2**20
_STACK_SIZE_LOCK = threading.Lock()
_MAX_UNPACKED_BYTES = 256 * 2**20


def pack_tokenizer(tokenizer_json: str, size: int, stop_tokens: Collection[int]) -> bytes:
    """Compress a tokenizer for the last stage, behind a line with its size and stop tokens."""
    return zlib.compress(f"{json.dumps([size, sorted(stop_tokens)])}\n{tokenizer_json}".encode(), 1)


def load_tokenizer(packed: bytes) -> LLTokenizer:
    """Build llguidance's tokenizer from the bytes of `pack_tokenizer`, or raise ValueError.

    Indexing the vocabulary holds the GIL throughout.
    """
    try:
        text = zlib.decompressobj().decompress(packed, _MAX_UNPACKED_BYTES).decode()
    except zlib.error as error:
        raise ValueError(str(error)) from None
    head, _, tokenizer_json = text.partition("\n")
    size, stop_tokens = json.loads(head)
    return LLTokenizer(tokenizer_json, size, stop_tokens)


def on_deep_stack(work: Callable[[], Result]) -> Result:
    """Run `work` on a thread that has room to compile any grammar."""
    with ThreadPoolExecutor(1) as pool:
        with _STACK_SIZE_LOCK:  # the setting is the whole process's
            usual = threading.stack_size(_STACK_BYTES)
            try:
                done = pool.submit(work)
            finally:
                threading.stack_size(usual)
        return done.result()


class GrammarConstraint:
    """A constraint follows one reply through a grammar. Build it within `on_deep_stack`."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str, vocabulary: int) -> None:
        """Compile `grammar`. `vocabulary` is the number of token ids, and so of bits in a mask."""
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
        self._mask_bytes = (vocabulary + 7) // 8
        self.consumed: list[int] = []  # the reply's tokens that the matcher has been fed
        self.valid_tokens = sys.maxsize  # how many of them stand, once the grammar has failed
        self.mask(())  # the first mask is the slowest, so it is computed ahead

    @property
    def failure(self) -> str:
        """Return the first line of the matcher's error, or "" if the grammar has not failed."""
        return self._matcher.get_error().partition("\n")[0]

    def consume(self, output: Sequence[int]) -> None:
        """Feed the matcher the tokens that it has not yet seen of `output`, the reply so far."""
        if new := list(output[len(self.consumed) :]):
            self.consumed += new
            if not self._matcher.consume_tokens(new):
                self.valid_tokens = min(self.valid_tokens, len(output) - 1)

    def mask(self, output: Sequence[int]) -> bytes:
        """Return a bitmask of the tokens that may follow `output`, the reply so far.

        The mask is all zeros once the grammar has failed.
        """
        self.consume(output)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self.valid_tokens = min(self.valid_tokens, len(output))
            return bytes(self._mask_bytes)
        return mask[: self._mask_bytes]

    def draft_masks(self, drafts: Sequence[int]) -> list[bytes]:
        """Return the mask that follows each draft token, as far as the grammar allows the drafts.

        This works on a copy, since a draft may be wrong, and may even make the grammar fail.
        """
        matcher = self._matcher.deep_copy()
        masks = []
        for draft in drafts:
            matcher.consume_token(draft)
            mask = matcher.compute_bitmask()[: self._mask_bytes]
            if matcher.is_error() or allows_nothing(mask):
                break
            masks.append(mask)
        return masks


def allows_nothing(mask: bytes) -> bool:
    return mask == bytes(len(mask))
