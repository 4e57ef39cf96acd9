"""A real card: its kernels against its memory, and whole workers against their plan."""

import asyncio
import dataclasses
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.client import print_table
from bench.random_model import BY_NAME, FLASH_NEXT, random_weights, write_random_model
from bench.stages import describe, driving
from evener.checkpoint import read_shape
from evener.checkpoint.header import TensorInfo
from evener.pipeline.stage_spec import StageSpec
from evener.planning.inventory import Inventory, merge_inventories
from evener.planning.memory import GIB, card_workspace_bytes, stage_memory
from evener.planning.plan import PlanOptions, PlanRequest
from planner_svc.planner import rank
from tests.support.servers import services
from worker_svc.hardware import CARD_RUNTIME_BYTES

_FORMATS = {"": "Q8_0", "ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q4_K", "ffn_down_exps": "IQ4_NL"}
_CHUNK, _CHUNKS, _DECODED = 1024, 8, 128
_LARGE_MATRIX = 65536, 8192


def gpu() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs an NVIDIA card, and torch sees none.")
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder) / "wide.gguf", FLASH_NEXT, _FORMATS)
        end_to_end(str(model), ["--device", "cuda:0"], CARD_RUNTIME_BYTES, _CHUNK)
    _products()  # last, since this process's own context takes some of the card


def end_to_end(model: str, flags: Sequence[object], runtime_bytes: int, chunk: int) -> None:
    """Limits each worker's memory so that the plan caches the wanted share of its experts."""
    shape, context = read_shape(model, "none"), chunk * _CHUNKS + _DECODED + 8
    options = PlanOptions(slots=1, context=context, chunk=chunk, prompt_tokens=chunk * _CHUNKS)
    count, rows = len(shape.layers), []
    for split, share in [((), 1.0), ((), 0.5), ((count // 2,), 0.5)]:
        commands = []
        for layers in map(range, (0, *split), (*split, count)):
            held = stage_memory(shape, layers, slots=1, context=context, chunk=chunk, kv="f16")
            fixed = runtime_bytes + held.dense_bytes + held.kv_bytes + held.buffer_bytes
            fixed += int(card_workspace_bytes(shape, len(layers), 1)) if runtime_bytes else 0
            gib = np.ceil((fixed + share * held.expert_bytes) * 16 / GIB) / 16
            commands.append(["worker", *flags, "--memory-gib", gib])
        with services(*commands) as workers:
            figures = asyncio.run(
                _measure(workers, model, dataclasses.replace(options, split=split))
            )
        rows.append([str(len(workers)), *figures])
    print_table(
        f"{count} random layers, {chunk * _CHUNKS}-token prompt, in tok/s (predicted in brackets)",
        [
            "Stages on the card",
            "Cached",
            "Prompt",
            "Decode",
            "Hits",
            "Link over probed (target 85%)",
        ],
        rows,
    )


async def _measure(workers: list[str], model: str, options: PlanOptions) -> list[str]:
    inventory = merge_inventories([_named(await describe(worker), worker) for worker in workers])
    options = dataclasses.replace(options, devices=tuple(workers), output_tokens=_DECODED)
    shape = read_shape(model, "none")
    ranking = rank(PlanRequest(inventory, shape, options))
    plan, length = ranking.plans[0], ranking.prompt_tokens
    base = StageSpec("bench", model, "none", 0, 0, 1, ranking.context, "f16", "", 0, plan.chunk)
    specs = [
        dataclasses.replace(
            base,
            first_layer=each.first_layer,
            end_layer=each.end_layer,
            cache_bytes=each.cache_bytes,
        )
        for each in plan.stages
    ]
    tokens = random.Random(0).choices(range(shape.vocabulary), k=length + _DECODED)
    async with driving(workers, specs) as driver:
        for _ in range(2):  # the first round compiles kernels and records graphs
            start, starts = time.perf_counter(), range(0, length, plan.chunk)
            chunks = await asyncio.gather(
                *(driver.step(0, at, tokens[at : at + plan.chunk]) for at in starts)
            )
            read_s, start = time.perf_counter() - start, time.perf_counter()
            steps = [await driver.step(0, at, [tokens[at]]) for at in range(length, len(tokens))]
            decode_s = time.perf_counter() - start

    decoded = [report for step in steps for report in step]
    hits = sum(each.expert_hits for each in decoded) / sum(each.expert_lookups for each in decoded)
    # The first chunk is left out, since some of its experts were prefetched before it came.
    streamed = sum(report.link_bytes for chunk in chunks[1:] for report in chunk)
    streaming_s = sum(chunk[-1].compute_ms + chunk[-1].idle_ms for chunk in chunks[1:]) / 1e3
    cached = sum(each.cached_experts for each in plan.stages) / sum(x.experts for x in plan.stages)
    link = streamed / streaming_s / 1e9 / (inventory.devices[0].h2d_gbps or 1)
    limit = plan.stages[0].prompt_limit
    return [
        f"{cached:.0%}",
        f"{length / read_s:.0f} ({plan.prompt_tps:.0f})",
        f"{_DECODED / decode_s:.1f} ({plan.decode_tps:.1f})",
        f"{hits:.0%} ({plan.stages[0].hit_rate:.0%})",
        f"{link:.0%} of {inventory.devices[0].h2d_gbps} GB/s, {limit}-bound" if streamed else "",
    ]


def _named(inventory: Inventory, name: str) -> Inventory:
    (host,) = inventory.hosts
    device = dataclasses.replace(host.devices[0], id=name)
    return Inventory((dataclasses.replace(host, devices=(device,)),))


def _products() -> None:
    from worker_svc.kernels.cuda.decoders import DECODERS
    from worker_svc.kernels.cuda.products import Encoding

    source = torch.randn(2**27, device="cuda")
    memory_gbps = (
        2 * source.nbytes / _seconds(partial(torch.empty_like(source).copy_, source)) / 1e9
    )
    (outputs, inputs), rows = _LARGE_MATRIX, []
    for name in DECODERS:
        info = TensorInfo(name, _LARGE_MATRIX, BY_NAME[name])
        part = random_weights(info.format, (outputs // 64, inputs), np.random.default_rng(0))
        weights = torch.from_numpy(part).cuda().repeat(64)
        multiply = partial(Encoding.of(info, weights.device).multiply, weights=weights)
        one, many = (torch.randn(tokens, inputs, device="cuda") for tokens in (1, _CHUNK))
        gbps = info.nbytes / _seconds(partial(multiply, one)) / 1e9
        tflops = 2 * _CHUNK * outputs * inputs / _seconds(partial(multiply, many)) / 1e12
        rows.append([name, f"{gbps:.0f}", f"{gbps / memory_gbps:.0%}", f"{tflops:.1f}"])
    print_table(
        f"{torch.cuda.get_device_name()}, {outputs} x {inputs} weights, "
        f"copies at {memory_gbps:.0f} GB/s",
        ["Format", "One token, GB/s", "Of copies (Q4_K, Q8_0: target 60%)", "Chunk, TFLOP/s"],
        rows,
    )


def _seconds(action: Callable[[], object]) -> float:
    """The median, by the card's clock. All runs are queued at once, so launching is not counted."""
    action()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    for mark in marks:
        action()
        mark.record()
    marks[-1].synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1e3)
