"""Every number in the physical cost model that is not a fact about the model or the machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """Fitted together on published sweeps, by `make bench NAME=planner-field`."""

    gflops_per_sm_ghz: float = 272.0  # a card's rate on a chunk's quantised products
    flops_per_byte: float = 51.0  # what a chunk computes for each byte of activations it moves
    unpack_gbps_per_sm_ghz: float = 8.5  # its rate of dequantising weights, besides reading them
    expert_ms: float = 0.02  # a card's fixed cost for each expert that a chunk touches
    exposed_share: float = 0.7  # of the shorter of compute and streaming, not hidden by the longer
    draft_layers: float = 4.6  # the work of a draft (MTP) layer, in ordinary layers


FITTED = Constants()

# One thread of a Zen 3 core on Granite 3.1 1B-A400M Q4_K_M: 65 tok/s in prefill, 25 in decode.
THREAD_GFLOPS = 52.0
THREAD_GBPS = 7.0

# Nominal, for what an inventory leaves out.
HOST_GBPS = 40.0  # all cores reading two channels of RAM
RUNTIME_GIB = 1.0  # of a card: the driver's context, kernels and staging
DISK_GBPS = 2.0
NETWORK_GBPS = 0.117  # gigabit Ethernet
NETWORK_DELAY_MS = 0.3
NO_MATRIX_UNITS_FACTOR = 0.5
