"""A long prefill on two cards with unequal links, composed from measured and counted parts.

No such rig has been timed. The compute is an H100's, doubled as for an RTX 3090. The bytes on each
link are counted on the null CUDA device, and cross at PCIe 4.0's usual speeds. llama.cpp holds half
of the experts, and Evener gets the memory that this takes, split evenly between the cards.
"""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from bench.client import print_table
from bench.null_cuda.engines import TWO_LINKS_GBPS
from bench.null_cuda.scenarios import LONG_CONTEXT, LONG_PROMPT_ROWS, LONG_PROMPT_TOKENS, Row
from bench.offload.counts import count, matching_gib
from bench.offload.sizes import expert_bytes
from evener.checkpoint import read_shape
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.memory import GIB, hand_off_bytes_per_token
from evener.planning.model_shape import ModelShape
from evener.planning.plan import Plan, PlanOptions, PlanRequest
from planner_svc.cost.engines.evener import EvenerRules
from planner_svc.hardware.catalog import CatalogEntry, find_card
from planner_svc.planner import rank
from testbed.models.random_gguf import FULL, WIDE_FORMATS, write_sparse_model

_SHARE = 0.5
_CARD_GIB = 24
_CARD = "RTX 3090"

# Measured on an H100 with every expert resident: a chunk through all layers, in a prompt of 8,192.
_MEASURED_CHUNK = 8192
_MEASURED_PROMPT_TOKENS = 8192
_LLAMA_CPP_MS = 1522
_EVENER_MS = 1650
_SLOWDOWN = 2


class _Time(NamedTuple):
    """The critical path of a whole prefill has these parts, in seconds."""

    compute: float
    link: float  # the copies that compute does not hide
    hand_offs: float
    filling: float  # of the pipeline

    @property
    def total(self) -> float:
        return sum(self)


def two_cards() -> None:
    """Print both engines' estimated times for a long prompt on two cards with unequal links."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model.gguf")
        write_sparse_model(model, FULL, WIDE_FORMATS)
        shape = read_shape(str(model), "none")
    for row in LONG_PROMPT_ROWS:
        _compare(shape, count("evener", [row])[row], count("llama.cpp", [row])[row])


def _compare(shape: ModelShape, ours: Row, theirs: Row) -> None:
    """Print both engines' times on two equal cards, of the size that llama.cpp needs.

    `ours` and `theirs` are Evener's and llama.cpp's counts for the prompt on the null CUDA device.
    """
    gib = matching_gib(theirs)
    chunk = ours["chunk"]
    streamed = _streamed_bytes(shape, ours)
    exactly_half = [(1 - _SHARE) * expert_bytes(shape) / 2] * 2
    name = f"Evener --chunk {chunk}"
    times = {
        f"llama.cpp -ub {theirs['chunk']}": _llama_cpp(shape, theirs),
        name: _evener(shape, chunk, streamed),
        f"{name}, with exactly half cached": _evener(shape, chunk, exactly_half),
    }
    _print(gib, times, {name: _predicted(shape, _measured_card(shape), gib, chunk).prompt_tps})

    for engine, row in ("llama.cpp", theirs), ("Evener", ours):
        links = " and ".join(f"{_link_bytes(row, index) / 1e9:.1f}" for index in range(2))
        peaks = " and ".join(f"{nbytes / GIB:.1f}" for nbytes in row["peak_bytes"])
        print(f"Counted for {engine}: {links} GB on the links, and {peaks} GiB allocated.")
    cached = 1 - sum(streamed) / expert_bytes(shape)
    print(
        f"During this prefill llama.cpp keeps {_SHARE:.0%} of the experts, and Evener {cached:.0%}."
    )
    if gib > _CARD_GIB:
        print(f"This does not fit two cards of {_CARD_GIB} GiB.")
    listed_tps = _predicted(shape, _card(), gib, chunk).prompt_tps
    print(
        "The prediction is for a card that takes the doubled time on the measured run. "
        f"For its catalog's {_CARD}, the planner predicts {listed_tps:,.0f} tok/s."
    )


def _print(gib: float, times: dict[str, _Time], predicted_tps: dict[str, float]) -> None:
    """Print each setup's prefill time by part, on cards of `gib`, with its speed over the first's.

    `predicted_tps` has the planner's predictions, for those setups that have one.
    """
    peer_s = next(iter(times.values())).total
    rows = []
    for name, time in times.items():
        tps = LONG_PROMPT_TOKENS / time.total
        predicted = predicted_tps.get(name)
        rows.append(
            [
                name,
                *(f"{seconds:.1f}" for seconds in (*time, time.total)),
                f"{tps:,.0f}",
                f"{peer_s / time.total:.2f}x",
                f"{predicted:,.0f} ({predicted / tps - 1:+.0%})" if predicted else "",
            ]
        )
    print_table(
        f"Composed: {LONG_PROMPT_TOKENS:,} tokens on two cards of {gib:.1f} GiB, on x16 and x4, "
        f"at {_SLOWDOWN} x each engine's compute time on an H100",
        ["", "Compute, s", "Link", "Hand-offs", "Filling", "In all", "tok/s", "Ratio", "Predicted"],
        rows,
    )


def _llama_cpp(shape: ModelShape, counted: Row) -> _Time:
    """Estimate llama.cpp's time for the long prompt, from the bytes `counted` on each link.

    Its cards take turns, and each copy holds up the compute.
    """
    link_s = sum(
        _link_bytes(counted, card) / gbps / 1e9 for card, gbps in enumerate(TWO_LINKS_GBPS)
    )
    hand_offs_s = sum(_hand_off_bytes(shape) / gbps / 1e9 for gbps in TWO_LINKS_GBPS)
    return _Time(_compute_s(_LLAMA_CPP_MS), link_s - hand_offs_s, hand_offs_s, filling=0)


def _streamed_bytes(shape: ModelShape, counted: Row) -> list[float]:
    """Return the bytes of experts that cross each card's link for one chunk of the counted run."""
    chunks = LONG_PROMPT_TOKENS / counted["chunk"]
    return [(_link_bytes(counted, card) - _hand_off_bytes(shape)) / chunks for card in range(2)]


