"""Estimate the speed of a card's PCIe link, and the link factor that weights its misses."""

from evener.planning.misses import WIDE_LINK_GBPS

# GB/s of one lane, after line coding.
_LANE_GBPS = {1: 0.25, 2: 0.5, 3: 0.985, 4: 1.969, 5: 3.938, 6: 7.563, 7: 15.125}
# Timed copies reach 75-80% of theory.
_EFFICIENCY = 0.78

MAX_LINK_SCALE = 64.0


def estimated_gbps(generation: int, width: int) -> float:
    """Return the GB/s that copies reach on a PCIe link of this generation and lane count."""
    return _LANE_GBPS[generation] * width * _EFFICIENCY


def link_scale(gbps: float) -> float:
    """Return how much more a miss costs on this link than on a wide one, from 1 to 64."""
    return min(max(WIDE_LINK_GBPS / gbps, 1.0), MAX_LINK_SCALE)
