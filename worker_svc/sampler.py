"""Sample tokens from logits.

A vocabulary may have a quarter of a million tokens, so a draw never sorts it or sums along it:
every pass over all of it is one that NumPy vectorises.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from evener.pipeline.step import Logprobs, Row, Sampled, Sampling
from worker_svc.backends.interface import Candidates
from worker_svc.dry import apply_dry
from worker_svc.kv.token_history import TokenHistory
from worker_svc.truncation import distances_from_entropy, truncated_weights

Logits = NDArray[np.float32]
Weights = NDArray[np.float32]  # probabilities, but for a common factor

_MIN_TEMPERATURE = 1e-30  # a smaller one might round to 0 in f32
_MIN_LOGPROB = -9999.0  # as OpenAI reports it; JSON has no infinity
_BLOCK = 1024  # tokens. A draw finds its block first, and then its token


def sample_row(row: Row, logits: Logits, history: TokenHistory) -> Iterator[Sampled]:
    """Yield a token sampled after each of the row's last `len(logits)` tokens, verifying drafts.

    Sampling stops after the first token that differs from the row's next draft. A draft is thus
    accepted only where it is the very token that would be sampled without it.
    """
    sampling = row.sampling or Sampling()
    masks = iter((row.mask, *row.draft_masks))
    for position, scores in enumerate(logits, row.end - len(logits) + 1):
        adjusted = _adjust(scores, sampling, row, position, history)
        allowed: NDArray[np.intp] | slice = slice(None)
        if mask := next(masks, b""):
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: len(scores)].view(bool))
            token = int(allowed[sample(adjusted[allowed], sampling, position)])
        else:
            token = sample(adjusted, sampling, position)
        top = sampling.top_logprobs
        if top is not None and sampling.post_sampling_probs:
            scores = np.full_like(adjusted, -np.inf)
            scores[allowed] = _as_sampled(adjusted[allowed], sampling, position)
        yield Sampled(token, None if top is None else _logprobs(scores, token, top))
        if position < row.end and token != row.tokens[position - row.position]:
            return


def draw_draft(
    row: Row, candidates: Candidates, position: int, known: int, history: TokenHistory, size: int
) -> tuple[int, float]:
    """Sample a draft token for `position`, and return it with its probability among the candidates.

    It is sampled as the real token will be, with the same random numbers, so the two agree wherever
    the distributions are alike. Penalties count the first `known` tokens of the conversation.
    `size` is the vocabulary's size.
    """
    sampling = row.sampling or Sampling()
    order = candidates.tokens.argsort()
    tokens = candidates.tokens[order]
    logits = candidates.logits[order]
    if _has_adjustments(sampling):
        full_logits = np.zeros(size, np.float32)
        full_logits[tokens] = logits
        logits = _adjust(full_logits, sampling, row, known, history)[tokens]
    index = sample(logits, sampling, position)
    if not np.isfinite(peak := logits.max()):
        return int(tokens[index]), 0.0
    weights = np.exp(_log_weights(logits, peak, sampling.temperature or 1))
    return int(tokens[index]), float(weights[index] / weights.sum())


def sample(logits: Logits, sampling: Sampling, position: int) -> int:
    """Sample a token. The seed and position fix its random numbers, so no stage keeps any state."""
    best = int(logits.argmax())
    if not sampling.temperature or not np.isfinite(peak := logits[best]):
        return best
    ids = _candidates(logits, peak, sampling)
    log_weights = _log_weights(logits if ids is None else logits[ids], peak, sampling.temperature)
    random = np.random.default_rng([sampling.seed, position])
    applies_xtc = _applies_xtc(sampling, position)
    has_later_cuts = sampling.top_p < 1 or sampling.min_p
    if applies_xtc or (sampling.typical_p < 1 and has_later_cuts):
        index = _draw(truncated_weights(log_weights, sampling, applies_xtc), random)
    elif sampling.typical_p < 1:
        weights = np.exp(log_weights)
        distances = distances_from_entropy(log_weights, weights)
        ranks = np.negative(distances, out=distances)
        index = _draw(weights, random, ranks, sampling.typical_p)
    else:
        weights = np.exp(log_weights, out=log_weights)
        index = _draw(weights, random, weights, sampling.top_p, sampling.min_p)
    return index if ids is None else int(ids[index])


def _as_sampled(logits: Logits, sampling: Sampling, position: int) -> Logits:
    """Return the logits after temperature and truncation, with -inf for each token ruled out.

    This is the distribution that `sample` draws from. `position` seeds XTC's coin toss.
    """
    result = np.full_like(logits, -np.inf)
    best = int(logits.argmax())
    if not sampling.temperature or not np.isfinite(peak := logits[best]):
        result[best] = 0
        return result
    ids = _candidates(logits, peak, sampling)
    ids = np.arange(len(logits)) if ids is None else ids
    log_weights = _log_weights(logits[ids], peak, sampling.temperature)
    weights = truncated_weights(log_weights, sampling, _applies_xtc(sampling, position))
    is_kept = weights > 0
    result[ids[is_kept]] = np.log(weights[is_kept])
    return result


def _has_adjustments(sampling: Sampling) -> bool:
    penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.dry_multiplier
    return bool(sampling.logit_bias) or sampling.repetition_penalty != 1 or any(penalties)


def _adjust(
    logits: Logits, sampling: Sampling, row: Row, position: int, history: TokenHistory
) -> Logits:
    """Return the logits with the biases, and the penalties for the tokens before `position`.

    The repetition penalty counts the prompt too. The presence and frequency penalties count only
    the reply.
    """
    if not _has_adjustments(sampling):
        return logits
    repetition = sampling.repetition_penalty
    logits = logits.copy()
    for token, bias in sampling.logit_bias:
        if token < len(logits):
            logits[token] += bias
    start = 0 if sampling.repeat_last_n is None else max(0, position - sampling.repeat_last_n)
    if repetition != 1:
        seen = history.count(row.slot, start, position).tokens
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * repetition, scores / repetition)
    if sampling.presence_penalty or sampling.frequency_penalty:
        seen, times = history.count(row.slot, max(start, row.output_start), position)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * times
    if sampling.dry_multiplier:
        apply_dry(logits, history.tokens(row.slot, position), sampling)
    return logits


def _candidates(logits: Logits, peak: np.float32, sampling: Sampling) -> NDArray[np.intp] | None:
    """Return the ids that `top_n_sigma` and `top_k` leave, ascending, or None for all.

    `peak` is the greatest logit.
    """
    ids = _top_k(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
    if sampling.top_n_sigma:
        with np.errstate(over="ignore", invalid="ignore"):
            is_banned = np.isneginf(logits)
            spread = (logits[~is_banned] if is_banned.any() else logits).std()
            floor = np.fmax(peak - sampling.top_n_sigma * spread, -np.inf)  # never NaN
        return np.flatnonzero(logits >= floor) if ids is None else ids[logits[ids] >= floor]
    return ids


def _top_k(logits: Logits, k: int) -> NDArray[np.intp]:
    """Return the ids of the `k` greatest logits, in ascending order."""
    # The k-th greatest of any subset is a floor for them, above which few others lie.
    stride = math.isqrt(len(logits) // k)
    floor = np.partition(logits[::stride], -k)[-k]
    ids = np.flatnonzero(~(logits < floor))  # NaN stays, so that there are k
    return np.sort(ids[logits[ids].argpartition(-k)[-k:]])


def _log_weights(logits: Logits, peak: np.float32, temperature: float) -> Logits:
    """Return the logits at this temperature, shifted so that the likeliest token has 0."""
    with np.errstate(over="ignore", invalid="ignore"):  # a tiny temperature sends others to -inf
        log_weights: Logits = logits - peak
        if temperature != 1:
            log_weights *= 1 / max(temperature, _MIN_TEMPERATURE)
    return log_weights


def _applies_xtc(sampling: Sampling, position: int) -> bool:
    """Decide at random whether the XTC (exclude top choices) sampler acts at this position.

    The toss has a random stream of its own, so a token is sampled as usual wherever XTC does not
    act.
    """
    if not sampling.xtc_probability:
        return False
    return np.random.default_rng([sampling.seed, position, 1]).random() < sampling.xtc_probability


def _draw(
    weights: Weights,
    random: np.random.Generator,
    ranks: Weights | None = None,
    share: float = 1,
    min_p: float = 0,
) -> int:
    """Sample an index from the tokens of the highest `ranks` that hold `share` of the `weights`.

    That nucleus is sampled by rejection, which needs no sorting and overwrites `weights`. A token
    is in the nucleus if the tokens that outrank it hold less than `share` between them. If it is
    not, the next draw is from those tokens alone. For top-p the weights are their own ranks.
    `min_p` rules out lower weights, and assumes that the likeliest token has the weight 1.
    """
    totals = _block_totals(weights)
    nucleus = share * totals[-1]
    if min_p:
        weights *= weights >= min_p
        totals = _block_totals(weights)
    while True:
        block, rest = _search(totals, random.random() * totals[-1])
        start = block * _BLOCK
        index = start + _search(weights[start : start + _BLOCK].cumsum(dtype=np.float64), rest)[0]
        if ranks is None or share == 1 or (ranks is weights and weights[index] == 1):
            return index
        weights *= ranks > ranks[index]
        totals = _block_totals(weights)
        if totals[-1] < nucleus or not totals[-1]:
            return index


def _block_totals(weights: Weights) -> NDArray[np.float64]:
    """Return the cumulative weight at the end of each block of tokens."""
    return np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)


def _search(totals: NDArray[np.float64], point: float) -> tuple[int, float]:
    """Return which interval of the cumulative `totals` holds `point`, and the offset within it.

    An interval of zero weight is never chosen, even if rounding puts `point` at or past the end.
    """
    index = int(min(totals.searchsorted(point, "right"), totals.searchsorted(totals[-1])))
    return index, point - totals[index - 1] if index else point


def _logprobs(logits: Logits, token: int, count: int) -> Logprobs:
    """Return the log probability of the sampled `token`, and the `count` likeliest with theirs."""
    count = min(count, len(logits))
    top = _top_k(logits, count) if count else np.empty(0, np.intp)
    top = top[np.argsort(-logits[top], kind="stable")]
    peak = logits.max()
    with np.errstate(invalid="ignore", over="ignore"):
        logprobs = logits[[token, *top]] - peak - np.log(np.exp(logits - peak).sum())
    chosen, *others = np.fmax(logprobs, _MIN_LOGPROB).tolist()  # this replaces NaN too
    return Logprobs(chosen, tuple(zip(top.tolist(), others, strict=True)))
