"""What long conversations are spared: a prefill after a restart, and a restart for a new split."""

import itertools
import statistics
import time
from functools import partial

import httpx

from bench.client import Stream, alternate, empty_cache, fresh_prompt, print_table
from bench.emulated import FAST_AND_SLOW_LINK, worker_commands
from bench.peer import GRANITE_LAYERS, granite_gguf
from gateway.cluster.calibration import AGREEING_REVIEWS
from gateway.settings import Intervals
from tests.support.servers import serve, services

STORED_TOKENS = 4096
PROMPT_TOKENS = 512
CHUNK = 128
# The split has settled once this long has passed without a move.
_SETTLED_S = (AGREEING_REVIEWS + 2) * Intervals.review_s


def _move(url: str, split: int) -> None:
    body = {"layer_split": split}
    httpx.post(f"{url}/v1/plan/apply", json=body, timeout=None, trust_env=False).raise_for_status()


def _split(url: str) -> int:
    while not (reply := httpx.get(f"{url}/v1/plan", trust_env=False)).is_success:
        time.sleep(0.1)  # it is moving
    return int(reply.json()["plans"][0]["split"][0])


def restore() -> None:
    model, prompt = granite_gguf(), fresh_prompt(STORED_TOKENS)
    flags = "--cpu-workers", 2, "--disk-cache-gib", 2, "--layer-split"
    with empty_cache():
        with serve(model, *flags, 12) as served:
            Stream(served.url, fresh_prompt(128), 4).finish()  # pages the weights in
            prefill_s = Stream(served.url, prompt, 1).finish().first_token_s
        with serve(model, *flags, 10) as served:
            Stream(served.url, fresh_prompt(128), 4).finish()
            restore_s = Stream(served.url, prompt, 1).finish().first_token_s
            stream = Stream(served.url, prompt, 400).wait_for_events(8)
            _move(served.url, 14)
            pause_s = max(b - a for a, b in itertools.pairwise(stream.finish().arrivals))
    rows = {
        "Prefill": prefill_s,
        "From disk, after a restart at another split": restore_s,
        "Its stream's pause while the split moves": pause_s,
    }
    print_table(
        f"A {STORED_TOKENS:,}-token conversation on two CPU stages",
        ["", "Seconds", "Of the prefill"],
        ([name, f"{seconds:.2f}", f"{seconds / prefill_s:.1%}"] for name, seconds in rows.items()),
    )


def rebalance() -> None:
    """The sweep comes last, so the gateway cannot have learnt from it."""

    def prefill(url: str) -> float:
        return Stream(url, fresh_prompt(PROMPT_TOKENS), 1).finish().prompt_tps

    def at_split(url: str, split: int) -> list[float]:
        _move(url, split)
        Stream(url, fresh_prompt(CHUNK), 1).finish()  # fills the expert caches
        return [prefill(url)]

    model, even = granite_gguf(), GRANITE_LAYERS // 2
    flags = "--devices", "gpu0,gpu1", "--layer-split", even, "--layer-split-objective", "prompt"
    sizes = "--chunk", CHUNK, "--slots", 2, "--context", 1024, "--prompt-tokens", PROMPT_TOKENS
    with (
        empty_cache(),
        services(*worker_commands(FAST_AND_SLOW_LINK)) as workers,
        serve(model, "--workers", ",".join(workers), *flags, *sizes, "--rebalance", "auto") as up,
    ):
        start_s = moved_s = time.monotonic()
        split, at_even = even, []
        while time.monotonic() - moved_s < _SETTLED_S * (2 if split == even else 1):
            rate = prefill(up.url)
            if (now := _split(up.url)) != split:
                split, moved_s = now, time.monotonic()
                print(f"It had moved to {split} after {moved_s - start_s:.0f} s.", flush=True)
            elif split == even:
                at_even.append(rate)
        swept = range(max(split - 2, 1), min(split + 3, GRANITE_LAYERS))
        figures = alternate({str(at): partial(at_split, up.url, at) for at in swept})
    rates = {str(even): statistics.median(at_even)} | {at: x for at, (x,) in figures.items()}
    labels = {str(even): "at the start", str(split): "--rebalance auto"}
    print_table(
        f"Emulated. A fast and a slow link, prompts of {PROMPT_TOKENS}",
        ["Split", "", "Prefill tok/s", "Of the best"],
        (
            [at, labels.get(at, ""), f"{rate:.1f}", f"{rate / max(rates.values()):.0%}"]
            for at, rate in rates.items()
        ),
    )
