"""DRY, XTC and typical sampling, against libllama's own samplers on the same logits."""

import ctypes
from dataclasses import replace

import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.checkpoint import read_shape
from evener.pipeline.step import Row, Sampling
from gateway.engine.input_processor import GenerateRequest, InputProcessor
from testbed.models.tiny import write_gguf
from worker_svc.dry import apply_dry
from worker_svc.kv.token_history import TokenHistory
from worker_svc.sampler import _as_sampled, sample, sample_row

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def libllama_logits(samplers, logits, context=()):
    """Return the logits that a chain of samplers leaves, with -inf for the tokens it removes."""
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    for sampler in samplers:
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    for token in context:
        llama_cpp.llama_sampler_accept(chain, token)
    given = np.zeros(len(logits), CANDIDATE)
    given["id"] = np.arange(len(logits))
    given["logit"] = logits
    data = given.ctypes.data_as(llama_cpp.llama_token_data_p)
    array = llama_cpp.llama_token_data_array(data, len(logits), -1, False)
    llama_cpp.llama_sampler_apply(chain, ctypes.byref(array))
    left = np.frombuffer(ctypes.string_at(array.data, array.size * CANDIDATE.itemsize), CANDIDATE)
    llama_cpp.llama_sampler_free(chain)
    result = np.full_like(logits, -np.inf)
    result[left["id"]] = left["logit"]
    return result


def softmax(logits):
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return weights / weights.sum()


def libllama_probabilities(logits, sampling):
    samplers = [
        llama_cpp.llama_sampler_init_temp(sampling.temperature),
        llama_cpp.llama_sampler_init_top_k(sampling.top_k),
        llama_cpp.llama_sampler_init_typical(sampling.typical_p, 0),
        llama_cpp.llama_sampler_init_top_p(sampling.top_p, 0),
        llama_cpp.llama_sampler_init_min_p(sampling.min_p, 0),
        llama_cpp.llama_sampler_init_xtc(sampling.xtc_probability, sampling.xtc_threshold, 0, 1),
    ]
    return softmax(libllama_logits(samplers, logits))


@given(
    seed=st.integers(0, 2**32),
    vocabulary=st.sampled_from([5, 300]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0.7, 1.0]),
        top_k=st.sampled_from([0, 20]),
        typical_p=st.sampled_from([1.0, 0.9, 0.3, 0.0]),
        top_p=st.sampled_from([1.0, 0.8]),
        min_p=st.sampled_from([0.0, 0.05]),
        xtc_probability=st.sampled_from([0.0, 1.0]),
        xtc_threshold=st.sampled_from([0.0, 0.02, 0.1, 0.6]),
    ),
)
def test_typical_and_xtc_leave_libllamas_distribution(seed, vocabulary, sampling):
    logits = 2 * np.random.default_rng(seed).standard_normal(vocabulary, np.float32)
    expected = libllama_probabilities(logits, sampling)
    np.testing.assert_allclose(softmax(_as_sampled(logits, sampling, 0)), expected, atol=1e-5)
    assert all(expected[sample(logits, sampling, position)] for position in range(10))


@pytest.mark.parametrize("spread", [0.1, 1, 3, 6])
@pytest.mark.parametrize("share", [0, 0.2, 0.9, 0.999])
def test_a_large_vocabulary_keeps_the_tokens_that_sorting_it_would(spread, share):
    """libllama's sums in f32 drift at this size, so the oracle is the definition in f64."""
    logits = spread * np.random.default_rng(1).standard_normal(50_000, np.float32)
    probabilities = softmax(logits)
    surprisals = -np.log(probabilities)
    order = np.abs(surprisals - probabilities @ surprisals).argsort()
    count = probabilities[order].cumsum().searchsorted(share, "right") + 1
    banned = np.append(logits, np.float32(-np.inf))
    kept = np.flatnonzero(_as_sampled(banned, Sampling(1, typical_p=share), 0) > -np.inf)
    assert len(set(kept) ^ set(order[:count])) <= 2  # one that rounding moves at either edge


