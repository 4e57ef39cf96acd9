"""A card with half of the experts, on a host with ample RAM and on hosts with less."""

import argparse
import random
import statistics
from collections.abc import Sequence
from typing import Any

import psutil

from bench.client import ROUNDS, Stream, print_table
from bench.offload import card
from bench.offload.card import WORKLOADS, Workload
from bench.offload.sizes import card_gib, expert_bytes
from evener.planning.memory import CPU_RUNTIME_BYTES, GIB
from evener.planning.prefill_layout import staging_stack_bytes
from evener.planning.ram import CARD_WORKER_BYTES, DUPLICATED_SHARE
from tests.support.servers import services
from worker_svc.hardware.devices import CARD_RUNTIME_BYTES


def gpu_ram(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="make bench-gpu NAME=gpu-ram ARGS=", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="full")
    parser.add_argument("--emulated", action="store_true", help="the CPU poses as the card")
    options = parser.parse_args(arguments)
    work = WORKLOADS[options.workload]
    device = "cpu" if options.emulated else card.first_card()[1].name

    ample, stage = _measure(work, device)
    lacking_in_prefill = expert_bytes(work.shape) - stage["memory"]["expert_bytes"]
    duplicated = DUPLICATED_SHARE * stage["cache_bytes"] + staging_stack_bytes(work.shape)
    worker_bytes = CPU_RUNTIME_BYTES if options.emulated else CARD_WORKER_BYTES
    beside = worker_bytes + stage["snapshot_bytes"]
    rows = [["ample", *ample]]
    for experts in lacking_in_prefill + duplicated, 0.75 * lacking_in_prefill:
        gib = round((beside + experts) / GIB + 0.01, 2)
        rows.append([f"--ram {gib}", *_measure(work, device, "--ram", gib)[0]])
    print_table(
        f"{expert_bytes(work.shape) / GIB:.1f} GiB of experts, half of them on "
        f"{'an EMULATED card' if options.emulated else device}: medians of {ROUNDS}",
        ["RAM", "Experts on disk", "Prefill, tok/s", "Decode, tok/s", "MB read from disk"],
        rows,
    )


def _measure(work: Workload, device: str, *flags: object) -> tuple[list[object], Any]:
    """Return a row of the table, and the stage's plan. Every host gets the same prompts."""
    context = work.context(work.prompt_tokens)
    chunk = min(work.chunks)
    gib = card_gib(work.shape, range(work.config.layers), context, chunk, share=0.5)
    if device == "cpu":
        gib -= CARD_RUNTIME_BYTES / GIB
    rng = random.Random(0)
    with (
        services(("worker", "--device", device, "--memory-gib", gib, *flags)) as (address,),
        card.gateway(work, address, context, "--chunk", chunk) as url,
    ):
        (stage,) = card.running_plan(url)["stages"]
        runs = []
        for _ in range(ROUNDS + 1):  # the first only warms the engine
            prompt = rng.choices(range(work.config.vocabulary), k=work.prompt_tokens)
            before = _read_bytes()
            run = Stream(url, prompt, work.output_tokens).finish()
            runs.append((run.prompt_tps, run.decode_tps, (_read_bytes() - before) / 1e6))
    medians = (round(statistics.median(column), 1) for column in zip(*runs[1:], strict=True))
    return [f"{stage['disk_experts'] / stage['experts']:.0%}", *medians], stage


def _read_bytes() -> int:
    return sum(x.io_counters().read_bytes for x in psutil.Process().children(recursive=True))
