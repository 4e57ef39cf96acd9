"""Times the split that each objective picks, beside the even split, on two emulated cards.

The picks are those of a first start, which has only its probes to go by. The cards' order is fixed.
Behind a slow link, the planner chooses the chunk size of every split, the even one included.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, get_args

import httpx

from bench.client import Stream, alternate, connect, empty_cache, fresh_prompt, print_table
from bench.emulated import FAST_AND_SLOW_LINK, Card, worker_commands
from bench.peer import GRANITE_LAYERS, granite_gguf
from evener.planning.plan import ObjectiveName
from testbed.servers import serve, services

_PROMPT_TOKENS = 2048
_OUTPUT_TOKENS = 256
_WIDE_LINK_GBPS = 25  # PCIe 4.0 x16
_EVEN = "The even split"
# Each arm's body for `POST /v1/plan`.
_ARMS: dict[str, dict[str, object]] = {
    _EVEN: {"layer_split": GRANITE_LAYERS // 2},
    **{name: {"layer_split_objective": name} for name in get_args(ObjectiveName)},
}


class _Placement(NamedTuple):
    layer_split: int
    chunk: int


def rigs() -> None:
    """Time each objective's split on two emulated rigs: unequal cards, and unequal links."""
    # Decode is fastest with most layers on the first card, and prefill with half on each.
    # Their sizes differ because the gateway averages the speeds of cards that have one name.
    unequal = Card(0.5, _WIDE_LINK_GBPS, decode_threads=2), Card(0.45, _WIDE_LINK_GBPS)
    # The chunk is fixed because a prompt of one chunk would get the first card's second thread,
    # and so both cores. On wide links a larger chunk saves next to no copying.
    _compare("A fast and a slow card", unequal, "--chunk", 256)
    _compare("A fast and a slow link", FAST_AND_SLOW_LINK)


def _compare(rig_name: str, cards: Sequence[Card], *rig_flags: object) -> None:
    """Print the speeds at each objective's split and at the even one, on two emulated cards.

    `rig_flags` are further flags for `evener serve`.
    """
    flags = (
        *("--devices", "gpu0,gpu1", "--slots", 1, "--park-gib", 0),
        *("--prompt-tokens", _PROMPT_TOKENS, "--output-tokens", _OUTPUT_TOKENS),
        *("--context", _PROMPT_TOKENS + _OUTPUT_TOKENS, *rig_flags),
    )
    with (
        empty_cache(),
        services(*worker_commands(cards)) as workers,
        serve(granite_gguf(), "--workers", ",".join(workers), *flags) as served,
        connect(served.url) as client,
    ):
        plans = {
            arm: client.post("/v1/plan", json=body).raise_for_status().json()["plans"][0]
            for arm, body in _ARMS.items()
        }
        picks = {arm: _Placement(plan["split"][0], plan["chunk"]) for arm, plan in plans.items()}
        _warm_up(served.url)  # so that the first placement too loads with routing counts
        figures = alternate({pick: partial(_measure, client, pick) for pick in picks.values()})

    even_prefill_tps, even_decode_tps, _ = figures[picks[_EVEN]]
    rows = []
    for arm, pick in picks.items():
        prefill_tps, decode_tps, request_s = figures[pick]
        prefill = f"{prefill_tps:.1f}", f"{prefill_tps / even_prefill_tps:.2f}x"
        decode = f"{decode_tps:.1f}", f"{decode_tps / even_decode_tps:.2f}x"
        predicted = f"{plans[arm]['prompt_tps']:.1f}, {plans[arm]['decode_tps']:.1f}"
        rows.append([arm, *pick, *prefill, *decode, f"{request_s:.1f}", predicted])
    speeds = "Prefill, tok/s", "Of even", "Decode, tok/s", "Of even"
    print_table(
        f"Emulated. {rig_name}: {cards[0]}, then {cards[1]}. "
        f"Granite Q4_K_M prefills {_PROMPT_TOKENS:,} tokens and decodes {_OUTPUT_TOKENS}",
        ["Objective", "Split", "Chunk", *speeds, "Whole request, s", "Predicted tok/s"],
        rows,
    )


def _measure(client: httpx.Client, placement: _Placement) -> tuple[float, float, float]:
    """Move to the placement, and return a request's prefill rate, decode rate and seconds."""
    url = str(client.base_url)
    client.post("/v1/plan/apply", json=placement._asdict()).raise_for_status()
    _warm_up(url)
    stream = Stream(url, fresh_prompt(_PROMPT_TOKENS), _OUTPUT_TOKENS).finish()
    return stream.prompt_tps, stream.decode_tps, stream.arrivals[-1] - stream.sent


def _warm_up(url: str) -> None:
    Stream(url, fresh_prompt(64), 32).finish()
