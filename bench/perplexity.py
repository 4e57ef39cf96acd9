"""Granite's perplexity through Evener's kernels and through llama.cpp, on the same files."""

import math
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data import topics

import torch

from bench.client import print_table
from bench.peer import granite_gguf, llama_program
from evener.checkpoint import open_checkpoint
from gateway.text.codec import load_codec
from worker_svc.kernels.cpu.backend import CpuBackend
from worker_svc.kernels.interface import Batch, Span
from worker_svc.models import ModelSlice
from worker_svc.places import Places
from worker_svc.probe.host import usable_cores

_WINDOW, _WINDOWS = 512, 4
_TEXT = "\n".join(topics.topics.values())[:40_000]


def perplexity() -> None:
    rows = []
    for quantisation in ("Q4_K_M", "Q8_0", "IQ4_XS"):
        path = granite_gguf(quantisation)
        ours, theirs = _evener(path), _llama_cpp(path)
        rows.append([quantisation, f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs - 1:+.2%}"])
    print_table(
        f"Perplexity of the second halves of {_WINDOWS} windows of {_WINDOW} tokens",
        ["", "Evener", "llama.cpp", "Difference"],
        rows,
    )


@torch.inference_mode()
def _evener(path: Path) -> float:
    checkpoint, tokens = (
        open_checkpoint(str(path), "none"),
        load_codec(str(path)).encode_text(_TEXT),
    )
    layers, places = range(checkpoint.config.layers), Places(1, _WINDOW, "f16")
    model, losses = ModelSlice(checkpoint, layers, CpuBackend(usable_cores()), places), []
    positions = torch.arange(_WINDOW, dtype=torch.int32)
    for start in range(0, _WINDOWS * _WINDOW, _WINDOW):
        window, half = tokens[start : start + _WINDOW], _WINDOW // 2
        ids = torch.tensor(window, dtype=torch.int32)
        x, batch = model.embed(ids), Batch([Span(0, 0, _WINDOW)], ids, 0 * positions, positions)
        for layer in model.layers:
            x = layer(x, batch)
        logits = model.logits(x[half:-1])
        losses.append(
            float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[half + 1 :])))
        )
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
