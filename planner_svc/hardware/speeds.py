"""How fast a device runs ggml's kernels: as measured, or else from its nominal figures."""

from dataclasses import dataclass

from evener.planning.inventory import Device, Host
from planner_svc import constants
from planner_svc.constants import Constants
from planner_svc.hardware.catalog import CatalogEntry

_NO_MATRIX_UNITS = {"kepler", "maxwell", "pascal", "turing-gtx", "gcn", "rdna2"}


@dataclass(frozen=True)
class Speeds:
    """The fields are those of an inventory's device."""

    prompt_gflops: float
    decode_gbps: float


def card_speeds(device: Device, card: CatalogEntry, sm_ghz: float, fit: Constants) -> Speeds:
    factor = constants.NO_MATRIX_UNITS_FACTOR if card.architecture in _NO_MATRIX_UNITS else 1.0
    memory_gbps = device.memory_gbps or card.memory_gbps
    gflops = _serial_rate(sm_ghz * fit.gflops_per_sm_ghz * factor, memory_gbps * fit.flops_per_byte)
    gbps = _serial_rate(sm_ghz * fit.unpack_gbps_per_sm_ghz, memory_gbps)
    return Speeds(device.prompt_gflops or gflops, device.decode_gbps or gbps)


def cpu_speeds(device: Device, threads: int, host_gbps: float) -> Speeds:
    gbps = min(threads * constants.THREAD_GBPS, host_gbps)
    gflops = threads * constants.THREAD_GFLOPS
    return Speeds(device.prompt_gflops or gflops, device.decode_gbps or gbps)


def host_gbps(host: Host) -> float:
    """All its cores' rate of reading weights."""
    by_cores = host.cores * constants.THREAD_GBPS if host.cores else float("inf")
    return min(by_cores, host.memory_gbps or constants.HOST_GBPS)


def _serial_rate(arithmetic_rate: float, memory_rate: float) -> float:
    """The rate of work that waits for both the multiprocessors and the memory."""
    return 1 / (1 / arithmetic_rate + 1 / memory_rate)
