"""Every family, on every CPU back end, against transformers in f32."""

import random
from itertools import pairwise

import pytest
import torch

from evener.checkpoint import open_checkpoint
from evener.pipeline.step import Copy, Free, Lane, Row, Step
from tests.support.tiny import VARIANTS
from tests.worker_svc.stages import finish
from worker_svc.kernels.cpu import attention, products, weights
from worker_svc.kernels.cpu import backend as cpu
from worker_svc.kernels.reference import ReferenceBackend
from worker_svc.models import ModelSlice
from worker_svc.places import Places
from worker_svc.stage import Stage

BACKENDS = {"reference": ReferenceBackend, "ggml": lambda: cpu.CpuBackend(threads=2)}
LAYERS = 4


def prompt(length, seed=0):
    """End-of-text tokens are common in it, since they cut n-grams."""
    return random.Random(seed).choices([*range(258), *[1] * 30], k=length)


class Stages:
    def __init__(self, path, backend, split=(), quantize="none", kv="f32"):
        checkpoint = open_checkpoint(str(path), quantize)
        cuts = [0, *split, checkpoint.config.layers]
        self.stages = [
            Stage(ModelSlice(checkpoint, range(a, b), BACKENDS[backend](), Places(3, 512, kv)))
            for a, b in pairwise(cuts)
        ]

    def logits(self, *rows, commands=()):
        step, x = Step(1, Lane.LONG, tuple(Row(*row) for row in rows), commands), None
        for stage in self.stages:
            x = finish(stage.run(step, x))
        return self.stages[-1].model.logits(x)


def assert_close(actual, expected):
    assert expected.std() > 0.1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture(params=VARIANTS)
def model(request, tiny):
    return tiny(request.param)


@pytest.mark.parametrize("backend", BACKENDS)
class TestLogitsMatchTransformers:
    def test_on_a_whole_prompt(self, model, backend):
        tokens = prompt(300)
        assert_close(Stages(model.path, backend).logits((0, 0, tokens)), model.logits(tokens))

    @pytest.mark.parametrize("chunk", [1, 5, 16, 32])
    def test_in_chunks(self, model, backend, chunk, monkeypatch):
        monkeypatch.setattr(attention, "_KEY_BLOCK_TOKENS", 24)
        stages, tokens = Stages(model.path, backend), prompt(70)
        parts = [stages.logits((1, at, tokens[at : at + chunk])) for at in range(0, 70, chunk)]
        assert_close(torch.cat(parts), model.logits(tokens))

    def test_in_ragged_batches(self, model, backend):
        stages, prompts = Stages(model.path, backend), [prompt(40, seed) for seed in range(3)]
        done, parts = [0, 0, 0], [[], [], []]
        for sizes in [(20, 1, 7), (1, 1, 1), (1, 30, 2), (18, 8, 30)]:
            rows = [(s, done[s], prompts[s][done[s] : done[s] + n]) for s, n in enumerate(sizes)]
            for slot, logits in enumerate(stages.logits(*rows).split(sizes)):
                parts[slot].append(logits)
                done[slot] += len(logits)
        for tokens, got in zip(prompts, parts, strict=True):
            assert_close(torch.cat(got), model.logits(tokens))

    @pytest.mark.parametrize("split", [(1,), (2,), (3,), (1, 2, 3)], ids=str)
    def test_split_at_every_layer(self, model, backend, split):
        stages, tokens = Stages(model.path, backend, split), prompt(30)
        got = torch.cat([stages.logits((0, 0, tokens[:29])), stages.logits((0, 29, tokens[29:]))])
        assert_close(got, model.logits(tokens))

    def test_resumed_in_another_slot_from_a_parked_prefix(self, model, backend):
        stages, first = Stages(model.path, backend, (2,)), prompt(40)
        second = first[:25] + prompt(10, seed=1)
        stages.logits((0, 0, first[:25], None, "", (25,)))
        stages.logits((0, 25, first[25:], None, "", (25,)))
        stages.logits((0, 0, prompt(50, seed=2)), commands=(Copy(0, 7, 40),))
        got = stages.logits((2, 25, second[25:]), commands=(Copy(7, 2, 25), Free(7)))
        assert_close(got, model.logits(second)[25:])

    def test_rewound_in_its_own_slot(self, model, backend):
        stages, tokens = Stages(model.path, backend), prompt(40)
        stages.logits((0, 0, tokens[:30], None, "", (30,)))
        stages.logits((0, 30, prompt(20, seed=1), None, "", (30,)))
        assert_close(stages.logits((0, 30, tokens[30:])), model.logits(tokens)[30:])

    def test_when_another_step_runs_between_its_layers(self, model, backend):
        stages, tokens = Stages(model.path, backend), prompt(40)
        (stage,) = stages.stages
        paused = stage.run(Step(1, Lane.LONG, (Row(0, 0, tokens),)), None)
        for position in range(LAYERS - 1):
            next(paused)
            stages.logits((1, position, [position]))
        assert_close(stage.model.logits(finish(paused)), model.logits(tokens))


@pytest.mark.parametrize("quantize", ["q4_k", "q8_0"])
@pytest.mark.parametrize("variant", ["granitemoe", "llama"])
@pytest.mark.parametrize("tokens", [1, 3, 61, 70])
def test_quantised_products_match_the_dequantised_weights(
    tiny, variant, quantize, tokens, monkeypatch
):
    monkeypatch.setattr(weights, "_SLAB_ROWS", 96)
    monkeypatch.setattr(products, "_SLAB_VALUES", 96 * 256)
    # Every expert is routed to, so that rounding cannot change which ones are.
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    model = tiny(variant, **sizes, num_local_experts=4, num_experts_per_tok=4)
    tuned, reference = (
        Stages(model.path, backend, quantize=quantize, kv="f16").logits((0, 0, prompt(tokens)))
        for backend in ("ggml", "reference")
    )
    # Five products lie in series, and ggml rounds the input of each to 8 bits.
    assert (tuned - reference).norm() < 0.05 * reference.norm()
    original = model.logits(prompt(tokens))
    assert (reference - original).norm() < {"q4_k": 0.25, "q8_0": 0.04}[quantize] * original.norm()
