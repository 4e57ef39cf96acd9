"""Run scheduling scenarios on simulated stages, for tests to bound and `bench` to print."""

import dataclasses
import itertools
import random
import statistics
from collections.abc import Sequence
from functools import partial

from evener.pipeline.step import Step
from gateway.scheduler.kv_manager import Capacity
from gateway.scheduler.pieces import Boundary, SplitPiece, piece_tokens
from gateway.scheduler.scheduler import Policy
from testbed.fakes.simulation import VOCABULARY, Reply, Simulation

PREFILL_TOKENS = 4096

_prompts = random.Random(0)


def prompt(tokens: int) -> list[int]:
    return _prompts.choices(range(VOCABULARY), k=tokens)


def two_cpu_stages(policy: Policy, chunk: int = 128) -> Simulation:
    """Return a simulation of two stages and four slots, roughly Granite Q4_K_M on two threads.

    One thread prefills 50 tok/s and decodes 20.
    """

    def layer_seconds(_: int, step: Step) -> float:
        return 0.0012 + 0.0008 * step.tokens

    return Simulation(Capacity(2, 4, chunk, 100_000), policy, layer_seconds)


def prefill_tps(policy: Policy, beside_tokens: int = 0) -> float:
    """Return the simulated rate of a long prefill, in tok/s.

    It starts beside another slot that has `beside_tokens` left to decode, or alone if that is 0.
    """
    simulation = two_cpu_stages(policy)
    if beside_tokens:
        other = simulation.submit("other", prompt(16), beside_tokens + 1)
        simulation.run(until=lambda: other.tokens)
    prefill = simulation.submit("prefill", prompt(PREFILL_TOKENS), 1)
    simulation.run()
    return PREFILL_TOKENS / prefill.first_token_s


def short_wait_s(policy: Policy) -> float:
    """Return the simulated time to first token of a short request sent during a long prefill."""
    simulation = two_cpu_stages(policy)
    simulation.submit("prefill", prompt(PREFILL_TOKENS), 1)
    simulation.after(20, partial(simulation.submit, "short", prompt(32), 1))
    simulation.run()
    return simulation.replies["short"].first_token_s


def gap_and_prefill(policy: Policy, chunk: int) -> tuple[float, float]:
    """Return a stream's p95 gap in seconds during a long prefill, and that prefill's tok/s."""
    simulation = two_cpu_stages(policy, chunk)
    stream = simulation.submit("stream", prompt(16), 10**6)
    simulation.run(until=lambda: stream.tokens)
    prefill = simulation.submit("prefill", prompt(PREFILL_TOKENS), 1)
    simulation.run(until=lambda: prefill.tokens)
    return p95_gap(stream.times_s), PREFILL_TOKENS / prefill.first_token_s


def four_streams_tps(groups: int) -> float:
    """Return the total simulated tok/s of four streams that decode in `groups` micro-batches."""
    simulation = two_cpu_stages(Policy(batch_groups=groups))
    for index in range(4):
        simulation.submit(str(index), prompt(8), 200)
    simulation.run()
    return 4 * 200 / simulation.now_s


def p95_gap(times_s: Sequence[float]) -> float:
    """Return the 95th percentile of the gaps between these consecutive times."""
    gaps = [later - earlier for earlier, later in itertools.pairwise(times_s)]
    return statistics.quantiles(gaps, n=20, method="inclusive")[-1]


def four_agents(turn_tokens: int, end_tokens: int) -> Simulation:
    """Return a simulation, not yet run, of four conversations on three slots of two fast stages.

    Each turn adds `turn_tokens` and a reply to a conversation, until its prompt reaches
    `end_tokens`.
    """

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


def once_per_prompt() -> Policy:
    """Return a baseline policy that checks for decoding slots only when a prompt's prefill begins.

    The real policy checks again before each piece, the run of tokens prefilled without a pause.
    """
    decoding_at_first: dict[str, bool] = {}

    def rule(split_piece: SplitPiece, at: Boundary) -> int:
        decoding = decoding_at_first.setdefault(at.request_id, at.decoding)
        return piece_tokens(split_piece, dataclasses.replace(at, decoding=decoding))

    return Policy(split_piece=0, piece_rule=rule)
