"""The planner's tok/s beside a running server's, at a first start and once it is calibrated."""

import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import httpx

from bench.client import ROUNDS, Stream, fresh_prompt, print_table, random_prompt
from bench.offload.rigs import RIGS, emulated_cards
from bench.peer import granite_gguf, random_gguf
from tests.support.models.random_gguf import THIN, THIN_FORMATS, WIDE, WIDE_FORMATS
from tests.support.servers import serve, services

_OUTPUT_TOKENS = 96
_RATES = "prompt_tps", "decode_tps"


class _Rig(NamedTuple):
    model: Callable[[], Path]
    workers: Sequence[Sequence[object]]
    prompt_tokens: int = 512
    prompts: Callable[[int], list[int]] = fresh_prompt


def _rigs() -> dict[str, _Rig]:
    one, two = [("worker", "--threads", 2)], [("worker", "--threads", 1)] * 2
    thin = partial(random_gguf, "thin", THIN, THIN_FORMATS)
    wide = partial(random_gguf, "wide", WIDE, WIDE_FORMATS)
    tokens = partial(random_prompt, vocabulary=WIDE.vocabulary)
    return {
        **{name: _Rig(granite_gguf, emulated_cards(cards)) for name, cards in RIGS.items()},
        "A large card and a small one": _Rig(
            granite_gguf, emulated_cards([(1.2, 0.6), (0.3, 0.03)]), 1500
        ),
        "Granite, one CPU worker": _Rig(granite_gguf, one),
        "Granite, two CPU workers": _Rig(granite_gguf, two),
        "thin, one CPU worker": _Rig(thin, two[:1], 1536, tokens),
        "thin, two CPU workers": _Rig(thin, two, 1536, tokens),
        "wide, one CPU worker": _Rig(wide, one, prompts=tokens),
        "wide, two CPU workers": _Rig(wide, two, prompts=tokens),
    }


def predictions() -> None:
    """RIGS, if set, holds parts of the rigs' names, between commas."""
    rows = []
    for name, rig in _rigs().items():
        if any(part in name for part in os.environ.get("RIGS", "").split(",")):
            with (
                tempfile.TemporaryDirectory() as cache,
                mock.patch.dict(os.environ, EVENER_CACHE_DIR=cache),
            ):
                rows.append([name, *_compare(rig)])
            print(*rows[-1], sep=" | ", flush=True)
    errors = ["First start", "Calibrated"]
    headers = ["", "Split", "Prefill tok/s", *errors, "Decode tok/s", *errors]
    print_table("Measured speeds, and the errors of their predictions", headers, rows)


def _compare(rig: _Rig) -> list[str]:
    """One request calibrates. The predictions are held against the median of later ones."""
    ids = [f"{'gpu' if '--memory-gib' in w else 'cpu'}{at}" for at, w in enumerate(rig.workers)]
    sizes = "--slots", 2, "--context", rig.prompt_tokens + 512, "--chunk", 128
    goal = "--prompt-tokens", rig.prompt_tokens, "--output-tokens", _OUTPUT_TOKENS
    placement = "--devices", ",".join(ids), "--layer-split-objective", "prompt"
    with (
        services(*rig.workers) as workers,
        serve(rig.model(), "--workers", ",".join(workers), *sizes, *goal, *placement) as served,
        httpx.Client(base_url=served.url, timeout=None, trust_env=False) as client,
    ):

        def run() -> Stream:
            return Stream(served.url, rig.prompts(rig.prompt_tokens), _OUTPUT_TOKENS).finish()

        first = client.get("/v1/plan").json()["plans"][0]
        run()
        reply = client.post("/v1/plan", json={"split": first["split"] or None})
        calibrated = reply.raise_for_status().json()["plans"][0]
        runs = [run() for _ in range(ROUNDS)]
    cells = [",".join(map(str, first["split"])) or "-"]
    for rate in _RATES:
        speeds = [getattr(stream, rate) for stream in runs]
        errors = (plan[rate] / median(speeds) - 1 for plan in (first, calibrated))
        cells += [f"{median(speeds):.0f} ({min(speeds):.0f}-{max(speeds):.0f})"]
        cells += [f"{error:+.0%}" for error in errors]
    return cells
