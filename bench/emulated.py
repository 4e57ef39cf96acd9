"""Emulated cards: one-thread CPU workers that run the real expert cache over real, paced copies."""

from collections.abc import Iterable
from typing import NamedTuple


class Card(NamedTuple):
    memory_gib: float
    link_gbps: float
    decode_threads: int = 1  # a second one stands for a card with faster memory

    def __str__(self) -> str:
        threads = f", decoding on {self.decode_threads} threads" if self.decode_threads > 1 else ""
        return f"{self.memory_gib:g} GiB at {self.link_gbps:g} GB/s{threads}"


FAST_AND_SLOW_LINK = Card(0.33, 0.5), Card(0.33, 0.05)


def worker_commands(cards: Iterable[Card]) -> list[tuple[object, ...]]:
    """Return the arguments of each card's worker, as `services` takes them."""
    return [
        (
            *("worker", "--threads", 1, "--burst-threads", card.decode_threads),
            *("--memory-gib", card.memory_gib, "--emulate-link-gbps", card.link_gbps),
        )
        for card in cards
    ]
