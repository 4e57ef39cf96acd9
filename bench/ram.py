"""This benchmark times Evener and llama-server on the CPU, with a model of 1.5 times the RAM."""

import argparse
import contextlib
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import psutil

from bench.client import ROUNDS, print_table
from bench.peer import BENCH_FOLDER, llama_program
from evener.checkpoint.gguf_file import read_header
from evener.checkpoint.open_files import OpenFile
from evener.models import config_for
from evener.models.layers.mlp import SIGMOID
from evener.models.roles import stem_of
from evener.planning.memory import GIB
from testbed.models.random_gguf import write_model
from testbed.servers import Served, llama_server, serve
from worker_svc.backends.disk import drop_from_file_cache
from worker_svc.hardware.host import usable_cores
from worker_svc.probe.random_model import tensor_table

_SIZE_OVER_RAM = 1.5
# A prefill sweeps the file cache, from which llama-server's decode takes some tokens to recover.
_PHASES = "Prefill", "Decode, first half", "Decode, second half"
# A layer has the sizes of Qwen3-30B-A3B's, in a family whose router has a bias for each expert.
_LAYER = config_for(
    "minimax-m2",
    layers=1,
    hidden=2048,
    heads=32,
    kv_heads=4,
    head_dim=128,
    rotary_dim=64,
    experts=128,
    top_k=8,
    expert_width=768,
    feed_forward=768,
    gating=SIGMOID,
    selection_bias=True,
    vocabulary=8192,
    trained_context=32_768,
)
_FORMATS = {"": "Q4_K", "token_embd": "F32"}
# These tensors are drawn anew for each layer, with these standard deviations.
_SPREADS = {
    # Unless embeddings outweigh what random layers add, all tokens soon go to the same experts.
    "token_embd": 1000,
    "ffn_gate_inp": _LAYER.hidden**-0.5,
    # The hottest half of the experts then get about nine routings in ten.
    "exp_probs_b": 0.1,
}


class _Phase(NamedTuple):
    tps: float
    read_bytes: float  # from disk


def ram(arguments: Sequence[str]) -> None:
    """Write a model that is larger than the RAM, and time llama-server and Evener on it."""
    parser = argparse.ArgumentParser(prog="make bench NAME=ram ARGS=", description=__doc__)
    parser.add_argument("--cgroup-gib", type=float, help="pose as a host with this much RAM")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--peer", action="append", help="llama-server's flags, once for each trial")
    parser.add_argument("--keep", action="store_true", help="keep the model for the next run")
    options = parser.parse_args(arguments)
    program = llama_program("llama-server")
    ram_bytes = psutil.virtual_memory().total
    setting = "the machine's real RAM"
    with contextlib.ExitStack() as stack:
        if options.cgroup_gib:
            ram_bytes = int(options.cgroup_gib * GIB)
            setting = "EMULATED by a memory cgroup around both engines"
            stack.enter_context(_in_memory_cgroup(ram_bytes))
        model_bytes = int(_SIZE_OVER_RAM * ram_bytes)
        if not (model := _model(model_bytes)):
            print(
                f"Skipped: it needs {model_bytes / 1e9:.0f} GB in {BENCH_FOLDER}. Try --cgroup-gib."
            )
            return
        if not options.keep:
            stack.callback(model.unlink)
        print(
            f"{model.stat().st_size / GIB:.1f} GiB of model, {ram_bytes / GIB:.1f} GiB: {setting}"
        )
        _compare(
            program,
            model,
            options.peer or _peer_settings(),
            options.prompt_tokens,
            options.output_tokens,
        )


def _peer_settings() -> list[str]:
    """Return the flags of each llama-server to try.

    More threads can wait for more pages from disk at once, and --numa turns read-ahead off.
    """
    cores = usable_cores()
    return [f"-t {cores}", f"-t {4 * cores}", f"-t {4 * cores} --numa distribute"]


def _compare(
    program: Path, model: Path, peer_settings: Sequence[str], prompt_tokens: int, output_tokens: int
) -> None:
    """Print Evener's speeds and disk reads beside llama-server's best, in prefill and decode.

    `program` is llama-server, which is started once with each string of flags in `peer_settings`.
    """
    context = prompt_tokens + output_tokens + 256
    # Repacked weights would not fit, and one batch for the whole prompt reads the file only once.
    batch = "-b", prompt_tokens, "-ub", prompt_tokens
    flags = "--no-repack", *batch, "-c", context, "-np", 1, "--cache-ram", 0, "--no-warmup"
    trials = {}
    for setting in peer_settings:
        drop_from_file_cache(OpenFile(model))
        with llama_server(program, model, *flags, *setting.split()) as served:
            trials[setting] = _medians(
                f"llama-server {setting}", served, prompt_tokens, output_tokens
            )
    theirs = [max(phase) for phase in zip(*trials.values(), strict=True)]

    sizes = "--slots", 1, "--context", context, "--prompt-tokens", prompt_tokens, "--park-gib", 0
    drop_from_file_cache(OpenFile(model))
    with tempfile.TemporaryDirectory() as cache:  # with no profile, it is a first start
        environment = os.environ | {"EVENER_CACHE_DIR": cache}
        start_s = time.perf_counter()
        with serve(model, "--cpu-workers", 1, *sizes, environment=environment) as served:
            plan = httpx.get(f"{served.url}/v1/plan", trust_env=False).json()["plans"][0]
            (stage,) = plan["stages"]
            print(
                f"Evener started in {time.perf_counter() - start_s:.0f} s, with "
                f"{stage['disk_experts'] / stage['experts']:.0%} of the experts on disk"
            )
            ours = _medians("Evener", served, prompt_tokens, output_tokens)
        _print_routing(Path(cache))

    predicted = plan["prompt_tps"], plan["decode_tps"], plan["decode_tps"]
    print_table(
        f"{prompt_tokens} tokens read, then {output_tokens} decoded: medians of {ROUNDS}",
        ["", "llama-server, tok/s", "Evener", "Ratio", "Predicted", "Disk GB, llama", "Evener"],
        (
            [
                name,
                f"{other.tps:.2f}",
                f"{own.tps:.2f}",
                f"{own.tps / other.tps:.2f}x",
                f"{tps:.2f} ({tps / own.tps - 1:+.0%})",
                f"{other.read_bytes / 1e9:.2f}",
                f"{own.read_bytes / 1e9:.2f}",
            ]
            for name, other, own, tps in zip(_PHASES, theirs, ours, predicted, strict=True)
        ),
    )


