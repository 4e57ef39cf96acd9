"""Look up the nominal figures of common cards by name."""

import csv
import functools
import re
from dataclasses import dataclass
from importlib import resources


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    memory_gib: float  # 0 where the card comes in several sizes or shares the host's
    sm_count: int
    clock_ghz: float
    memory_gbps: float
    pcie_gen: int
    pcie_width: int
    architecture: str  # a key of speeds.ARCHITECTURES


UNKNOWN_CARD = CatalogEntry(
    name="a mid-range card",
    memory_gib=0,
    sm_count=40,
    clock_ghz=1.7,
    memory_gbps=400,
    pcie_gen=4,
    pcie_width=16,
    architecture="unknown",
)

# Processors whose slots stop at PCIe 3: Xeon E3 and E5, Core to the 10th generation, Ryzen and
# Threadripper 1000 and 2000.
_PCIE_3_CPUS = re.compile(r"\be[35]-\d{4}|\bi[3579]-([2-9]|10)\d{3}(?!\d)|ryzen.* [12]\d{3}", re.I)


def slot_pcie_gen(cpu: str | None) -> int | None:
    """Return the highest PCIe generation of an older processor's slots, or None if unlimited."""
    return 3 if cpu and _PCIE_3_CPUS.search(cpu[:200]) else None


def find_card(name: str) -> CatalogEntry | None:
    """Return the most specific catalog entry whose words are all in `name`, or None.

    A variant never matches its base card: a 3090 Ti is not a 3090.
    """
    words = _words(name)
    # A name with one of these words matches only entries that have it too.
    variant = words & {"ti", "super", "xt", "xtx", "gre", "laptop", "mobile", "ada"}
    matches = [card for own, card in _cards() if variant <= own <= words]
    return max(matches, key=lambda card: len(_words(card.name)), default=None)


def card_names() -> list[str]:
    return [card.name for _, card in _cards()]


def memory_in_name(name: str) -> float | None:
    """Return the GiB that a name such as Tesla V100-PCIE-32GB states, if it does."""
    found = re.search(r"(?<![\d.])([1-9]\d{0,2}) ?gi?b?\b", name, re.I)
    return float(found[1]) if found else None


def _words(name: str) -> frozenset[str]:
    """Return the words of a card's name to match by, as {"3090", "ti"} for "RTX 3090Ti"."""
    words = re.findall(r"[a-z]+|\d+", name.lower())
    # A lone letter belongs to its number: an A100 is not a V100.
    joined = re.sub(r"\b([a-z]) (?=\d)(?!\d+ gb)", r"\1", " ".join(words))
    return frozenset(joined.split()) - {"rtx", "gtx", "gt", "rx", "arc", "blackwell"}


@functools.cache
def _cards() -> list[tuple[frozenset[str], CatalogEntry]]:
    """Read `cards.csv`, and return each card with the words of its name to match against."""
    lines = (resources.files("planner_svc.hardware") / "cards.csv").read_text().splitlines()
    cards = [
        CatalogEntry(
            name=row["name"],
            memory_gib=float(row["memory_gib"]),
            sm_count=int(row["sm_count"]),
            clock_ghz=float(row["clock_ghz"]),
            memory_gbps=float(row["memory_gbps"]),
            pcie_gen=int(row["pcie_gen"]),
            pcie_width=int(row["pcie_width"]),
            architecture=row["architecture"],
        )
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
    ]
    return [(_words(card.name), card) for card in cards]
