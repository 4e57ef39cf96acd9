"""A device's speeds on ggml's kernels are measured, or else derived from its nominal figures."""

import dataclasses
import math
from dataclasses import dataclass

from evener.planning.fast_paths import FAST_PATHS, FUSED_KERNELS, ONE_GRAPH, parse_fast_paths
from evener.planning.inventory import KERNEL_FIGURES, Device, Host
from planner_svc import constants
from planner_svc.constants import Constants
from planner_svc.hardware.catalog import CatalogEntry

AMPERE_AND_LATER = {"ampere", "ada", "hopper", "blackwell"}
_AMD = {"gcn", "cdna", "rdna2", "rdna3", "rdna4"}
_NO_MATRIX_UNITS = {"kepler", "maxwell", "pascal", "turing-gtx", "gcn", "rdna2"}
# These prefill sparse attention over the picks of eight queries at once. The rest mask every key.
_SPARSE_PREFILL = AMPERE_AND_LATER | {"turing", "turing-gtx"}
_SPARSE_QUERIES = 8
# What the self-test is expected to allow. Triton's products do not use Turing's matrix units.
_EXPECTED_PATHS = {
    **dict.fromkeys(AMPERE_AND_LATER, frozenset(FAST_PATHS)),
    **dict.fromkeys(("turing", "turing-gtx"), frozenset({FUSED_KERNELS, ONE_GRAPH})),
}


@dataclass(frozen=True, kw_only=True)
class Speeds:
    """A device's speeds are its inventory's `KERNEL_FIGURES`, and what only the catalog tells."""

    prompt_gflops: float
    attention_gflops: float
    decode_gbps: float
    kv_gbps: float
    layer_ms: float
    step_ms: float = constants.STEP_MS
    break_ms: float = constants.BREAK_MS
    prefill_layer_ms: float = constants.PREFILL_LAYER_MS
    expert_ms: float = 0.0  # for each expert that a chunk touches
    sparse_queries: float = math.inf  # see `attended_keys`
    architecture: str = "cpu"
    memory_gbps: float = math.inf  # nominal
    fast_paths: frozenset[str] = frozenset()  # only Evener has these: see `with_fast_paths`
    is_measured: bool = False


def card_speeds(device: Device, card: CatalogEntry, sm_ghz: float, fit: Constants) -> Speeds:
    """Return a card's measured speeds, and estimate the missing ones from its nominal figures.

    `sm_ghz` is its number of multiprocessors times its clock, and `fit` has the cost model's fitted
    constants.
    """
    factor = constants.NO_MATRIX_UNITS_FACTOR if card.architecture in _NO_MATRIX_UNITS else 1.0
    launches = fit.radeon_launches if card.architecture in _AMD else 1.0
    memory_gbps = device.memory_gbps or card.memory_gbps
    arithmetic_gflops = sm_ghz * fit.gflops_per_sm_ghz * factor
    gflops = _serial_rate(arithmetic_gflops, memory_gbps * fit.flops_per_byte)
    gbps = _serial_rate(sm_ghz * fit.unpack_gbps_per_sm_ghz, memory_gbps)
    return dataclasses.replace(
        _measured_or(device, gflops, gbps, fit.layer_ms * launches),
        # Flash attention keeps its scores on the chip, so it does not wait for memory.
        attention_gflops=device.attention_gflops or device.prompt_gflops or arithmetic_gflops,
        expert_ms=fit.expert_mb / memory_gbps * launches,
        sparse_queries=_SPARSE_QUERIES if card.architecture in _SPARSE_PREFILL else math.inf,
        architecture=card.architecture,
        memory_gbps=memory_gbps,
        fast_paths=_fast_paths(device, card),
    )


def _fast_paths(device: Device, card: CatalogEntry) -> frozenset[str]:
    """Return the names of the fast paths (Evener's own kernels) that a card is priced with.

    They are those that the inventory states. If it states none, a card with a measured speed has
    none, and any other has those expected of its architecture.
    """
    stated = parse_fast_paths(device.fast_paths or "auto")
    if stated is not None:
        return stated
    was_timed_without = device.prompt_gflops is not None
    return frozenset() if was_timed_without else _EXPECTED_PATHS.get(card.architecture, frozenset())


def cpu_speeds(device: Device, threads: int, host_gbps: float) -> Speeds:
    """Return a CPU's measured speeds, and estimate the missing ones from its thread count.

    `host_gbps` is the rate at which all the host's cores read weights, and caps the decode rate.
    """
    gbps = min(threads * constants.THREAD_GBPS, host_gbps)
    return _measured_or(device, threads * constants.THREAD_GFLOPS, gbps, constants.CPU_LAYER_MS)


def host_gbps(host: Host) -> float:
    """Return the rate at which all the host's cores together read weights."""
    if host.memory_gbps and any(device.break_ms is not None for device in host.devices):
        return host.memory_gbps  # the probe timed those very cores on misses
    by_cores = (host.cores or math.inf) * constants.THREAD_GBPS
    return min(by_cores, host.memory_gbps or constants.HOST_GBPS)


def _measured_or(device: Device, gflops: float, gbps: float, layer_ms: float) -> Speeds:
    """Return the device's measured speeds, with these nominal ones for any that it lacks."""
    gflops = device.prompt_gflops or gflops
    gbps = device.decode_gbps or gbps
    nominal = Speeds(
        prompt_gflops=gflops,
        attention_gflops=gflops,
        decode_gbps=gbps,
        kv_gbps=gbps,
        layer_ms=layer_ms,
        is_measured=device.layer_ms is not None,
    )
    measured = {k: v for k, v in vars(device).items() if k in KERNEL_FIGURES and v is not None}
    return dataclasses.replace(nominal, **measured)


def _serial_rate(arithmetic_rate: float, memory_rate: float) -> float:
    """Return the rate of work that waits for both the multiprocessors and the memory."""
    return 1 / (1 / arithmetic_rate + 1 / memory_rate)
