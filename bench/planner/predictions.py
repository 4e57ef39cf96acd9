"""The planner's tok/s beside a running server's, at a first start and once it is calibrated."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench.client import (
    ROUNDS,
    Stream,
    connect,
    empty_cache,
    fresh_prompt,
    print_table,
    random_prompt,
)
from bench.emulated import FAST_AND_SLOW_LINK, Card, worker_commands
from bench.peer import granite_gguf, random_gguf
from testbed.models.random_gguf import THIN, THIN_FORMATS, WIDE, WIDE_FORMATS
from testbed.servers import serve, services

_OUTPUT_TOKENS = 96
_REQUESTS = 2
_RATES = "prompt_tps", "decode_tps"


class _Rig(NamedTuple):
    model: Callable[[], Path]
    workers: Sequence[Sequence[object]]
    prompt_tokens: int = 512
    prompts: Callable[[int], list[int]] = fresh_prompt


class _Outcome(NamedTuple):
    tps: float
    first_error: float
    calibrated_error: float


def _rigs() -> dict[str, _Rig]:
    one = [("worker", "--threads", 2)]
    two = [("worker", "--threads", 1)] * 2
    thin = partial(random_gguf, "thin", THIN, THIN_FORMATS)
    wide = partial(random_gguf, "wide", WIDE, WIDE_FORMATS)
    tokens = partial(random_prompt, vocabulary=WIDE.vocabulary)
    return {
        "A fast and a slow link": _Rig(granite_gguf, worker_commands(FAST_AND_SLOW_LINK)),
        "Unequal memory": _Rig(granite_gguf, worker_commands([Card(0.52, 0.05), Card(0.26, 0.05)])),
        "Equal cards": _Rig(granite_gguf, worker_commands([Card(0.38, 0.05)] * 2)),
        "A large card and a small one": _Rig(
            granite_gguf, worker_commands([Card(1.2, 0.6), Card(0.3, 0.03)]), 1500
        ),
        "Granite, one CPU worker": _Rig(granite_gguf, one),
        "Granite, two CPU workers": _Rig(granite_gguf, two),
        "Granite, two CPU workers that lend their cores": _Rig(
            granite_gguf, [(*worker, "--burst-threads", 2) for worker in two]
        ),
        "thin, one CPU worker": _Rig(thin, two[:1], 1536, tokens),
        "thin, two CPU workers": _Rig(thin, two, 1536, tokens),
        "wide, one CPU worker": _Rig(wide, one, prompts=tokens),
        "wide, two CPU workers": _Rig(wide, two, prompts=tokens),
    }


def predictions() -> None:
    """Run every rig, or those whose names contain one of the comma-separated parts of RIGS."""
    parts = os.environ.get("RIGS", "").split(",")
    rigs = {name: rig for name, rig in _rigs().items() if any(part in name for part in parts)}
    starts: dict[str, list[list[_Outcome]]] = {name: [] for name in rigs}
    for _ in range(ROUNDS):  # a rig's starts lie apart, since a machine's speed drifts
        for name, rig in rigs.items():
            with empty_cache():
                starts[name].append(_start(rig))
            print(name, *_cells(starts[name][-1:]), sep=" | ", flush=True)
    errors = ["First start", "Calibrated"]
    print_table(
        f"Measured speeds, and the errors of their predictions: medians of {ROUNDS} starts",
        ["", "Prefill tok/s", *errors, "Decode tok/s", *errors],
        ([name, *_cells(each)] for name, each in starts.items()),
    )


def _cells(starts: Sequence[Sequence[_Outcome]]) -> Iterator[str]:
    """Yield table cells for prefill and then decode: the median speed, and two errors.

    `starts` has the two outcomes of each start of a server. The errors are those of the prediction
    at the first start, and of the one after calibration.
    """
    for outcomes in zip(*starts, strict=True):
        speeds, *predictions = zip(*outcomes, strict=True)
        yield f"{median(speeds):.0f}"
        for errors in predictions:
            spread = f" ({min(errors):+.0%} to {max(errors):+.0%})" if len(errors) > 1 else ""
            yield f"{median(errors):+.0%}{spread}"


def _start(rig: _Rig) -> list[_Outcome]:
    """Start a new server, and return its outcomes for prefill and for decode.

    An outcome is the measured speed, with the errors of the planner's predictions before and after
    some earlier requests have calibrated it.
    """
    ids = [f"{'gpu' if '--memory-gib' in w else 'cpu'}{at}" for at, w in enumerate(rig.workers)]
    sizes = "--slots", 2, "--context", rig.prompt_tokens + 512, "--chunk", 128
    goal = "--prompt-tokens", rig.prompt_tokens, "--output-tokens", _OUTPUT_TOKENS
    placement = "--devices", ",".join(ids), "--layer-split-objective", "prompt"
    with (
        services(*rig.workers) as workers,
        serve(rig.model(), "--workers", ",".join(workers), *sizes, *goal, *placement) as served,
        connect(served.url) as client,
    ):

        def run_requests() -> list[Stream]:
            prompts = (rig.prompts(rig.prompt_tokens) for _ in range(_REQUESTS))
            return [Stream(served.url, prompt, _OUTPUT_TOKENS).finish() for prompt in prompts]

        first = client.get("/v1/plan").json()["plans"][0]
        run_requests()
        reply = client.post("/v1/plan", json={"split": first["split"] or None})
        calibrated = reply.raise_for_status().json()["plans"][0]
        streams = run_requests()
    speeds = {rate: median(getattr(stream, rate) for stream in streams) for rate in _RATES}
    return [
        _Outcome(tps, first[rate] / tps - 1, calibrated[rate] / tps - 1)
        for rate, tps in speeds.items()
    ]
