"""The typical, top-p, min-p and XTC samplers rule tokens out by their probabilities."""

import numpy as np
from numpy.typing import NDArray

from evener.pipeline.step import Sampling

Floats = NDArray[np.float32]

_MIN_LOG_WEIGHT = -200  # its weight is 0 in f32, and unlike -inf it can be multiplied by that
_MAX_SORTED_TOKENS = 4096
_SAMPLE_TOKENS = 2048
_HEAVY_RATIO = 16  # of a token's weight to the mean, above which no sample may stand for it


def truncated_weights(log_weights: Floats, sampling: Sampling, applies_xtc: bool) -> Floats:
    """Return each token's weight after typical, top-p, min-p and XTC sampling, or 0 if ruled out.

    `log_weights` are unnormalised log probabilities, and are overwritten. If `applies_xtc`, all the
    tokens that reach XTC's threshold are ruled out, but for the least likely of them.
    """
    weights: Floats = np.exp(log_weights)
    if sampling.typical_p < 1:
        distances = distances_from_entropy(log_weights, weights)
        weights *= distances <= _weighted_quantile(distances, weights, sampling.typical_p)
    if sampling.top_p < 1:
        keys = np.negative(weights, out=log_weights)
        weights *= keys <= _weighted_quantile(keys, weights, sampling.top_p)
    if sampling.min_p:
        weights *= weights >= sampling.min_p * weights.max()
    if applies_xtc:
        likely = np.flatnonzero(weights >= sampling.xtc_threshold * weights.sum())
        likely = likely[weights[likely] > 0]
        if len(likely):
            weights[np.delete(likely, weights[likely].argmin())] = 0
    return weights


def distances_from_entropy(log_weights: Floats, weights: Floats) -> Floats:
    """Return how far each token's surprisal is from the mean. This overwrites `log_weights`."""
    mean = np.einsum("i,i", weights, log_weights) / weights.sum()
    if np.isnan(mean):  # from a banned token
        np.maximum(log_weights, _MIN_LOG_WEIGHT, out=log_weights)
        mean = np.einsum("i,i", weights, log_weights) / weights.sum()
    log_weights -= mean
    return np.abs(log_weights, out=log_weights)


def _weighted_quantile(keys: Floats, weights: Floats, share: float) -> np.float32:
    """Return the least key at which the tokens up to it hold more than `share` of the weight.

    A sample brackets the answer, so that only the tokens in the bracket need sorting. The result
    is exact, since all are sorted if the bracket turns out to miss.
    """
    total = float(weights.sum())
    mass = share * total
    if len(keys) > _MAX_SORTED_TOKENS:
        low, high = _bracket(keys, weights, mass, total)
        is_below = keys < low
        rest = mass - float((weights * is_below).sum())
        inside = np.flatnonzero((keys <= high) ^ is_below)
        held = float(weights[inside].sum())
        if 0 <= rest < held and 2 * len(inside) < len(keys):
            return _weighted_quantile(keys[inside], weights[inside], rest / held)
    key: np.float32 = _keys_at(keys, weights, [mass])[0]
    return key


def _bracket(keys: Floats, weights: Floats, mass: float, total: float) -> Floats:
    """Estimate a low and a high key between which the weight, summed in key order, passes `mass`.

    `total` is the sum of `weights`. Heavy tokens count exactly, and the light ones are estimated
    from an evenly spaced sample.
    """
    floor = _HEAVY_RATIO * total / len(keys)
    heavy = np.flatnonzero(weights > floor)
    stride = len(keys) // _SAMPLE_TOKENS
    light = stride * np.flatnonzero(weights[::stride] <= floor)
    stood_for = stride * weights[light]
    estimates = np.concatenate([weights[heavy], stood_for])
    scale = estimates.sum() / total
    error = 1.5 * np.sqrt(np.square(stood_for).sum())  # at least three standard errors
    masses = [scale * mass - error, scale * mass + error]
    return _keys_at(keys[np.concatenate([heavy, light])], estimates, masses)


def _keys_at(keys: Floats, weights: Floats, masses: list[float]) -> Floats:
    """Return the key at which the weight, summed in the keys' order, passes each of `masses`."""
    order = keys.argsort()
    totals = weights[order].cumsum(dtype=np.float64)
    found: Floats = keys[order[np.minimum(totals.searchsorted(masses, "right"), len(keys) - 1)]]
    return found
