"""The time to start again, and time and memory as the prompt grows tenfold."""

import time

import httpx
import psutil

from bench.client import Stream, fresh_prompt, print_table
from evener.checkpoint import read_shape
from evener.planning.memory import kv_bytes_per_token
from evener.planning.model_shape import ModelShape
from tests.support.models.hub import GRANITE
from tests.support.servers import Served, serve

_PROMPT_TOKENS = 1024, 10_240
_MB = 1e6


def footprint() -> None:
    flags = "--cpu-workers", 2, "--slots", 1, "--context", 16_384, "--park-gib", 0
    with serve(GRANITE, *flags):
        pass  # the first start may download and quantise
    shape, started, rows = read_shape(GRANITE, "q4_k"), time.perf_counter(), []
    with serve(GRANITE, *flags) as served:
        print(f"A second start was ready in {time.perf_counter() - started:.1f} s.")
        for tokens in _PROMPT_TOKENS:
            stream = Stream(served.url, fresh_prompt(tokens), 32).finish()
            speeds = f"{stream.first_token_s:.1f}", f"{stream.decode_tps:.1f}"
            rows.append([f"{tokens:,}", *speeds, *_memory(served, shape, tokens)])
    print_table(
        "Two stages. Memory is the proportional set size in MB, as weights + KV + the rest",
        ["Prompt", "First token, s", "Decode, tok/s", "First worker", "Second worker", "Others"],
        rows,
    )


def _memory(served: Served, shape: ModelShape, tokens: int) -> list[str]:
    stages = httpx.get(f"{served.url}/v1/plan", trust_env=False).json()["plans"][0]["stages"]
    parent = psutil.Process(served.process.pid)
    held = {p: p.memory_full_info().pss for p in (parent, *parent.children())}
    workers = sorted((p for p in held if "worker" in p.cmdline()), key=lambda p: p.pid)
    cells = []
    for stage in stages:
        layers = range(stage["first_layer"], stage["end_layer"])
        weights = sum(
            layer.dense_bytes + layer.experts * layer.expert_bytes
            for layer in shape.layers[layers.start : layers.stop]
        )
        # The first stage's embedding is left out, since a prompt touches few of its rows.
        weights += shape.head_bytes * (layers.stop == len(shape.layers))
        kv = tokens * kv_bytes_per_token(shape, layers, "f16")
        rest = held.pop(workers[int(stage["device"].removeprefix("cpu"))]) - weights - kv
        cells.append(" + ".join(f"{part / _MB:.0f}" for part in (weights, kv, rest)))
    return [*cells, f"{sum(held.values()) / _MB:.0f}"]
