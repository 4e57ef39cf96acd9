"""The DRY ("don't repeat yourself") penalty falls on tokens that would extend a repetition."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from evener.pipeline.step import MAX_BREAKER_TAIL, Breaker, Sampling

Tokens = NDArray[np.uint32]

_MAX_PENALTY = 1e38  # so that a logit stays finite in f32
_PREFILTER_TOKENS = 4  # of a repeat, which are compared for all positions at once


def apply_dry(logits: NDArray[np.float32], context: Tokens, sampling: Sampling) -> None:
    """Apply the DRY penalty in place, to each token that would extend a repetition.

    Such a token followed an earlier copy of the context's end. Its penalty grows exponentially with
    the copy's length, which is counted back no further than the last sequence breaker.
    """
    allowed = sampling.dry_allowed_length
    base = sampling.dry_base
    latest_first = context[::-1][: sampling.dry_penalty_last_n]
    if len(latest_first) <= allowed:
        return
    max_exponent = int(math.log(_MAX_PENALTY, base)) if base > 1 else 0
    distances, lengths = _repeats(latest_first, allowed, allowed + max_exponent)
    if not len(distances):
        return
    recent = latest_first[: lengths.max() + MAX_BREAKER_TAIL][::-1]
    unbroken = _tokens_since_breaker(recent, sampling.dry_breakers)
    if unbroken < allowed:
        return
    tokens, which = np.unique(latest_first[distances - 1], return_inverse=True)
    longest = np.zeros(len(tokens), np.intp)
    np.maximum.at(longest, which, np.minimum(lengths, unbroken))
    penalties = np.minimum(sampling.dry_multiplier * base ** (longest - allowed), _MAX_PENALTY)
    for breaker in sampling.dry_breakers:
        if not breaker.tail:
            penalties[_is_head(tokens, breaker)] = 0
    is_text = tokens < len(logits)  # and not an image's
    logits[tokens[is_text]] -= penalties[is_text]


def _repeats(
    tokens: Tokens, min_length: int, max_length: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each index above 0 at which the start of `tokens` recurs, and each match's length.

    Only matches of at least `min_length` count, and lengths are capped at `max_length`. With a
    minimum of 1, the tokens 7 8 7 8 9 7 give the indices [2, 5] and the lengths [2, 1].

    This is the Z algorithm, which takes linear time however much repeats. Python visits only the
    indices that NumPy could not rule out.
    """
    starts = np.flatnonzero(tokens[1:] == tokens[0]) + 1
    for offset in range(1, min(min_length, _PREFILTER_TOKENS)):
        starts = starts[starts + offset < len(tokens)]
        starts = starts[tokens[starts + offset] == tokens[offset]]
    lengths = np.zeros(len(tokens), np.intp)
    packed = tokens.tobytes()
    values = memoryview(packed).cast("I")
    known = lengths.data
    left = right = 0  # of the match that reaches furthest
    for start in starts.tolist():
        length = min(known[start - left], right - start) if start < right else 0
        limit = min(max_length, len(tokens) - start)
        if packed.startswith(values[length:limit], tokens.itemsize * (start + length)):
            length = limit
        while length < limit and values[length] == values[start + length]:
            length += 1
        known[start] = length
        if start + length > right:
            left = start
            right = start + length
    found = np.flatnonzero(lengths[1:] >= min_length) + 1
    return found, lengths[found]


def _tokens_since_breaker(tokens: Tokens, breakers: Iterable[Breaker]) -> int:
    """Return how many tokens follow the last DRY sequence breaker, or all if there is none.

    A breaker is any one of its `heads` and then all of its `tail`. The last is the one that starts
    last.
    """
    present = set(tokens.tolist())
    spans = [(0, 0)]
    for breaker in breakers:
        if present.issuperset(breaker.tail):
            size = 1 + len(breaker.tail)
            starts = np.flatnonzero(_is_head(tokens, breaker))
            starts = starts[starts + size <= len(tokens)]
            for offset, token in enumerate(breaker.tail, 1):
                starts = starts[tokens[starts + offset] == token]
            spans += [(start, start + size) for start in starts[-1:].tolist()]
    _, end = max(spans)
    return len(tokens) - end


def _is_head(tokens: Tokens, breaker: Breaker) -> NDArray[np.bool_]:
    """Return for each token whether it can start this DRY sequence breaker. `heads` is sorted."""
    heads = np.frombuffer(breaker.heads, np.uint32)
    return heads.searchsorted(tokens, "right") > heads.searchsorted(tokens, "left")
