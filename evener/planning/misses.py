"""How a decode step's expert-cache misses are shared between the PCIe link and the host's CPU."""

WIDE_LINK_GBPS = 20.0  # faster links change neither the share of misses nor their weight
_WIDE_LINK_PCIE_FRAC = 0.55


def balanced_pcie_frac(link_gbps: float, cpu_gbps: float) -> float:
    """Return the share of misses at which the link and the host's CPU finish together.

    The planner prices this and a worker follows it, unless `--pcie-frac` overrides both.
    """
    return 1 / (1 + cpu_gbps / link_gbps)


def default_pcie_frac(link_gbps: float) -> float:
    """The share of decode misses sent over the link. The host's CPU computes the rest.

    The planner prices this and the worker does it, unless `--pcie-frac` overrides both.
    """
    return _WIDE_LINK_PCIE_FRAC * min(1.0, link_gbps / WIDE_LINK_GBPS)