def _evener(shape: ModelShape, chunk: int, streamed: list[float]) -> _Time:
    """Estimate Evener's time for the long prompt: all chunks on the slower stage, one on the other.

    `streamed` has the bytes of experts that cross each card's link for one chunk.
    """
    chunks = LONG_PROMPT_TOKENS / chunk
    stages = []
    for streamed_bytes, gbps in zip(streamed, TWO_LINKS_GBPS, strict=True):
        # The card reads and writes the rest of its layers' experts, to gather them into a stack.
        gather_s = 2 * (expert_bytes(shape) / 2 - streamed_bytes) / _listed().memory_gbps / 1e9
        compute_s = _compute_s(_EVENER_MS) / 2 + chunks * gather_s
        streaming_s = streamed_bytes / gbps / 1e9
        stage = _Time(
            compute=compute_s,
            link=max(0, chunks * streaming_s - compute_s),
            hand_offs=_hand_off_bytes(shape) / gbps / 1e9,
            filling=streaming_s / (len(shape.layers) / 2),  # the first layer of the first chunk
        )
        stages.append(stage)
    faster, slower = sorted(stages, key=lambda stage: stage.total)
    between_processes_s = _hand_off_bytes(shape) / chunks / EvenerRules.loopback_gbps / 1e9
    other_stage_s = (faster.total - faster.filling) / chunks + faster.filling
    return slower._replace(filling=slower.filling + other_stage_s + between_processes_s)


def _compute_s(measured_ms: float) -> float:
    """Scale an H100's measured time for one chunk to the long prompt on the slower card.

    A deeper context or a larger batch would change both engines' times alike, so neither counts.
    """
    return _SLOWDOWN * measured_ms / 1e3 * LONG_PROMPT_TOKENS / _MEASURED_CHUNK


def _link_bytes(counted: Row, card: int) -> float:
    """Return the counted bytes on this card's link, in both directions."""
    return float(counted[f"upload_bytes_{card}"] + counted[f"download_bytes_{card}"])


def _hand_off_bytes(shape: ModelShape) -> int:
    """Return the bytes of activations that the whole prompt passes between the stages."""
    return LONG_PROMPT_TOKENS * hand_off_bytes_per_token(shape)


def _listed() -> CatalogEntry:
    """Return the catalog's entry for the card."""
    listed = find_card(_CARD)
    assert listed
    return listed


def _card(speed_up: float = 1.0) -> Device:
    """Return the catalog's card, with its clock and its memory `speed_up` times as fast."""
    listed = _listed()
    return Device(
        "gpu0",
        _CARD,
        sm_count=listed.sm_count,
        clock_ghz=speed_up * listed.clock_ghz,
        memory_gbps=speed_up * listed.memory_gbps,
    )


def _measured_card(shape: ModelShape) -> Device:
    """Return a card whose predicted time for a chunk is Evener's on an H100, times `_SLOWDOWN`."""
    roomy = dataclasses.replace(_card(), free_gib=1000)
    sizes = {"chunk": _MEASURED_CHUNK, "prompt_tokens": _MEASURED_PROMPT_TOKENS}
    (stage,) = _plan(shape, (roomy,), **sizes).stages
    return _card(speed_up=stage.prompt_ms / (_SLOWDOWN * _EVENER_MS))


def _predicted(shape: ModelShape, card: Device, gib: float, chunk: int) -> Plan:
    """Return the planner's plan for two such cards of `gib` each, at the even split."""
    devices = tuple(
        dataclasses.replace(card, id=f"gpu{index}", free_gib=gib, h2d_gbps=gbps)
        for index, gbps in enumerate(TWO_LINKS_GBPS)
    )
    even_split = (len(shape.layers) // 2,)
    return _plan(shape, devices, prompt_tokens=LONG_PROMPT_TOKENS, split=even_split, chunk=chunk)


def _plan(shape: ModelShape, devices: tuple[Device, ...], **settings: Any) -> Plan:
    ids = tuple(device.id for device in devices)
    options = PlanOptions(devices=ids, slots=1, context=LONG_CONTEXT, top=1, **settings)
    return rank(PlanRequest(Inventory((Host(devices=devices),)), shape, options)).plans[0]
