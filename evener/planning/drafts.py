"""The planner and the last stage must agree on these rules for draft tokens."""

from typing import NamedTuple

_ROW_MULTIPLE = 32  # of every group of rows that the CPU's kernels interleave


class PrunedHead(NamedTuple):
    """A draft layer scores only these rows of the head."""

    common_rows: int  # the vocabulary's first tokens, which a tokenizer numbers by frequency
    own_rows: int  # for each slot, to hold its conversation's other tokens


def pruned_head(vocabulary: int) -> PrunedHead:
    def rows(divisor: int) -> int:
        return min(vocabulary, max(1, vocabulary // divisor // _ROW_MULTIPLE) * _ROW_MULTIPLE)

    return PrunedHead(rows(8), rows(32))


def draft_widths(max_drafts: int) -> list[int]:
    """Return the numbers of drafts that a step may have, since each takes a graph of its own."""
    halves = [max_drafts >> shift for shift in range(1, max_drafts.bit_length() - 1)]
    return [*reversed(halves), max_drafts] if max_drafts else []


def cost_without_attention(token_cost: float, attention_share: float) -> float:
    """Return a draft token's share of a step's time, once this much attention has left both."""
    return (token_cost - attention_share) / (1 - attention_share)
