"""The time of one draw, at the vocabulary of Qwen3.5 and later."""

import statistics
import time
from dataclasses import replace

import numpy as np

from bench.client import print_table
from evener.pipeline.step import ALL_TOKENS, Breaker, Row, Sampling
from worker_svc.kv.token_history import TokenHistory
from worker_svc.sampler import Logits, sample_row

VOCABULARY = 248_320
HISTORY_TOKENS = 8192
DRAWS = 200

_BREAKER = Breaker(np.arange(0, VOCABULARY, 50, dtype=np.uint32).tobytes())
_QWEN = Sampling(temperature=0.7, top_k=20, top_p=0.8)
SETTINGS = {
    "Greedy": Sampling(),
    "Temperature 1": Sampling(temperature=1),
    "Temperature 0.2": Sampling(temperature=0.2),
    "Temperature 0.7, top_p 0.9": Sampling(temperature=0.7, top_p=0.9),
    "Temperature 0.7, min_p 0.05": Sampling(temperature=0.7, min_p=0.05),
    "Temperature 1, top_n_sigma 1": Sampling(temperature=1, top_n_sigma=1),
    "Temperature 1, typical_p 0.9": Sampling(temperature=1, typical_p=0.9),
    "The same, with min_p 0.05": Sampling(temperature=1, typical_p=0.9, min_p=0.05),
    "Temperature 1, XTC at every draw": Sampling(temperature=1, xtc_probability=1),
    "Temperature 1, DRY over all tokens": Sampling(
        temperature=1, dry_multiplier=0.8, dry_penalty_last_n=ALL_TOKENS, dry_breakers=(_BREAKER,)
    ),
    "Qwen's: 0.7, top_k 20, top_p 0.8": _QWEN,
    "The same, with penalties": replace(_QWEN, presence_penalty=1.5, repetition_penalty=1.05),
    "The same, with typical_p, XTC and DRY": replace(
        _QWEN, typical_p=0.9, xtc_probability=1, dry_multiplier=0.8, dry_breakers=(_BREAKER,)
    ),
    "The same, with 5 logprobs": replace(_QWEN, top_logprobs=5),
}


def sampling() -> None:
    """Print the time to sample one token under each setting, from peaked and from flat logits."""
    random = np.random.default_rng(0)
    shapes = {
        # Probabilities that fall as a power of the rank, as a trained model's roughly do.
        "Peaked, ms": -2 * np.log(random.permutation(VOCABULARY) + 1, dtype=np.float32),
        "Flat, ms": random.standard_normal(VOCABULARY, np.float32),
    }
    most_tokens = np.packbits(random.random(VOCABULARY) < 0.98).tobytes()
    cases = [(name, settings, b"") for name, settings in SETTINGS.items()]
    cases.append(("The same, with a mask that allows 98%", _QWEN, most_tokens))
    print_table(
        f"Mean of {DRAWS} draws from {VOCABULARY:,} logits, after {HISTORY_TOKENS:,} tokens",
        ["Sampling", *shapes],
        (
            [name, *(f"{_draw_ms(logits, settings, mask):.2f}" for logits in shapes.values())]
            for name, settings, mask in cases
        ),
    )


def _draw_ms(logits: Logits, settings: Sampling, mask: bytes) -> float:
    """Return the mean time to sample one token from these logits, after a long history.

    `mask` has a bit for each token that is allowed, or is empty to allow all.
    """
    history = TokenHistory(1, HISTORY_TOKENS + DRAWS, VOCABULARY)
    tokens = np.random.default_rng(1).integers(VOCABULARY, size=HISTORY_TOKENS + DRAWS).tolist()
    if settings.dry_multiplier:  # DRY has the most to do when the text loops
        tokens = np.resize(tokens[:25], len(tokens)).tolist()
    history.append(Row(0, 0, tokens[:HISTORY_TOKENS]))
    times_s = []
    for position in range(HISTORY_TOKENS, len(tokens)):
        row = Row(0, position, [tokens[position]], settings, output_start=4096, mask=mask)
        history.append(row)
        start_s = time.perf_counter()
        list(sample_row(row, logits[None], history))
        times_s.append(time.perf_counter() - start_s)
    return 1e3 * statistics.mean(times_s)
