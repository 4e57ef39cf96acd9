"""Every family, on torch and on ggml's CPU, against transformers in f32."""

import random
from itertools import pairwise

import numpy as np
import pytest

from evener.checkpoint import open_checkpoint
from evener.models import FAMILIES
from evener.pipeline.step import Copy, Free, Lane, Row, Sampling, Step
from testbed.models.settings import OPTIONS, VARIANTS
from testbed.stages import Stages, assert_matches, finish, relative_error, step_of
from worker_svc.backends.ggml import attention, weights
from worker_svc.hardware.devices import Cpu, TorchDevice

BACKENDS = {"torch": lambda: TorchDevice(1, "cpu"), "ggml": lambda: Cpu(1)}
LAYERS = 4


def prompt(length, seed=0):
    """End-of-text tokens are common in it, since they cut n-grams."""
    return random.Random(seed).choices([*range(258), *[1] * 30], k=length)


def load(model, backend, split=(), quantize="none", **changes):
    checkpoint = open_checkpoint(str(model.path), quantize)
    return Stages(BACKENDS[backend](), checkpoint, split, context=512, chunk=512, **changes)


@pytest.fixture(params=FAMILIES)
def model(request, tiny):
    return tiny(request.param)


@pytest.mark.parametrize("backend", BACKENDS)
class TestLogitsMatchTransformers:
    def test_on_a_whole_prompt(self, model, backend):
        tokens = prompt(300)
        assert_matches(load(model, backend).logits((0, 0, tokens)), model.logits(tokens))

    @pytest.mark.parametrize("chunk", [1, 5, 16, 32])
    def test_in_chunks(self, model, backend, chunk):
        stages, tokens = load(model, backend), prompt(70)
        parts = [stages.logits((1, at, tokens[at : at + chunk])) for at in range(0, 70, chunk)]
        assert_matches(np.concatenate(parts), model.logits(tokens))

    def test_in_tiles_and_in_decode_across_the_padding_of_the_cache(
        self, model, backend, monkeypatch
    ):
        monkeypatch.setattr(attention, "attention_tile", lambda kv_tokens: 48)
        stages, tokens, cuts = load(model, backend), prompt(300), [0, 130, *range(254, 260), 300]
        parts = [stages.logits((2, at, tokens[at:end])) for at, end in pairwise(cuts)]
        assert_matches(np.concatenate(parts), model.logits(tokens))

    def test_in_decode_while_slots_join_leave_and_bring_drafts(self, model, backend):
        stages, prompts = load(model, backend, spec=2), [prompt(20, seed) for seed in range(3)]
        expected, done = [model.logits(tokens) for tokens in prompts], [0, 0, 0]
        for sizes in [{2: 1}, {0: 1, 2: 1}, {1: 3}, {2: 1, 1: 1}, {1: 1, 0: 2}, {0: 1}] * 4:
            rows = [(s, done[s], prompts[s][done[s] : done[s] + n]) for s, n in sizes.items()]
            wanted = [expected[slot][at : at + len(new)] for slot, at, new in rows]
            assert_matches(stages.logits(*rows, drafts=True), np.concatenate(wanted))
            for slot, count in sizes.items():
                done[slot] += count

    def test_for_just_the_tokens_that_sample(self, model, backend):
        (stage,), tokens = load(model, backend).stages, prompt(30)
        assert not len(stage.run_whole(step_of((0, 0, tokens[:9]))))
        step = step_of((1, 0, tokens[:5]), (0, 9, tokens[9:], Sampling()))
        assert_matches(stage.run_whole(step), model.logits(tokens)[-1:])

    def test_in_ragged_batches(self, model, backend):
        stages, prompts = load(model, backend), [prompt(40, seed) for seed in range(3)]
        done, parts = [0, 0, 0], [[], [], []]
        for sizes in [(20, 1, 7), (1, 1, 1), (1, 30, 2), (18, 8, 30)]:
            rows = [(s, done[s], prompts[s][done[s] : done[s] + n]) for s, n in enumerate(sizes)]
            for slot, logits in enumerate(np.split(stages.logits(*rows), np.cumsum(sizes)[:-1])):
                parts[slot].append(logits)
                done[slot] += len(logits)
        for tokens, got in zip(prompts, parts, strict=True):
            assert_matches(np.concatenate(got), model.logits(tokens))

    @pytest.mark.parametrize("split", [(1,), (2,), (3,), (1, 2, 3)], ids=str)
    def test_split_at_every_layer(self, model, backend, split):
        stages, tokens = load(model, backend, split), prompt(30)
        got = np.concatenate(
            [stages.logits((0, 0, tokens[:29])), stages.logits((0, 29, tokens[29:]))]
        )
        assert_matches(got, model.logits(tokens))

    def test_resumed_in_another_slot_from_a_parked_prefix(self, model, backend):
        stages, first = load(model, backend, (2,)), prompt(40)
        second = first[:25] + prompt(10, seed=1)
        stages.logits((0, 0, first[:25], None, "", (25,)))
        stages.logits((0, 25, first[25:], None, "", (25,)))
        stages.logits((0, 0, prompt(50, seed=2)), commands=(Copy(0, 7, 40),))
        got = stages.logits((2, 25, second[25:]), commands=(Copy(7, 2, 25), Free(7)))
        assert_matches(got, model.logits(second)[25:])

    def test_rewound_in_its_own_slot(self, model, backend):
        stages, tokens = load(model, backend), prompt(40)
        stages.logits((0, 0, tokens[:30], None, "", (30,)))
        stages.logits((0, 30, prompt(20, seed=1), None, "", (30,)))
        assert_matches(stages.logits((0, 30, tokens[30:])), model.logits(tokens)[30:])

    def test_when_another_step_runs_between_its_layers(self, model, backend):
        stages, tokens = load(model, backend), prompt(40)
        (stage,) = stages.stages
        paused = stage.run(Step(1, Lane.LONG, (Row(0, 0, tokens),)), None, all_logits=True)
        for position in range(LAYERS - 1):
            next(paused)
            stages.logits((1, position, [position]))
        assert_matches(finish(paused), model.logits(tokens))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("option", [name for name in VARIANTS | OPTIONS if name not in FAMILIES])
