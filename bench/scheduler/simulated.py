"""Prints the scheduling scenarios' figures on simulated stages, free of the machine's noise."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from bench.client import print_table
from gateway.scheduler.scheduler import Policy
from testbed.scenarios import (
    PREFILL_TOKENS,
    four_agents,
    four_streams_tps,
    gap_and_prefill,
    once_per_prompt,
    prefill_tps,
    short_wait_s,
)

_BUCKETS = 4
_BUCKET_TOKENS = 100_000


def simulated() -> None:
    """Print the speeds and waits of each --split-piece policy, on simulated stages."""
    policies: dict[str, Callable[[], Policy]] = {
        "Once per prompt": once_per_prompt,
        "512": partial(Policy, 512),
        "0": partial(Policy, 0),
        "auto": Policy,
    }
    print_table(
        f"Simulated: a {PREFILL_TOKENS:,}-token prefill on two stages",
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
                f"{prefill_tps(make()):.1f}",
                f"{prefill_tps(make(), 8) / prefill_tps(make()):.2f}x",
                f"{short_wait_s(make()):.1f}",
                *(f"{gap_and_prefill(make(), chunk)[0]:.2f}" for chunk in (128, 1024)),
            ]
            for name, make in policies.items()
        ),
    )
    print(f"Two batch groups over one: {four_streams_tps(2) / four_streams_tps(1):.2f}x\n")
    _long_conversations()


def _long_conversations() -> None:
    """Print how much of four growing conversations is prefilled, and the scheduler's own time."""
    simulation = four_agents(turn_tokens=20_000, end_tokens=_BUCKETS * _BUCKET_TOKENS)
    scheduler = simulation.scheduler
    # Both are by the bucket of the longest open prompt.
    spent_s = [0.0] * (_BUCKETS + 1)
    steps = [0] * (_BUCKETS + 1)

    def timed(method: Any, is_step: bool, *arguments: Any) -> Any:
        """Call a scheduler's method and add up its time. With `is_step`, count a step too."""
        longest = max((len(each.prompt) for each in scheduler.requests.values()), default=0)
        bucket = longest // _BUCKET_TOKENS
        start = time.perf_counter()
        result = method(*arguments)
        spent_s[bucket] += time.perf_counter() - start
        steps[bucket] += is_step
        return result

    for name in ("update", "schedule"):
        setattr(scheduler, name, partial(timed, getattr(scheduler, name), name == "update"))
    simulation.run()
    replies = simulation.replies.values()
    print(
        f"Simulated: four conversations on three slots, to {max(len(r.prompt) for r in replies):,} "
        f"tokens in {len(replies)} turns. Of {sum(len(r.prompt) for r in replies):,} prompt "
        f"tokens, {sum(r.prefilled_tokens for r in replies):,} were prefilled."
    )
    print_table(
        "The scheduler's own time, measured",
        ["Prompt tokens", "Steps", "Microseconds a step"],
        (
            [
                f"{bucket * _BUCKET_TOKENS:,} to {(bucket + 1) * _BUCKET_TOKENS:,}",
                steps[bucket],
                f"{1e6 * spent_s[bucket] / steps[bucket]:.0f}",
            ]
            for bucket in range(_BUCKETS)
        ),
    )
