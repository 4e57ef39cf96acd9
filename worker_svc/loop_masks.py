"""Make grammar masks on the last stage, so that a grammar need not end a multi-step decode.

The gateway masks the first iteration, and checks every token that it is told of. Wherever the stage
cannot make a mask it stops iterating, and the gateway decides what that means for the request.
"""

import dataclasses
import functools
from dataclasses import dataclass

import structlog
from llguidance import LLTokenizer

from evener.pipeline.constraint import (
    GrammarConstraint,
    allows_nothing,
    load_tokenizer,
    on_deep_stack,
)
from evener.pipeline.step import Row
from worker_svc.kv.token_history import TokenHistory

log = structlog.get_logger()


@dataclass
class _Reply:
    grammar: str
    constraint: GrammarConstraint
    output: list[int]


class LoopMasks:
    def __init__(self, packed_tokenizer: bytes, history: TokenHistory, vocabulary: int) -> None:
        """`packed_tokenizer` is from `pack_tokenizer`, and `vocabulary` counts the token ids."""
        self._packed_tokenizer = packed_tokenizer
        self._history = history
        self._vocabulary = vocabulary
        self._replies: dict[int, _Reply] = {}  # by slot

    def masked(self, before: Row, row: Row) -> Row | None:
        """Add grammar masks to a row of a multi-step decode, and cut the drafts that they forbid.

        `before` is the same slot's row in the previous iteration. Return None if no mask can be
        made or the grammar allows no token, so that the gateway must take over.
        """
        if before.grammar:
            self._begin_loop(before)
        if (reply := self._replies.get(row.slot)) is None:
            return None
        last, *drafts = row.tokens
        accepted = before.tokens[1 : row.position - before.position]
        reply.output += [*accepted, last]
        if allows_nothing(mask := reply.constraint.mask(reply.output)):
            return None
        masks = reply.constraint.draft_masks(drafts) if drafts else []
        tokens = [last, *drafts[: len(masks)]]
        return dataclasses.replace(row, tokens=tokens, mask=mask, draft_masks=tuple(masks))

    def _begin_loop(self, row: Row) -> None:
        """Set up the slot's grammar matcher, from the first row of a multi-step decode.

        The slot's last matcher is kept if it has the same grammar and the reply continues its
        tokens. Otherwise a new one is compiled.
        """
        if (tokenizer := self._tokenizer) is None:
            return
        output = self._history.tokens(row.slot, row.position + 1)[row.output_start :].tolist()
        held = self._replies.get(row.slot)
        if held and held.grammar == row.grammar and held.output == output[: len(held.output)]:
            held.output = output
            return
        compiled = functools.partial(GrammarConstraint, tokenizer, row.grammar, self._vocabulary)
        self._replies[row.slot] = _Reply(row.grammar, on_deep_stack(compiled), output)

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer | None:
        """Return llguidance's tokenizer, or None, in which case the gateway masks every token."""
        try:
            return load_tokenizer(self._packed_tokenizer)
        except ValueError as error:
            log.warning("each token under a grammar must pass the gateway", reason=str(error))
            return None