def _medians(name: str, served: Served, prompt_tokens: int, output_tokens: int) -> list[_Phase]:
    """Return the median speed and disk reads of prefill, and of each half of decode.

    A first run only lets the engine settle what stays in RAM. `name` labels the printed runs.
    """
    runs = []
    for seed in range(ROUNDS + 1):
        runs.append(_run(served, prompt_tokens, output_tokens, seed))
        figures = (f"{x.tps:.2f} tok/s with {x.read_bytes / 1e9:.2f} GB read" for x in runs[-1])
        print(f"{name}, run {seed}: {', then '.join(figures)}", flush=True)
    phases = zip(*runs[1:], strict=True)
    return [_Phase(*map(statistics.median, zip(*each, strict=True))) for each in phases]


def _run(served: Served, prompt_tokens: int, output_tokens: int, seed: int) -> list[_Phase]:
    """Run one request, and return the speed and disk reads of prefill and of each half of decode.

    It samples from the whole vocabulary, since a random model's greedy reply soon repeats itself.
    """
    prompt = random.Random(seed).choices(range(_LAYER.vocabulary), k=prompt_tokens)
    body = {"prompt": prompt, "n_predict": output_tokens, "ignore_eos": True, "stream": True}
    body |= {"seed": seed, "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
    url = f"{served.url}/completion"
    marks = [(-prompt_tokens, time.perf_counter(), _read_bytes(served))]
    due = [0, output_tokens // 2, output_tokens - 1]  # tokens after the first, as each phase ends
    with httpx.stream("POST", url, json=body, timeout=None, trust_env=False) as response:
        for line in response.raise_for_status().iter_lines():
            if not (due and line.startswith("data: {")):
                continue
            if (decoded := json.loads(line[6:])["tokens_predicted"] - 1) >= due[0]:
                marks.append((decoded, time.perf_counter(), _read_bytes(served)))
                due.pop(0)
    phases = np.diff(marks, axis=0).tolist()
    return [_Phase(tokens / seconds, nbytes) for tokens, seconds, nbytes in phases]


def _read_bytes(served: Served) -> int:
    """Return the bytes that the server and its child processes have read from disk so far."""
    process = psutil.Process(served.process.pid)
    return sum(x.io_counters().read_bytes for x in (process, *process.children(recursive=True)))


def _print_routing(cache: Path) -> None:
    """Print how skewed the routing was, from the profiles that Evener saved in this folder."""
    for path in cache.glob("profiles/*.json"):
        counts = np.sort(json.loads(path.read_text())["routing_counts"])
        share = counts[len(counts) // 2 :].sum() / counts.sum()
        print(f"The hottest half of the experts got {share:.0%} of the routings")


def _model(nbytes: int) -> Path | None:
    """Return a model of about this size, or None if the disk has no room for it."""
    layer_bytes = sum(x.nbytes for x in tensor_table(_LAYER, _FORMATS) if x.name.startswith("blk"))
    layers = round(nbytes / layer_bytes)
    path = BENCH_FOLDER / f"ram-{layers}.gguf"
    if path.exists():
        return path
    BENCH_FOLDER.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(BENCH_FOLDER).free < 1.05 * nbytes:
        return None
    print(f"Making {path.name}", flush=True)
    partial = path.with_suffix(".partial")
    write_model(partial, _LAYER.model_copy(update={"layers": layers}), _FORMATS, alike=True)
    rng = np.random.default_rng(0)
    with partial.open("r+b") as file:
        for name, tensor in read_header(partial).tensors.items():
            if spread := _SPREADS.get(stem_of(name)):
                file.seek(tensor.offset)
                file.write(rng.normal(0, spread, tensor.shape).astype(np.float32).tobytes())
        file.flush()
        os.fsync(file.fileno())
    return partial.replace(path)


@contextlib.contextmanager
def _in_memory_cgroup(limit_bytes: int) -> Iterator[None]:
    """Put this process and all that it starts under a limit, which counts their file cache too."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = [line.partition(":memory:/")[2] for line in lines if ":memory:" in line]
    if not paths or os.geteuid():
        sys.exit("--cgroup-gib needs root, and version 1 of the memory cgroup.")
    own = Path("/sys/fs/cgroup/memory", paths[0])
    group = own / f"evener-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / "memory.limit_in_bytes").write_text(str(limit_bytes))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        (own / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()
