"""The planner and the last stage must agree on these rules for draft tokens."""

from typing import NamedTuple

_ROW_MULTIPLE = 32  # of every group of rows that the CPU's kernels interleave


class PrunedHead(NamedTuple):
    """A draft layer scores only these rows of the head."""

    common_rows: int  # the vocabulary's first tokens, which a tokenizer numbers by frequency
    own_rows: int  # for each slot, to hold its conversation's other tokens


def pruned_head(vocabulary: int) -> PrunedHead:
    """Return how many rows of the output head a draft layer scores, in place of all of them.

    They are about an eighth of the vocabulary for its commonest tokens, and a thirty-second for the
    other tokens of a slot's conversation.
    """

    def rows(divisor: int) -> int:
        return min(vocabulary, max(1, vocabulary // divisor // _ROW_MULTIPLE) * _ROW_MULTIPLE)

    return PrunedHead(rows(8), rows(32))


def draft_widths(max_drafts: int) -> list[int]:
    """Return the numbers of draft tokens that a step may have, such as 2, 4 and 8 for 8.

    They are few, since each takes a compute graph of its own.
    """
    halves = [max_drafts >> shift for shift in range(1, max_drafts.bit_length() - 1)]
    return [*reversed(halves), max_drafts] if max_drafts else []


def cost_without_attention(token_cost: float, attention_share: float) -> float:
    """Return what a draft token costs, as a share of a step's time, with less attention to do.

    `token_cost` is that share now. `attention_share` is the part of a one-token step's time that is
    saved, which the step and the draft token both save.
    """
    return (token_cost - attention_share) / (1 - attention_share)
