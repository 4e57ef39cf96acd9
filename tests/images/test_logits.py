"""Prompts with two images, on real stages, against transformers' whole vision-language models."""

import functools
from itertools import pairwise

import numpy as np
import pytest

from evener.checkpoint import open_checkpoint
from evener.pipeline.images import ImagePart, chunk_end, image_tokens, is_image
from evener.pipeline.step import Copy, Row
from testbed.pictures import noise
from testbed.stages import Stages, assert_matches, family_model, prompt
from worker_svc.backends.ggml.moe import ResidentExperts
from worker_svc.hardware.devices import Cpu, TorchDevice

FAMILIES = ["qwen4_exp", "qwen3_5_moe", "qwen3_5", "gemma4"]
SIZES = {"context": 512, "chunk": 512}


class Case:
    """A wide image, and a tall one that lies across position 256, where attention's tiles end."""

    def __init__(self, model):
        images = noise((224, 96), seed=1), noise((128, 288), seed=2)
        self.checkpoint = open_checkpoint(str(model.path), "none")
        self.tokens = prompt(9) + model.tokens(images[0])
        self.tokens += prompt(238 - len(self.tokens), seed=1) + model.tokens(images[1])
        self.after_images = len(self.tokens)
        self.tokens += prompt(14, seed=2)
        self.expected = model.logits(self.tokens, images).numpy()
        self._embeddings = np.concatenate([model.embeddings(image) for image in images])

    def row(self, start, end, slot=0):
        first, last = (is_image(self.tokens[:at]).sum() for at in (start, end))
        embeddings = self._embeddings[first:last] if last > first else None
        return Row(slot, start, self.tokens[start:end], embeddings=embeddings)

    def run(self, stages, cuts, slot=0):
        return np.concatenate([stages.logits(self.row(*each, slot)) for each in pairwise(cuts)])

    def chunks(self, size, end):
        """Return the cuts that the scheduler would make."""
        cuts = [0]
        while cuts[-1] < end:
            cuts.append(chunk_end(self.tokens, cuts[-1], min(end, cuts[-1] + size)))
        return cuts


@pytest.fixture(scope="module")
def cases(tiny_vision):
    return functools.cache(lambda family: Case(tiny_vision(family)))


@pytest.fixture(params=FAMILIES)
def case(request, cases):
    return cases(request.param)


@pytest.mark.parametrize("backend", ["ggml", "torch"])
def test_a_whole_prompt_matches(case, backend):
    hardware = Cpu(1) if backend == "ggml" else TorchDevice(1, "cpu")
    stages = Stages(hardware, case.checkpoint, **SIZES)
    assert_matches(case.run(stages, [0, len(case.tokens)]), case.expected)


def test_chunks_and_then_decode_steps_match_over_three_stages(case):
    stages = Stages(Cpu(1), case.checkpoint, split=(1, 3), **SIZES)
    decoded = range(case.after_images + 1, len(case.tokens) + 1)
    cuts = [*case.chunks(23, case.after_images), *decoded]
    assert_matches(case.run(stages, cuts), case.expected)


def test_a_chunk_that_runs_in_tiles_matches(case, monkeypatch):
    monkeypatch.setattr(ResidentExperts, "tile_tokens", 85)
    stages = Stages(Cpu(1), case.checkpoint, split=(2,), **SIZES)
    assert_matches(case.run(stages, [0, len(case.tokens)]), case.expected)


def test_a_conversation_resumes_between_its_images_after_being_parked(case):
    stages = Stages(Cpu(1), case.checkpoint, split=(2,), **SIZES)
    parked = 3
    case.run(stages, [0, 150])
    stages.logits((0, 0, prompt(200, seed=3)), commands=(Copy(0, parked, 150),))
    stages.logits(commands=(Copy(parked, 1, 150),))
    end = len(case.tokens)
    assert_matches(case.run(stages, [150, end - 1, end], slot=1), case.expected[150:])


@pytest.mark.parametrize("family", ["qwen4_exp", "qwen3_5_moe"])
def test_a_draft_layer_follows_an_image_and_changes_no_logits(tmp_path, family):
    model = family_model(tmp_path, family, has_draft=True)
    tokens = [*image_tokens([ImagePart("a", 3, 5), ImagePart("b")], b"", lambda _: [1, 2])]
    embeddings = np.random.default_rng(0).standard_normal((15, model.config.hidden), np.float32)

    def logits(stages):
        stages.logits(Row(0, 0, tokens[:9], next_token=tokens[9], embeddings=embeddings[:7]))
        stages.logits(Row(0, 9, tokens[9:], next_token=3, embeddings=embeddings[7:]))
        return stages.logits((0, len(tokens), [3]))

    drafting = Stages(Cpu(1), model, spec=3, draft="auto")
    assert drafting.stages[0]._mtp
    assert_matches(logits(drafting), logits(Stages(Cpu(1), model)))