@pytest.mark.parametrize("typical_p", [0, 0.4, 0.95])
def test_draws_mix_the_distributions_with_and_without_xtc_by_its_probability(typical_p):
    logits = np.log(np.array([0.05, 0.5, 0.15, 0.28, 0.02], np.float32))
    sampling = Sampling(1, typical_p=typical_p, xtc_probability=0.3)
    off, on = (libllama_probabilities(logits, replace(sampling, xtc_probability=p)) for p in (0, 1))
    draws = [sample(logits, sampling, position) for position in range(3000)]
    assert np.bincount(draws, minlength=5) / 3000 == pytest.approx(0.7 * off + 0.3 * on, abs=0.025)


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    """A GGUF as the gateway reads it, and its vocabulary as libllama does."""

    def add_merges(metadata, _):
        merges = {"W": "a b", "X": "b :", "Y": ": Ċ", "Z": "h e"}  # each in a letter's place
        tokens = metadata["tokenizer.ggml.tokens"]
        metadata["tokenizer.ggml.tokens"] = [merges.get(x, x).replace(" ", "") for x in tokens]
        metadata["tokenizer.ggml.merges"] = list(merges.values())
        metadata["tokenizer.ggml.tokens"][0] = "<eos>"  # which both know by its name
        del metadata["tokenizer.ggml.eos_token_id"]  # libllama refuses the type that it gets

    (path,) = write_gguf(tiny(), tmp_path_factory.mktemp("dry") / "tiny.gguf", edit=add_merges)
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    loaded = llama_cpp.llama_model_load_from_file(bytes(path), options)
    assert loaded
    inputs = InputProcessor(str(path), read_shape(str(path), "none"))
    yield inputs, llama_cpp.llama_model_get_vocab(loaded)
    llama_cpp.llama_model_free(loaded)


@given(
    words=st.lists(
        st.sampled_from(["a", "b", "ab", "aaaaaa", " the", ":", "\n", "xy"]),
        min_size=1,
        max_size=40,
    ),
    copies=st.integers(1, 30),
    breakers=st.sampled_from([[], ["\n", ":"], ["xy", "h"], ["ba", "b:a", "he:"]]),
    base=st.sampled_from([1, 1.01, 1.75]),
    allowed=st.sampled_from([0, 1, 2, 6]),
    window=st.sampled_from([0, 3, 64, 4096]),
)
def test_dry_gives_libllamas_logits(model, words, copies, breakers, base, allowed, window):
    inputs, vocabulary = model
    asked = GenerateRequest(
        "".join(words * copies + words[:3]),
        dry_multiplier=0.8,
        dry_base=base,
        dry_allowed_length=allowed,
        dry_penalty_last_n=window,
        dry_sequence_breakers=breakers,
    )
    request, _ = inputs.prepare(asked, "id", 10**5)
    logits = np.zeros(llama_cpp.llama_vocab_n_tokens(vocabulary), np.float32)
    texts = (ctypes.c_char_p * len(breakers))(*map(str.encode, breakers))
    dry = llama_cpp.llama_sampler_init_dry(
        vocabulary, 0.8, base, allowed, window, texts, len(breakers)
    )
    expected = libllama_logits([dry], logits, request.prompt)
    apply_dry(logits, np.array(request.prompt, np.uint32), request.sampling)
    # Each stops the penalty from overflowing at its own size. libllama's base is an f32.
    np.testing.assert_allclose(logits.clip(-1e37), expected.clip(-1e37), rtol=1e-4)


@given(st.integers(0, 2**32))
def test_drafts_change_no_draw(seed):
    sampling = Sampling(1, seed=seed, typical_p=0.9, xtc_probability=0.5, dry_multiplier=2)
    logits = np.random.default_rng(seed).standard_normal((30, 3), np.float32)
    history = TokenHistory(1, 31, 3)
    tokens = [0]
    for position, scores in enumerate(logits):
        row = Row(0, position, tokens[-1:], sampling)
        history.append(row)
        tokens += [each.token for each in sample_row(row, scores[None], history)]
    drafted = Row(0, 0, tokens[:-1], sampling)
    assert [each.token for each in sample_row(drafted, logits, history)] == tokens[1:]
