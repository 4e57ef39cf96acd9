"""Sweeps splits by hand on emulated rigs, to see how close the planner's pick and predictions come.

Each card is a one-thread CPU worker that runs the real expert cache over real, paced copies.
"""

import contextlib
import os
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import httpx

from bench.client import ROUNDS, Stream, fresh_prompt, print_table
from bench.peer import granite_gguf
from tests.support.scenarios import p95_gap
from tests.support.servers import serve, services

LAYERS, CHUNK, PROMPT_TOKENS, OUTPUT_TOKENS = 24, 128, 512, 64
RIGS = {  # each card's GiB and its link's GB/s
    "A fast and a slow link": [(0.33, 0.5), (0.33, 0.05)],
    "Unequal memory": [(0.52, 0.05), (0.26, 0.05)],
    "Equal cards": [(0.38, 0.05), (0.38, 0.05)],
}


class _Run(NamedTuple):
    prompt_tps: float
    decode_tps: float
    link_busy: float  # of the stage that waited longest for its link, if any did for long


def emulated_cards(cards: list[tuple[float, float]]) -> list[tuple[object, ...]]:
    return [
        ("worker", "--threads", 1, "--memory-gib", gib, "--emulate-link-gbps", gbps)
        for gib, gbps in cards
    ]


@contextlib.contextmanager
def _gateway(workers: list[str], split: object) -> Iterator[httpx.Client]:
    flags = "--workers", ",".join(workers), "--devices", "gpu0,gpu1", "--layer-split", split
    sizes = "--chunk", CHUNK, "--slots", 2, "--context", 1024, "--prompt-tokens", PROMPT_TOKENS
    goal = "--layer-split-objective", "prompt", "--output-tokens", OUTPUT_TOKENS
    with (
        serve(granite_gguf(), *flags, *sizes, *goal) as served,
        httpx.Client(base_url=served.url, timeout=None, trust_env=False) as client,
    ):
        yield client


def _measure(client: httpx.Client) -> _Run:
    stream = Stream(str(client.base_url), fresh_prompt(PROMPT_TOKENS), OUTPUT_TOKENS).finish()

    def share(stage: Any, part: str) -> float:
        chunks = stage["chunks"][1:]
        return float(
            sum(c[part] for c in chunks) / sum(c["compute_ms"] + c["idle_ms"] for c in chunks)
        )

    stage = max(client.get("/v1/status").json()["stages"], key=lambda s: share(s, "link_wait_ms"))
    is_link_bound = share(stage, "link_wait_ms") > 0.5
    return _Run(stream.prompt_tps, stream.decode_tps, is_link_bound * share(stage, "link_busy_ms"))


def _overtaking(client: httpx.Client) -> str:
    url = str(client.base_url)
    stream = Stream(url, fresh_prompt(4), 1000).wait_for_pieces(2)
    read = Stream(url, fresh_prompt(3 * CHUNK), 1).finish()
    stream.abandon()
    stages = client.get("/v1/status").json()["stages"]
    chunk_s = max(statistics.median(c["compute_ms"] for c in s["chunks"]) for s in stages) / 1e3
    gap_s = p95_gap([at for at in stream.arrivals if at > read.sent])
    return (
        f"At the even split, a stream's p95 gap was {gap_s:.2f} s beside chunks of {chunk_s:.1f} s."
    )


def _sweep(name: str, cards: list[tuple[float, float]]) -> None:
    by_memory = round(LAYERS * cards[0][0] / (cards[0][0] + cards[1][0]))
    named = {"even": LAYERS // 2, "by memory": by_memory}
    notes: list[str] = []
    predictions: dict[int, list[Any]] = {}

    def calibrate() -> None:
        """Run the uncalibrated pick, and predict every split from that one run."""
        with _gateway(workers, named.get("first pick", "auto")) as client:
            named.setdefault("first pick", client.get("/v1/plan").json()["plans"][0]["split"][0])
            _measure(client)

            def predict(split: object) -> Any:
                return client.post("/v1/plan", json={"layer_split": split}).json()["plans"][0]

            pick = named.setdefault("calibrated pick", predict("auto")["split"][0])
            for split in sorted({*named.values(), pick - 1, pick + 1}):
                predictions.setdefault(split, []).append(predict(split))

    def run_at(split: int) -> _Run:
        with _gateway(workers, split) as client:
            run = _measure(client)
            if split == named["even"] and run.link_busy and not notes:
                notes.append(_overtaking(client))
        return run

    with services(*emulated_cards(cards)) as workers:
        rounds = []
        for _ in range(ROUNDS):
            calibrate()
            rounds.append({split: run_at(split) for split in predictions})
    runs = {
        split: _Run(*map(statistics.median, zip(*(each[split] for each in rounds), strict=True)))
        for split in predictions
    }
    predicted = {
        split: {
            rate: statistics.median(plan[rate] for plan in plans)
            for rate in ("prompt_tps", "decode_tps")
        }
        for split, plans in predictions.items()
    }

    best = max(run.prompt_tps for run in runs.values())
    print_table(
        f"Emulated. {name}: {' and '.join(f'{gib} GiB at {gbps} GB/s' for gib, gbps in cards)}",
        [
            "Split",
            "",
            "Prompt tok/s",
            "Of the best",
            "Predicted",
            "Decode tok/s",
            "Predicted",
            "Link busy",
        ],
        (
            [
                split,
                ", ".join(label for label, at in named.items() if at == split),
                f"{run.prompt_tps:.1f}",
                f"{run.prompt_tps / best:.0%}",
                f"{predicted[split]['prompt_tps'] / run.prompt_tps - 1:+.0%}",
                f"{run.decode_tps:.1f}",
                f"{predicted[split]['decode_tps'] / run.decode_tps - 1:+.0%}",
                f"{run.link_busy:.0%}" if run.link_busy else "",
            ]
            for split, run in runs.items()
        ),
    )
    print(*notes, flush=True)


def rigs() -> None:
    for name, cards in RIGS.items():
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, EVENER_CACHE_DIR=cache),
        ):
            _sweep(name, cards)
