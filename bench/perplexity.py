"""Granite's perplexity through Evener's kernels and through llama.cpp, on the same files."""

import math
import re
import tempfile
from pathlib import Path

import torch

from bench.client import PROSE, print_table
from bench.offload.sizes import expert_bytes
from bench.offload.stage_spec import stage_spec
from bench.peer import granite_gguf, llama_program, run_tool
from evener.checkpoint import read_shape
from evener.pipeline.step import Lane, Row, Step
from evener.planning.model_shape import ModelShape
from gateway.text.codec import load_codec
from worker_svc.hardware.devices import Cpu, Gpu, Hardware
from worker_svc.hardware.host import usable_cores
from worker_svc.loader import load_stage

_WINDOW = 512
_WINDOWS = 16  # on 4, rounding alone moves a figure by half a percent
_TEXT = PROSE[:80_000]


def perplexity() -> None:
    rows = []
    for quantisation in ("Q4_K_M", "Q8_0", "IQ4_XS"):
        path = granite_gguf(quantisation)
        shape = read_shape(str(path), "none")
        theirs = _llama_cpp_perplexity(path)
        row = [quantisation, f"{theirs:.4f}"]
        for hardware in (
            Cpu(usable_cores()),
            Gpu.emulated(usable_cores(), memory_gib=4, link_gbps=100),
        ):
            ours = _evener_perplexity(path, shape, hardware)
            row += [f"{ours:.4f}", f"{ours / theirs - 1:+.2%}"]
        rows.append(row)
    print_table(
        f"Perplexity of the second halves of {_WINDOWS} windows of {_WINDOW} tokens",
        ["", "llama.cpp", "Evener", "Difference", "Emulated card, half cached", "Difference"],
        rows,
    )


def _evener_perplexity(path: Path, shape: ModelShape, hardware: Hardware) -> float:
    """Return the model's perplexity on `_TEXT`, on the second half of each window of tokens.

    llama-perplexity scores the same tokens. A card caches half of the experts.
    """
    tokens = load_codec(str(path)).encode_text(_TEXT)
    spec = stage_spec(
        path,
        range(len(shape.layers)),
        context=_WINDOW,
        chunk=_WINDOW,
        cache_bytes=expert_bytes(shape) // 2,
    )
    runner = load_stage(spec, hardware)
    half = _WINDOW // 2
    losses = []
    for start in range(0, _WINDOWS * _WINDOW, _WINDOW):
        window = tokens[start : start + _WINDOW]
        logits = runner.run_whole(Step(0, Lane.LONG, (Row(0, 0, window),)), all_logits=True)
        scores = torch.from_numpy(logits[half:-1])
        targets = torch.tensor(window[half + 1 :])
        losses.append(float(torch.nn.functional.cross_entropy(scores, targets)))
    return math.exp(sum(losses) / len(losses))


def _llama_cpp_perplexity(path: Path) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(_TEXT)
        text.flush()
        flags = "-f", text.name, "--no-escape", "-c", _WINDOW, "--chunks", _WINDOWS
        output = run_tool(
            llama_program("llama-perplexity"), "-m", path, *flags, "-t", usable_cores()
        )
    return float(re.findall(r"PPL = ([\d.]+)", output)[-1])
