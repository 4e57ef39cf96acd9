"""The scheduling scenarios on simulated stages, where the machine's noise plays no part."""

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from bench.client import print_table
from bench.once import once_per_prompt
from bench.simulation import VOCABULARY, Reply, Simulation
from evener.pipeline.step import Step
from gateway.scheduling.scheduler import Capacity, Policy

READ_TOKENS = 4096

_prompts = random.Random(0)


def prompt(tokens: int) -> list[int]:
    return _prompts.choices(range(VOCABULARY), k=tokens)


def two_cpu_stages(policy: Policy, chunk: int = 128) -> Simulation:
    """Roughly Granite Q4_K_M on one thread a stage: 50 tok/s read and 20 decoded by one thread."""

    def layer_seconds(_: int, step: Step) -> float:
        return 0.0012 + 0.0008 * step.tokens

    return Simulation(Capacity(2, 4, chunk, 100_000), policy, layer_seconds)


def read_tps(policy: Policy, beside_tokens: int = 0) -> float:
    """A long read that starts beside a slot with `beside_tokens` left to decode."""
    simulation = two_cpu_stages(policy)
    if beside_tokens:
        other = simulation.submit("other", prompt(16), beside_tokens + 1)
        simulation.run(until=lambda: other.tokens)
    read = simulation.submit("read", prompt(READ_TOKENS), 1)
    simulation.run()
    return READ_TOKENS / read.first_token_s


def short_wait_s(policy: Policy) -> float:
    """The first token of a 32-token request that arrives in the middle of a long read."""
    simulation = two_cpu_stages(policy)
    simulation.submit("read", prompt(READ_TOKENS), 1)
    simulation.after(20, partial(simulation.submit, "short", prompt(32), 1))
    simulation.run()
    return simulation.replies["short"].first_token_s


def gap_and_read(policy: Policy, chunk: int) -> tuple[float, float]:
    """A decoding stream's p95 gap in seconds during a long read, and that read's tok/s."""
    simulation = two_cpu_stages(policy, chunk)
    stream = simulation.submit("stream", prompt(16), 10**6)
    simulation.run(until=lambda: stream.tokens)
    read = simulation.submit("read", prompt(READ_TOKENS), 1)
    simulation.run(until=lambda: read.tokens)
    return p95_gap(stream.times_s), READ_TOKENS / read.first_token_s


def four_streams_tps(groups: int) -> float:
    simulation = two_cpu_stages(Policy(batch_groups=groups))
    for index in range(4):
        simulation.submit(str(index), prompt(8), 200)
    simulation.run()
    return 4 * 200 / simulation.now_s


def p95_gap(times_s: Sequence[float]) -> float:
    gaps = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    return statistics.quantiles(gaps, n=20, method="inclusive")[-1]


def four_agents(turn_tokens: int, end_tokens: int) -> Simulation:
    """Four conversations that grow by turns, on three slots of two GPU-like stages."""

    def layer_seconds(_: int, step: Step) -> float:
        return 0.0004 + 0.00003 * step.tokens

    simulation = Simulation(Capacity(2, 3, 4096, 3 * end_tokens), Policy(), layer_seconds, 24)
    names = itertools.count()

    def next_turn(history: Sequence[int]) -> None:
        def on_token(reply: Reply) -> None:
            if reply.finished and len(reply.prompt) < end_tokens:
                next_turn([*reply.prompt, *reply.tokens])

        simulation.submit(str(next(names)), [*history, *prompt(turn_tokens)], 200, on_token)

    for _ in range(4):
        next_turn([])
    return simulation


def simulated() -> None:
    policies: dict[str, Callable[[], Policy]] = {
        "Once per prompt": once_per_prompt,
        "512": partial(Policy, 512),
        "0": partial(Policy, 0),
        "auto": Policy,
    }
    print_table(
        f"Simulated: a {READ_TOKENS:,}-token read on two stages",
        [
            "--split-piece",
            "Idle, tok/s",
            "Beside a slot",
            "32-token wait, s",
            "p95 gap, s",
            "At chunk 1,024",
        ],
        (
            [
                name,
                f"{read_tps(make()):.1f}",
                f"{read_tps(make(), 8) / read_tps(make()):.2f}x",
                f"{short_wait_s(make()):.1f}",
                *(f"{gap_and_read(make(), chunk)[0]:.2f}" for chunk in (128, 1024)),
            ]
            for name, make in policies.items()
        ),
    )
    print(f"Two batch groups over one: {four_streams_tps(2) / four_streams_tps(1):.2f}x\n")
    _long_conversations()


def _long_conversations() -> None:
    simulation = four_agents(turn_tokens=20_000, end_tokens=400_000)
    scheduler = simulation.scheduler
    spent_s, steps = [0.0] * 5, [0] * 5  # by the longest open prompt, in hundreds of thousands

    def timed(method: Any, is_step: bool, *arguments: Any) -> Any:
        band = (
            max((j.conversation.prompt_tokens for j in scheduler.jobs.values()), default=0) // 10**5
        )
        start = time.perf_counter()
        result = method(*arguments)
        spent_s[band] += time.perf_counter() - start
        steps[band] += is_step
        return result

    for name in ("record", "next_steps"):
        setattr(scheduler, name, partial(timed, getattr(scheduler, name), name == "record"))
    simulation.run()
    replies = simulation.replies.values()
    print(
        f"Simulated: four conversations on three slots, to {max(len(r.prompt) for r in replies):,} "
        f"tokens in {len(replies)} turns. Of {sum(len(r.prompt) for r in replies):,} prompt "
        f"tokens, {sum(r.read_tokens for r in replies):,} were read."
    )
    print_table(
        "The scheduler's own time, measured",
        ["Prompt tokens", "Steps", "Microseconds a step"],
        (
            [
                f"{b}00k-{b + 1}00k".removeprefix("00"),
                steps[b],
                f"{1e6 * spent_s[b] / steps[b]:.0f}",
            ]
            for b in range(4)
        ),
    )
