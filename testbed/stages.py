"""Run real stages in this process, on small random models."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np

from evener.checkpoint import open_checkpoint
from evener.checkpoint.convert import write_gguf
from evener.checkpoint.formats import F32
from evener.checkpoint.gguf_file import TensorInfo, read_header
from evener.models import config_for
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Copy, Lane, Row, Step
from testbed.models.random_gguf import FAMILY_CONFIGS, write_model
from worker_svc.backends.interface import finish as finish
from worker_svc.backends.storage import read_bytes
from worker_svc.hardware.devices import TorchDevice
from worker_svc.loader import load_stage
from worker_svc.probe.random_model import write_random_model

_ARRAYS = list, tuple
SMALL = {
    "architecture": "granitemoe",
    "layers": 3,
    "hidden": 64,
    "feed_forward": 32,
    "heads": 2,
    "kv_heads": 1,
    "head_dim": 64,
    "vocabulary": 64,
    "trained_context": 512,
    "experts": 8,
    "top_k": 2,
    "residual_scale": 0.7,
}


def small_model(folder, formats=None, **sizes):
    """Write a small random Granite MoE as a GGUF in `folder`, and return it as a checkpoint.

    `formats` has ggml's types by tensor role, and is F32 by default. `sizes` change its config.
    """
    config = config_for(**SMALL | sizes)
    path = write_random_model(folder / "random.gguf", config, formats or {"": "F32"})
    return open_checkpoint(str(path), "none")


def family_model(folder, family, formats=None, has_draft=False, **changes):
    """Write a small random model of this family in `folder`, and return it as a checkpoint.

    `formats` has ggml's types by tensor role, and is F32 by default. `has_draft` adds a draft (MTP)
    layer, and `changes` are made to the family's config.
    """
    config = FAMILY_CONFIGS[family].model_copy(update=changes)
    path = write_model(folder / f"{family}.gguf", config, formats or {"": "F32"}, has_draft)
    return open_checkpoint(str(path), "none")


def rewritten(model, settings=None, added=None):
    """Write a changed copy of the checkpoint's GGUF beside it, and return that checkpoint.

    `settings` has new values for metadata keys, without the architecture's prefix, and None removes
    a key. `added` has further f32 tensors by name.
    """
    path, config = model.tensors["token_embd.weight"].path, model.config
    header = read_header(path)
    metadata = {  # a list is written as 32-bit integers
        key: (list if type(value[0]) is int else tuple)(value) if type(value) in _ARRAYS else value
        for key, value in header.metadata.items()
        if key != "general.architecture"
    }
    metadata |= {f"{config.architecture}.{key}": value for key, value in (settings or {}).items()}
    tensors = [(info, [read_bytes(info)]) for info in header.tensors.values()]
    for name, values in (added or {}).items():
        tensors.append((TensorInfo(name, values.shape, F32), [values.view(np.uint8)]))
    path = path.with_stem("rewritten")
    write_gguf(path, config.model_copy(update={"rope_divisors": ()}), tensors, metadata)
    return open_checkpoint(str(path), "none")


def with_scales(model):
    """Return a copy of the checkpoint with random scale tensors, as NVFP4 and FP8 files have.

    Each matrix that is not f32, or each of its experts, gets a `scale` and an `input_scale`.
    """
    rng, added = np.random.default_rng(0), {}
    for name, tensor in model.tensors.items():
        if len(tensor.shape) > 1 and tensor.format != F32 and name != "token_embd.weight":
            for kind in "scale", "input_scale":
                values = rng.uniform(0.5, 1.5, tensor.shape[0] if "_exps" in name else 1)
                added[name.replace("weight", kind)] = values.astype(np.float32)
    return rewritten(model, added=added)


def expert_bytes(model, layers=slice(None)):
    return sum(layer.experts * layer.expert_bytes for layer in model.shape.layers[layers])


def spec_for(model, first=0, end=None, cached=1.0, **changes):
    """Return the spec of a stage for the layers from `first` up to `end`, by default all.

    `cached` is the share of its experts that its cache may hold. `changes` set other fields.
    """
    end = end or model.config.layers
    fields = {
        "pipeline_id": "test",
        "model": str(model.tensors["token_embd.weight"].path),
        "quantize": "none",
        "first_layer": first,
        "end_layer": end,
        "slots": 3,
        "context": 256,
        "kv": "f32",
        "next_worker": "",
        "overtake_share": 0.5,
        "chunk": 64,
        "cache_bytes": int(cached * expert_bytes(model, slice(first, end))),
    }
    return StageSpec(**fields | changes)


def prompt(length, seed=0):
    return random.Random(seed).choices(range(SMALL["vocabulary"]), k=length)


def step_of(*rows, commands=(), drafts=False):
    """Return a step of these rows, each a `Row` or a tuple of a slot, a position and tokens.

    It is a decode step if each row has one token, or if `drafts` says that the rest are drafts.
    """
    rows = tuple(row if isinstance(row, Row) else Row(*row) for row in rows)
    lane = Lane.DECODE if drafts or all(len(row.tokens) == 1 for row in rows) else Lane.LONG
    return Step(1, lane, rows, commands)


def decode(stages, tokens, start=0):
    """Feed `tokens` to slot 0 of the stages, one decode step each, from the position `start`."""
    for position, token in enumerate(tokens, start):
        stages.logits((0, position, [token]))


class Stages:
    def __init__(self, hardware, model, split=(), link_gbps=1.0, **changes):
        """Load the model on `hardware` as one stage, or as several that are divided at `split`.

        `changes` go to `spec_for`, for every stage.
        """
        cuts = pairwise([0, *split, model.config.layers])
        specs = [spec_for(model, first, end, **changes) for first, end in cuts]
        self.stages = [load_stage(spec, hardware, link_gbps) for spec in specs]

    @classmethod
    def reference(cls, model, **changes):
        """Return the model as one stage on the torch back end, which is the oracle."""
        return cls(TorchDevice(1, "cpu"), model, **changes)

    @property
    def experts(self):
        """Return the object that holds the first stage's experts, such as its expert cache."""
        return self.stages[0].backend.experts

    def logits(self, *rows, commands=(), drafts=False):
        """Run these rows as one step, and return the logits of every token.

        A row is a `Row`, or a slot, a position and tokens. With `drafts`, the step is a decode
        step, and each row's tokens after its first are drafts.
        """
        return finish(self.start(step_of(*rows, commands=commands, drafts=drafts)))

    def start(self, step):
        """Run the step through every stage, as a generator that returns every token's logits.

        It yields wherever a more urgent step may run in between.
        """
        x = None
        for stage in self.stages:
            x = yield from stage.run(step, x, all_logits=True)
        return np.empty((0, 0), np.float32) if x is None else x

    def converse(self, decoded=6):
        """Run a fixed mix of steps on three slots, and return the logits of all their tokens.

        The steps are a prefill, a ragged batch, `decoded` decode steps whose slots keep changing,
        and another prefill.
        """
        parts = [self.logits((0, 0, prompt(20))), self.logits((1, 0, prompt(5, 1)), (0, 20, [7]))]
        lengths = [21, 5, 0]
        for turn, token in enumerate(prompt(decoded, 2)):
            slots = [turn % 3] if turn % 2 else [turn % 3, (turn + 1) % 3]
            parts.append(self.logits(*((slot, lengths[slot], [token]) for slot in slots)))
            for slot in slots:
                lengths[slot] += 1
        return np.concatenate([*parts, self.logits((0, lengths[0], prompt(16, 3)))])

    def speculate(self, drafts=True):
        """Run a fixed series of steps with right and wrong drafts. Return the right tokens' logits.

        Without `drafts`, only the right tokens run, which must give the same logits. Steps of one
        size differ in their rows, and drafts are rolled back both by a slot's next step and by a
        copy.
        """
        texts, held = [prompt(60, seed) for seed in range(3)], [21, 3, 0]
        parts = [self.logits(*((slot, 0, texts[slot][: held[slot]]) for slot in (0, 1)))]
        for turn in [
            {0: (2, 3)},  # a slot's right tokens and wrong ones
            {0: (5, 0)},
            {1: (1, 2), 0: (2, 0)},
            {2: (1, 0), 1: (3, 1)},
            {0: (1, 0)},
            {2: (3, 1), 0: (1, 0)},
            "copy",
            {1: (2, 1), 2: (2, 0)},
        ]:
            if turn == "copy":  # made while slot 2's window was in flight, of its first token
                texts[1], held[1] = texts[2][: held[2] - 2] + texts[1], held[2] - 2
                self.logits((0, 0, [1]), commands=(Copy(2, 1, held[1]),) if drafts else ())
                if not drafts:
                    self.logits((1, 0, texts[1][: held[1]]))
                continue
            rows = [
                (slot, held[slot], texts[slot][held[slot] :][:right] + [9] * wrong * drafts)
                for slot, (right, wrong) in turn.items()
            ]
            ends = np.cumsum([len(row[2]) for row in rows])[:-1]
            logits = np.split(self.logits(*rows, drafts=drafts), ends)
            for (slot, (right, _)), part in zip(turn.items(), logits, strict=True):
                parts.append(part[:right])
                held[slot] += right
        return np.concatenate(parts)

    def figures(self):
        """Return the stages' counters since the last call, such as "expert_hits", added up."""
        totals = Counter()
        for stage in self.stages:
            totals.update(stage.meter.take())
        return totals


def assert_matches(actual, expected, atol=1e-4):
    """Assert that the values agree within `atol`, and that `expected` is not nearly constant."""
    expected = np.asarray(expected)
    assert expected.std() > 0.1
    np.testing.assert_allclose(actual, expected, atol=atol, rtol=0)


def relative_error(actual, expected):
    expected = np.asarray(expected)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
