"""Share a decode step's expert-cache misses between the PCIe link and the host's CPU."""

from evener.planning.model_shape import ModelShape

WIDE_LINK_GBPS = 20.0  # a faster link does not make a miss weigh less


def balanced_pcie_frac(link_gbps: float, cpu_gbps: float) -> float:
    """Return the share of misses at which the link and the host's CPU finish together.

    The planner prices this and a worker follows it, unless `--pcie-frac` overrides both.
    """
    return 1 / (1 + cpu_gbps / link_gbps)


def link_miss_count(misses: int, balanced_frac: float) -> int:
    """Return how many missed experts the link should take, for it and the CPU to end soonest.

    `balanced_frac` is the link's share if experts could be divided.
    """
    return min(misses, int((misses + 1) * balanced_frac))


def expert_output_bytes(shape: ModelShape) -> int:
    """Return what crosses the link for a miss that the CPU computes: its output, in f32."""
    return 4 * shape.hidden
