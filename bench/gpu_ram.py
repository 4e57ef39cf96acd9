"""This benchmark times a card with half of the experts, on hosts with ample RAM and with less."""

import argparse
import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.client import ROUNDS, Stream, alternate, fresh_prompt, print_table
from bench.offload import card
from bench.offload.card import WORKLOADS, Workload
from bench.offload.sizes import card_gib, expert_bytes
from bench.peer import granite_gguf
from evener.planning.memory import CPU_RUNTIME_BYTES, GIB
from evener.planning.prefill_layout import staging_stack_bytes
from evener.planning.ram import CARD_WORKER_BYTES, DUPLICATED_SHARE
from testbed.servers import services
from worker_svc.hardware.devices import CARD_RUNTIME_BYTES

_EMULATED = "cpu"  # with --memory-gib, this device poses as a card


class _Granite(Workload):
    """An emulated card runs real Granite, whose routing is a real model's."""

    @cached_property
    def model(self) -> Path:
        return granite_gguf()


class _Host(NamedTuple):
    stage: Any  # as the running plan has it
    run: Callable[[], list[float]]  # times the next prompt


def gpu_ram(arguments: Sequence[str]) -> None:
    """Print a card's speeds and its reads from disk, with ample RAM and under two lower --ram."""
    parser = argparse.ArgumentParser(prog="make bench-gpu NAME=gpu-ram ARGS=", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="full")
    parser.add_argument("--emulated", action="store_true", help="run Granite on an emulated card")
    options = parser.parse_args(arguments)
    work = WORKLOADS[options.workload]
    if options.emulated:
        work = _Granite("granite", work.config, {}, prompt_tokens=256, chunks=(256,))
        prompts = [fresh_prompt(work.prompt_tokens) for _ in range(ROUNDS + 1)]
    else:
        draw = random.Random(0).choices
        tokens = range(work.config.vocabulary)
        prompts = [draw(tokens, k=work.prompt_tokens) for _ in range(ROUNDS + 1)]
    device = _EMULATED if options.emulated else card.first_card()[1].name

    # Emulated cards take turns, since the machine's speed drifts. A real one fits only one host.
    hosts: dict[str, _Host] = {}
    figures: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:

        def add(name: str, *flags: object) -> None:
            """Start a worker with these flags. On a real card, time it at once and stop it."""
            hosts[name] = stack.enter_context(_host(work, device, prompts, *flags))
            if not options.emulated:
                figures.update(alternate({name: hosts[name].run}))
                stack.close()

        add("ample")
        for gib in _short_budgets_gib(work, device, hosts["ample"].stage):
            add(f"--ram {gib}", "--ram", gib)
        if options.emulated:
            figures = alternate({name: host.run for name, host in hosts.items()})
    print_table(
        f"{expert_bytes(work.shape) / GIB:.1f} GiB of experts, half of them on "
        f"{'an EMULATED card' if options.emulated else device}: medians of {ROUNDS}",
        ["RAM", "Experts on disk", "Prefill, tok/s", "Decode, tok/s", "MB read from disk"],
        (
            [name, f"{stage['disk_experts'] / stage['experts']:.0%}"]
            + [f"{figure:.1f}" for figure in figures[name]]
            for name, (stage, _) in hosts.items()
        ),
    )


def _short_budgets_gib(work: Workload, device: str, stage: Any) -> list[float]:
    """Return two values of `--ram`, in GiB, for the `stage` of a plan that had ample RAM.

    The first holds every expert that the card lacks, even in a prefill. The second holds only three
    quarters of those that it lacks in decode.
    """
    lacking_in_prefill = expert_bytes(work.shape) - stage["memory"]["expert_bytes"]
    duplicated = DUPLICATED_SHARE * stage["cache_bytes"] + staging_stack_bytes(work.shape)
    worker_bytes = CPU_RUNTIME_BYTES if device == _EMULATED else CARD_WORKER_BYTES
    other_bytes = worker_bytes + stage["snapshot_bytes"]
    lacking_in_decode = expert_bytes(work.shape) - stage["cache_bytes"]
    expert_budgets = lacking_in_prefill + duplicated, 0.75 * lacking_in_decode
    return [round((other_bytes + nbytes) / GIB + 0.01, 2) for nbytes in expert_budgets]


@contextlib.contextmanager
def _host(
    work: Workload, device: str, prompts: Sequence[list[int]], *flags: object
) -> Iterator[_Host]:
    """Serve the workload with half of the experts on `device`, and these worker `flags`.

    Yield the plan's stage, and a function that runs the next of `prompts` and returns its prefill
    rate, its decode rate and the MB read from disk. The first prompt only warms the engine.
    """
    context = work.context(work.prompt_tokens)
    chunk = min(work.chunks)
    gib = card_gib(work.shape, range(len(work.shape.layers)), context, chunk, share=0.5)
    if device == _EMULATED:
        gib -= CARD_RUNTIME_BYTES / GIB
    remaining = iter(prompts)
    with (
        services(("worker", "--device", device, "--memory-gib", gib, *flags)) as (address,),
        card.gateway(work, address, context, "--chunk", chunk) as url,
    ):

        def run() -> list[float]:
            before = _read_bytes()
            reply = Stream(url, next(remaining), work.output_tokens).finish()
            return [reply.prompt_tps, reply.decode_tps, (_read_bytes() - before) / 1e6]

        run()
        (stage,) = card.running_plan(url)["stages"]
        yield _Host(stage, run)


def _read_bytes() -> int:
    """Return the bytes that this process's descendants have read from disk so far."""
    return sum(x.io_counters().read_bytes for x in psutil.Process().children(recursive=True))