def test_other_choices_within_a_family_match_transformers(tiny, option, backend):
    model, tokens = tiny(option), prompt(300)
    assert_matches(load(model, backend).logits((0, 0, tokens)), model.logits(tokens))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [13, 254, 300])
def test_a_window_outlasts_rejected_drafts_and_parking_once_its_ring_has_wrapped(
    tiny, backend, window
):
    model, tokens = tiny("gpt_oss", sliding_window=window), prompt(560)
    checkpoint, expected = open_checkpoint(str(model.path), "none"), model.logits(tokens)
    stages = Stages(BACKENDS[backend](), checkpoint, (1,), context=1024, chunk=512, spec=2)
    assert_matches(stages.logits((0, 0, tokens[:509])), expected[:509])
    for at in range(509, 515):
        got = stages.logits((0, at, [tokens[at], 5, 5]), drafts=True)
        assert_matches(got[:1], expected[at : at + 1])
    stages.logits((0, 0, prompt(9, 1)), commands=(Copy(0, 7, 515),))
    got = stages.logits((1, 515, tokens[515:]), commands=(Copy(7, 1, 515), Free(7)))
    assert_matches(got, expected[515:])


@pytest.mark.parametrize("quantize", ["q4_k", "q8_0"])
@pytest.mark.parametrize("variant", ["granitemoe", "llama"])
@pytest.mark.parametrize("tokens", [1, 3, 61, 70])
def test_quantised_products_match_the_dequantised_weights(
    tiny, variant, quantize, tokens, monkeypatch
):
    monkeypatch.setattr(weights, "_SLAB_ROWS", 96)
    # Every expert is routed to, so that rounding cannot change which ones are.
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    model = tiny(variant, **sizes, num_local_experts=4, num_experts_per_tok=4)
    tuned, reference = (
        load(model, backend, quantize=quantize, kv="f16").logits((0, 0, prompt(tokens)))
        for backend in ("ggml", "torch")
    )
    # Five products lie in series, and ggml rounds the input of each to 8 bits.
    assert relative_error(tuned, reference) < 0.05
    original = model.logits(prompt(tokens))
    assert relative_error(reference, original) < {"q4_k": 0.25, "q8_0": 0.04}[quantize]
