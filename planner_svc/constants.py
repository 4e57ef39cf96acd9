"""The physical cost model keeps here each number that is no fact of a model, machine or engine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """These are fitted together on published speeds, by `make bench NAME=planner-field`."""

    # ggml's kernels on a card, which llama.cpp and Evener run.
    gflops_per_sm_ghz: float = 330.0  # its rate on a chunk's quantised products
    flops_per_byte: float = 36.0  # what a chunk computes for each byte of activations it moves
    unpack_gbps_per_sm_ghz: float = 7.3  # its rate of dequantising weights, besides reading them
    expert_mb: float = 25.0  # each expert that a chunk touches costs as much as reading this
    layer_ms: float = 0.088  # the fixed cost of a plain layer's kernels in a decode step
    radeon_launches: float = 1.85  # those two costs on an AMD card, over an NVIDIA one's
    # Strata, beside those kernels.
    strata_prefill: float = 1.65  # the speed of its products, on Ampere and later
    strata_other_cards: float = 0.64  # the share of that speed left on any other card
    strata_split_work: float = 1.2  # the time of a stage's prefill, over that of a lone card's
    strata_decode: float = 1.23  # the speed of its decode step
    draft_layers: float = 2.0  # the work of its draft (MTP) layer, in ordinary layers
    # A prefill sweeps the experts in a cycle, so the file cache evicts what is needed next.
    thrashing_share: float = 0.08  # with this share beyond RAM, 63% of them come from disk


FITTED = Constants()

EXPOSED_SHARE = 0.7  # of the shorter of compute and streaming, not hidden by the longer
# Under --kv-resident, the share of a query's older picks that it must fetch, if the card holds just
# one query's. It is taken to fall with the square root of the room, to the 8% that Strata's users
# see at worst with room for 16.
KV_MISS_SHARE = 0.32

# One thread of a Zen 3 core on Granite 3.1 1B-A400M Q4_K_M: 65 tok/s in prefill, 25 in decode.
THREAD_GFLOPS = 52.0
THREAD_GBPS = 7.0

# Nominal, for what an inventory leaves out.
HOST_GBPS = 45.0  # all cores reading two channels of RAM
RUNTIME_GIB = 1.0  # of a card: the driver's context, kernels and staging
DISK_GBPS = 2.0
NETWORK_GBPS = 0.117  # gigabit Ethernet
NETWORK_DELAY_MS = 0.3
NO_MATRIX_UNITS_FACTOR = 0.5
# Evener's fixed costs where the probe has not run: what it reads on a Zen 5 core.
STEP_MS = 0.1
CPU_LAYER_MS = 0.03
BREAK_MS = 0.2
# This takes its place under `one_graph`. On an H100, a token of 48 layers with half of the experts
# took 3.3 ms beyond a token with all and the misses' own time.
DOORBELL_MS = 0.07
PREFILL_LAYER_MS = 0.5
