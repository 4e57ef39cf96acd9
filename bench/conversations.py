"""Times a conversation's return from the disk cache, and the split's moves while serving."""

import statistics
import time
from functools import partial

import httpx

from bench.client import Stream, alternate, empty_cache, fresh_prompt, print_table
from bench.emulated import FAST_AND_SLOW_LINK, worker_commands
from bench.peer import GRANITE_LAYERS, granite_gguf
from gateway.cluster.calibration import AGREEING_REVIEWS
from gateway.settings import Intervals
from testbed.servers import serve, services

STORED_TOKENS = 4096
PROMPT_TOKENS = 512
CHUNK = 128
_EVEN_SPLIT = GRANITE_LAYERS // 2
# The split has settled once this long has passed without a move.
_SETTLED_S = (AGREEING_REVIEWS + 2) * Intervals.review_s


def _move(url: str, split: int) -> None:
    """Make the two-stage gateway at `url` start its second stage at layer `split`."""
    body = {"layer_split": split}
    httpx.post(f"{url}/v1/plan/apply", json=body, timeout=None, trust_env=False).raise_for_status()


def _split(url: str) -> int:
    """Return the first layer of the gateway's second stage, once any change of split has ended."""
    while not (reply := httpx.get(f"{url}/v1/plan", trust_env=False)).is_success:
        time.sleep(0.1)  # the split is moving
    return int(reply.json()["plans"][0]["split"][0])


def restore() -> None:
    """Time a conversation's prefill, its return from disk, and its pause while the split moves."""
    model = granite_gguf()
    prompt = fresh_prompt(STORED_TOKENS)
    flags = "--cpu-workers", 2, "--disk-cache-gib", 2
    with empty_cache():
        with serve(model, *flags, "--layer-split", 12) as served:
            Stream(served.url, fresh_prompt(128), 4).finish()  # pages the weights in
            prefill_s = Stream(served.url, prompt, 1).finish().first_token_s
        with serve(model, *flags, "--layer-split", 10) as served:
            Stream(served.url, fresh_prompt(128), 4).finish()
            restore_s = Stream(served.url, prompt, 1).finish().first_token_s
            stream = Stream(served.url, prompt, 400).wait_for_events(8)
            _move(served.url, 14)
            pause_s = stream.finish().longest_gap_s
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
    """Let `--rebalance auto` move from the even split, and then sweep the splits near its choice.

    The sweep comes last, so the gateway cannot have learnt from it.
    """
    flags = "--devices", "gpu0,gpu1", "--layer-split", _EVEN_SPLIT, "--rebalance", "auto"
    goal = "--layer-split-objective", "prompt", "--prompt-tokens", PROMPT_TOKENS
    sizes = "--chunk", CHUNK, "--slots", 2, "--context", 1024
    with (
        empty_cache(),
        services(*worker_commands(FAST_AND_SLOW_LINK)) as workers,
        serve(granite_gguf(), "--workers", ",".join(workers), *flags, *goal, *sizes) as served,
    ):
        chosen, even_tps = _prefill_until_settled(served.url)
        swept = range(max(chosen - 2, 1), min(chosen + 3, GRANITE_LAYERS))
        figures = alternate({split: partial(_prefill_at, served.url, split) for split in swept})
    rates = {_EVEN_SPLIT: even_tps} | {split: tps for split, (tps,) in figures.items()}
    labels = {_EVEN_SPLIT: "at the start", chosen: "--rebalance auto"}
    print_table(
        f"Emulated. A fast and a slow link, prompts of {PROMPT_TOKENS}",
        ["Split", "", "Prefill tok/s", "Of the best"],
        (
            [split, labels.get(split, ""), f"{tps:.1f}", f"{tps / max(rates.values()):.0%}"]
            for split, tps in rates.items()
        ),
    )


def _prefill_until_settled(url: str) -> tuple[int, float]:
    """Send prompts until `--rebalance auto` stops moving the split.

    Return the split that it settles on, and the median prefill rate in tok/s at the even split.
    """
    start_s = time.monotonic()
    deadline_s = start_s + 2 * _SETTLED_S
    split = _EVEN_SPLIT
    even_rates = []
    while time.monotonic() < deadline_s:
        tps = _prefill_tps(url)
        if (current := _split(url)) != split:
            split = current
            deadline_s = time.monotonic() + _SETTLED_S
            print(f"It had moved to {split} after {time.monotonic() - start_s:.0f} s.", flush=True)
        elif split == _EVEN_SPLIT:
            even_rates.append(tps)
    return split, statistics.median(even_rates)


def _prefill_at(url: str, split: int) -> list[float]:
    """Move to this split, and return a list with one figure, the prefill rate in tok/s."""
    _move(url, split)
    Stream(url, fresh_prompt(CHUNK), 1).finish()  # fills the expert caches
    return [_prefill_tps(url)]


def _prefill_tps(url: str) -> float:
    return Stream(url, fresh_prompt(PROMPT_TOKENS), 1).finish().prompt_tps
