import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from evener.errors import InputError
from evener.pipeline.step import Row, Sampling
from worker_svc.kv.token_history import TokenHistory
from worker_svc.sampler import sample, sample_row

PROBABILITIES = np.array([0.05, 0.5, 0.15, 0.3])


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 0.5}, PROBABILITIES**2),
        ({"temperature": 1, "top_k": 3}, [0, 0.5, 0.15, 0.3]),
        ({"temperature": 1, "top_k": 99}, PROBABILITIES),
        ({"temperature": 1, "top_p": 0.7}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 1, "min_p": 0.4}, [0, 0.5, 0, 0.3]),
        ({"temperature": 1, "min_p": 1}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_p": 0.85, "min_p": 0.2}, [0, 0.5, 0.15, 0.3]),
        ({"temperature": 1, "top_n_sigma": 1}, [0, 0.5, 0, 0.3]),  # the deviation is 0.86
        ({"temperature": 1, "top_n_sigma": 2, "top_k": 3}, [0, 0.5, 0.15, 0.3]),
    ],
)
def test_draws_follow_the_distribution_asked_for(settings, weights):
    logits = np.log(PROBABILITIES).astype(np.float32)
    draws = [sample(logits, Sampling(**settings, seed=1), position) for position in range(3000)]
    shares = np.bincount(draws, minlength=4) / len(draws)
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.025)
    assert not shares[np.equal(weights, 0)].any()


def draw(logits, tokens, sampling, output_start=0, mask=b""):
    row = Row(0, 0, tokens, sampling, output_start=output_start, mask=mask)
    history = TokenHistory(1, len(tokens), len(logits))
    history.append(row)
    (sampled,) = sample_row(row, np.array([logits], np.float32), history)
    return sampled


@given(
    seed=st.integers(0, 2**32),
    vocabulary=st.sampled_from([12, 2500]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.5, 1.0, 2.0]),
        top_k=st.sampled_from([0, 5]),
        top_p=st.sampled_from([1.0, 0.8]),
        min_p=st.sampled_from([0.0, 0.05, 0.3]),
        presence_penalty=st.sampled_from([0, 1.5, -1]),
        frequency_penalty=st.sampled_from([0, 0.7, -0.2]),
        repetition_penalty=st.sampled_from([1.0, 1.8, 0.6]),
        logit_bias=st.sampled_from([((1, 0.0),), ((2, 3.0), (5, -4.0))]),
        repeat_last_n=st.sampled_from([None, 0, 3, 9]),
    ),
)
def test_each_draw_is_where_the_processors_of_transformers_put_it(seed, vocabulary, sampling):
    rng = np.random.default_rng(seed)
    logits = 2 * rng.standard_normal(vocabulary, np.float32)
    tokens = rng.integers(12, size=11).tolist()
    start = 0 if sampling.repeat_last_n is None else len(tokens) - sampling.repeat_last_n
    ids, scores = torch.tensor([tokens])[:, start:], torch.tensor(logits[None])
    biases = {(token,): bias for token, bias in sampling.logit_bias}
    scores = transformers.SequenceBiasLogitsProcessor(biases)(ids, scores)
    scores = transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty)(ids, scores)
    for token, times in Counter(tokens[max(4, start) :]).items():  # OpenAI's formula
        scores[0, token] -= times * sampling.frequency_penalty + sampling.presence_penalty
    for warper in (
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or vocabulary),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ):
        scores = warper(ids, scores)
    expected = scores[0].double().softmax(0).numpy()
    for each in range(20):
        uniform = np.random.default_rng([each, len(tokens)]).random()
        token = draw(logits, tokens, replace(sampling, seed=each), output_start=4).token
        assert expected[token]
        if sampling.top_p == 1:  # or else it may have taken several random numbers
            assert expected[:token].sum() - 1e-5 < uniform < expected[: token + 1].sum() + 1e-5


@pytest.mark.parametrize(
    ("mask", "token"), [(b"", 11), (b"\x06", 2), (b"\x01\x02", 9), (b"\x01\xf0\xff", 0)]
)
def test_a_mask_of_any_length_leaves_only_the_tokens_that_it_names(mask, token):
    for sampling in (Sampling(), Sampling(temperature=0.01, top_k=3, logit_bias=((99, 5),))):
        assert draw(range(12), [0], sampling, mask=mask).token == token


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, -3e38])
def test_logprobs_are_finite_whatever_the_logits(odd):
    sampling = Sampling(
        temperature=1, top_p=0.9, min_p=0.1, top_logprobs=20, top_k=2, top_n_sigma=1
    )
    logprobs = draw([0, odd, 1], [0], sampling).logprobs
    assert len(logprobs.top) == 3
    json.dumps([logprobs.chosen, logprobs.top], allow_nan=False)


@given(st.lists(st.tuples(*[st.integers(0, 6)] * 3), max_size=20))
def test_counts_stay_true_as_a_slot_grows_and_goes_back(moves):
    history, tokens = TokenHistory(1, 200, 7), []
    for back, token, start in moves:
        del tokens[max(0, len(tokens) - back // 3) :]
        history.append(Row(0, len(tokens), [token, back]))
        tokens += [token, back]
        end = len(tokens) - token % 2
        counts = history.count(0, start // 3, end)
        assert dict(zip(*counts, strict=True)) == Counter(tokens[start // 3 : end])


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": np.nan},
        {"min_p": 1.5},
        {"repetition_penalty": 0},
        {"top_logprobs": 21},
        {"logit_bias": ((1, np.inf),)},
        {"logit_bias": ((-1, 1),)},
    ],
    ids=str,
)
def test_a_setting_out_of_range_is_refused_by_name(settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        Sampling(**settings)


def test_a_banned_token_is_never_drawn_and_leaves_top_n_sigma_on():
    sampling = Sampling(temperature=100, top_n_sigma=1, logit_bias=((4, -np.inf),))
    drawn = {draw([0, 0, 9, 10, 50], [0], replace(sampling, seed=n)).token for n in range(40)}
    assert drawn == {2, 3}


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_probabilities_after_sampling_are_those_that_transformers_leaves(temperature):
    logits = np.random.default_rng(1).standard_normal(16, np.float32)
    sampling = Sampling(temperature, 0.9, 9, min_p=0.1, top_logprobs=16, post_sampling_probs=True)
    scores = torch.tensor(logits[None]).index_fill(1, torch.tensor([0]), -np.inf)  # the mask's
    for warper in (
        transformers.TemperatureLogitsWarper(temperature or 1e-6),
        transformers.TopKLogitsWarper(9),
        transformers.TopPLogitsWarper(0.9),
        transformers.MinPLogitsWarper(0.1),
    ):
        scores = warper(None, scores)
    top = dict(draw(logits, [0], sampling, mask=b"\xfe\xff").logprobs.top)
    found = np.exp([top[token] for token in range(16)])
    np.testing.assert_allclose(found, scores[0].softmax(0), atol=1e-6)
