"""Draws tokens from logits."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from evener.pipeline.step import Logprobs, Row, Sampled, Sampling
from worker_svc.kv.token_history import TokenHistory

Logits = NDArray[np.float32]

_LEAST_TEMPERATURE = 1e-30  # a smaller one might round to 0 in f32
_LEAST_LOGPROB = -9999.0  # as OpenAI reports it; JSON has no infinity


def sample_row(row: Row, logits: Logits, history: TokenHistory) -> Iterator[Sampled]:
    """A draw after each of the row's last tokens, by `logits`, until one is not the next token.

    A draft is thus accepted only where it is the very token that would be drawn without it.
    """
    sampling = row.sampling or Sampling()
    for position, scores in enumerate(logits, row.end - len(logits) + 1):
        adjusted = _adjust(scores, sampling, row, position, history)
        if row.mask:
            bits = np.unpackbits(np.frombuffer(row.mask, np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: len(scores)].view(bool))
            token = int(allowed[sample(adjusted[allowed], sampling, position)])
        else:
            token = sample(adjusted, sampling, position)
        top = sampling.top_logprobs
        yield Sampled(token, None if top is None else _logprobs(scores, token, top))
        if position < row.end and token != row.tokens[position - row.position]:
            return


def sample(logits: Logits, sampling: Sampling, position: int) -> int:
    """The draw depends on the seed and the position alone, so a stage keeps no random state."""
    if not sampling.temperature or not np.isfinite(peak := logits.max()):
        return int(logits.argmax())
    ids = np.arange(len(logits))
    if 0 < sampling.top_k < len(logits):
        ids = np.sort(logits.argpartition(-sampling.top_k)[-sampling.top_k :])
        logits = logits[ids]
    with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
        weights = logits - peak
        weights /= max(sampling.temperature, _LEAST_TEMPERATURE)
    np.exp(weights, out=weights)
    if sampling.top_p < 1:
        kept = _nucleus(weights / weights.sum(), sampling.top_p)
        ids, weights = ids[kept], weights[kept]
    if sampling.min_p:
        kept = np.flatnonzero(weights >= sampling.min_p)  # the likeliest token's weight is 1
        ids, weights = ids[kept], weights[kept]
    totals = weights.cumsum(dtype=np.float64)
    draw = np.random.default_rng([sampling.seed, position]).random() * totals[-1]
    return int(ids[min(int(totals.searchsorted(draw, "right")), len(ids) - 1)])


def _adjust(
    logits: Logits, sampling: Sampling, row: Row, position: int, history: TokenHistory
) -> Logits:
    """With the biases, and the penalties for the tokens before `position`."""
    repetition = sampling.repetition_penalty
    counts_output = sampling.presence_penalty or sampling.frequency_penalty
    if not (sampling.logit_bias or counts_output or repetition != 1):
        return logits
    logits = logits.copy()
    for token, bias in sampling.logit_bias:
        if token < len(logits):
            logits[token] += bias
    if repetition != 1:
        seen = history.count(row.slot, 0, position).tokens
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * repetition, scores / repetition)
    if counts_output:
        seen, times = history.count(row.slot, row.output_start, position)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * times
    return logits


def _logprobs(logits: Logits, token: int, count: int) -> Logprobs:
    count = min(count, len(logits))
    top = logits.argpartition(-count)[-count:] if count else np.empty(0, np.intp)
    top = top[np.lexsort((top, -logits[top]))]
    with np.errstate(invalid="ignore", over="ignore"):
        shifted = logits - logits.max()
        logprobs = shifted[[token, *top]] - np.log(np.exp(shifted).sum())
    chosen, *others = np.fmax(logprobs, _LEAST_LOGPROB).tolist()  # this replaces NaN too
    return Logprobs(chosen, tuple(zip(top.tolist(), others, strict=True)))


def _nucleus(probabilities: NDArray[np.float32], mass: float) -> NDArray[np.intp]:
    """Indices of the fewest likeliest tokens that hold `mass`."""
    # Tokens below this floor hold less than 1 - mass between them, so they need no sorting.
    floor = min((1 - mass) / len(probabilities), probabilities.max())
    likely = np.flatnonzero(probabilities >= floor)
    likely = likely[np.argsort(-probabilities[likely], kind="stable")]
    return likely[: probabilities[likely].cumsum(dtype=np.float64).searchsorted(mass) + 1]
