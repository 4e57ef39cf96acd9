"""Prove a card: a small hybrid model must give the CPU's logits on it, with experts missing."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np

from evener.errors import EvenerError
from evener.models import config_for
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from worker_svc.backends.interface import Floats
from worker_svc.hardware.devices import Cpu, DeviceChoice, Hardware, open_hardware
from worker_svc.loader import load_stage
from worker_svc.probe.random_model import write_random_model

# Every expert is routed to, so that rounding cannot change which ones are.
_MODEL = config_for(
    architecture="qwen35moe",
    layers=2,
    hidden=256,
    vocabulary=256,
    trained_context=64,
    heads=2,
    kv_heads=1,
    head_dim=128,
    experts=4,
    top_k=4,
    expert_width=256,
    shared_width=256,
    attention_every=2,
    delta_taps=4,
    delta_key_heads=1,
    delta_key_dim=128,
    delta_heads=2,
    delta_inner=256,
)
_PROMPT_TOKENS = 20
_DECODED_TOKENS = 2
_TOLERANCE = 0.08  # each side rounds the input of every product to 8 or 16 bits, in its own way


def self_test(name: str) -> None:
    """Raise unless the card with this `--device` name gives the CPU's logits on a small model.

    The card is tested with an empty expert cache and with a full one.
    """
    card = open_hardware(DeviceChoice(name, fast_paths=frozenset()), threads=1)
    with tempfile.TemporaryDirectory(prefix="evener-test-") as folder:
        path = write_random_model(Path(folder) / "test.gguf", _MODEL, {"": "Q4_K"})
        spec = StageSpec(
            pipeline_id="",
            model=str(path),
            quantize="none",
            first_layer=0,
            end_layer=_MODEL.layers,
            slots=1,
            context=_MODEL.trained_context,
            kv="f16",
            next_worker="",
            overtake_share=0,
            chunk=32,
            pcie_frac=0.5,
        )
        expected = _logits(spec, Cpu(1))
        results = [_logits(dataclasses.replace(spec, cache_bytes=n), card) for n in (0, 2**30)]
    for got in results:
        if not (error := np.linalg.norm(got - expected) / np.linalg.norm(expected)) < _TOLERANCE:
            raise EvenerError(
                f"A test model's logits on {name} differ from the CPU's by {error:.0%}, and "
                f"{_TOLERANCE:.0%} is the limit. Update its driver, or try another --backend."
            )


def _logits(spec: StageSpec, hardware: Hardware) -> Floats:
    """Return all the logits of a fixed prompt and a few decode steps, on this hardware."""
    runner = load_stage(spec, hardware)
    steps = [Step(0, Lane.LONG, (Row(0, 0, range(_PROMPT_TOKENS)),))]
    steps += [
        Step(0, Lane.DECODE, (Row(0, _PROMPT_TOKENS + n, [n]),)) for n in range(_DECODED_TOKENS)
    ]
    rows = [runner.run_whole(step, all_logits=True) for step in steps]
    runner.backend.close()
    return np.concatenate(rows)
