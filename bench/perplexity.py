"""Granite's perplexity through Evener's kernels and through llama.cpp, on the same files."""

import dataclasses
import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data import topics

import torch

from bench.client import print_table
from bench.offload.sizes import expert_bytes
from bench.peer import granite_gguf, llama_program
from evener.checkpoint import read_shape
from evener.pipeline.stage_spec import StageSpec
from evener.pipeline.step import Lane, Row, Step
from evener.planning.model_shape import ModelShape
from gateway.text.codec import load_codec
from worker_svc.hardware.devices import Cpu, Gpu, Hardware
from worker_svc.hardware.host import usable_cores
from worker_svc.loader import load_stage

_WINDOW, _WINDOWS = 512, 16  # on 4, rounding alone moves a figure by half a percent
_TEXT = "\n".join(topics.topics.values())[:80_000]


def perplexity() -> None:
    rows = []
    for quantisation in ("Q4_K_M", "Q8_0", "IQ4_XS"):
        path = granite_gguf(quantisation)
        shape = read_shape(str(path), "none")
        theirs = _llama_cpp(path)
        row = [quantisation, f"{theirs:.4f}"]
        for hardware in Cpu(usable_cores()), Gpu.emulated(usable_cores(), 4, 100):
            ours = _evener(path, shape, hardware)
            row += [f"{ours:.4f}", f"{ours / theirs - 1:+.2%}"]
        rows.append(row)
    print_table(
        f"Perplexity of the second halves of {_WINDOWS} windows of {_WINDOW} tokens",
        ["", "llama.cpp", "Evener", "Difference", "Emulated card, half cached", "Difference"],
        rows,
    )


def _evener(path: Path, shape: ModelShape, hardware: Hardware) -> float:
    tokens = load_codec(str(path)).encode_text(_TEXT)
    spec = StageSpec("", str(path), "none", 0, len(shape.layers), 1, _WINDOW, "f16", "", 0, _WINDOW)
    runner = load_stage(dataclasses.replace(spec, cache_bytes=expert_bytes(shape) // 2), hardware)
    half = _WINDOW // 2
    losses = []
    for start in range(0, _WINDOWS * _WINDOW, _WINDOW):
        window = tokens[start : start + _WINDOW]
        logits = runner.run_whole(Step(0, Lane.LONG, (Row(0, 0, window),)), all_logits=True)
        scores, targets = torch.from_numpy(logits[half:-1]), torch.tensor(window[half + 1 :])
        losses.append(float(torch.nn.functional.cross_entropy(scores, targets)))
    return math.exp(sum(losses) / len(losses))


def _llama_cpp(path: Path) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(_TEXT)
        text.flush()
        flags = "-f", text.name, "--no-escape", "-c", _WINDOW, "--chunks", _WINDOWS
        command = [
            *map(str, (llama_program("llama-perplexity"), "-m", path, *flags, "-t", usable_cores()))
        ]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    return float(re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)[-1])
