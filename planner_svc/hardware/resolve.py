"""Fill an inventory's gaps, preferring measured figures, then stated ones, then the catalog's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from evener.errors import InputError
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.memory import GIB
from planner_svc import constants
from planner_svc.constants import Constants
from planner_svc.hardware import links
from planner_svc.hardware.catalog import (
    UNKNOWN_CARD,
    CatalogEntry,
    find_card,
    memory_in_name,
    slot_pcie_gen,
)
from planner_svc.hardware.speeds import Speeds, card_speeds, cpu_speeds, host_gbps

_MAX_UNIFIED_SHARE = 15 / 16


@dataclass(frozen=True)
class ResolvedHost:
    name: str
    ram_bytes: float  # infinite if unknown
    cpu_gbps: float  # all its cores' rate of reading weights
    disk_gbps: float
    network_gbps: float
    network_delay_ms: float


@dataclass(frozen=True)
class Correction:
    """A correction holds measured over predicted time, by cause, for one device and model."""

    prefill_compute: float = 1.0
    prefill_link: float = 1.0
    decode_compute: float = 1.0
    decode_misses: float = 1.0
    hop_ms: float | None = None  # measured, in place of the engine's hand_off_ms
    unrouted_share: float = 0.0  # of its experts: those predicted to cross the link that did not
    exposed_share: float | None = None  # see ExpertTraffic; None until a chunk has measured it


@dataclass(frozen=True)
class ResolvedDevice:
    """Devices that compare equal are interchangeable in any plan."""

    id: str = field(compare=False)
    name: str = field(compare=False)
    host: ResolvedHost
    is_cpu: bool
    free_bytes: float  # of a CPU: its host's RAM
    speeds: Speeds
    sm_ghz: float  # multiprocessors x GHz, or a CPU's equivalent
    core_share: float = 1.0  # of its speed that a CPU keeps while its host's other CPUs work
    link_gbps: float = math.inf
    link_scale: float = 1.0
    runtime_bytes: float = 0.0  # of a card
    correction: Correction = field(default_factory=Correction)
    estimates: tuple[str, ...] = field(default=(), compare=False)


def resolve_devices(inventory: Inventory, fit: Constants) -> tuple[ResolvedDevice, ...]:
    """Return the inventory's devices in order, each with its missing figures estimated.

    `fit` holds the cost model's fitted constants.
    """
    return tuple(
        (_cpu if device.kind == "cpu" else _card)(device, host, fit)
        for host in inventory.hosts
        for device in host.devices
    )


def room_on_cards(devices: Iterable[ResolvedDevice]) -> float:
    """Return the bytes that these devices' cards have together, after their runtimes."""
    return sum(
        max(0, device.free_bytes - device.runtime_bytes) for device in devices if not device.is_cpu
    )


def host_estimates(inventory: Inventory) -> list[str]:
    """Return a sentence for each host that had figures assumed for it, saying which."""
    estimates = []
    for host in inventory.hosts:
        assumed = []
        if host.ram_gib is None:
            assumed.append("enough RAM")
        if any(device.kind == "gpu" for device in host.devices):
            assumed.append(f"a CPU that reads missed experts at {_host(host).cpu_gbps:.0f} GB/s")
        if host.network_gbps is None and len(inventory.hosts) > 1:
            assumed.append(f"a network of {constants.NETWORK_GBPS} GB/s")
        if assumed:
            estimates.append(f"Host {host.name}: {'; '.join(assumed)}.")
    return estimates


def _host(host: Host) -> ResolvedHost:
    """Fill in a host's figures, and take from its RAM what its integrated cards use."""
    # A worker under --memory-gib offers only that as free, and leaves the rest to the host.
    unified_gib = sum(x.free_gib or x.memory_gib or 0 for x in host.devices if x.unified)
    unified_gib = min(unified_gib, _max_unified_gib(host))
    return ResolvedHost(
        name=host.name,
        ram_bytes=max(0.0, (host.ram_gib or math.inf) - unified_gib) * GIB,
        cpu_gbps=host_gbps(host),
        disk_gbps=host.disk_gbps or constants.DISK_GBPS,
        network_gbps=host.network_gbps or constants.NETWORK_GBPS,
        network_delay_ms=host.network_delay_ms or constants.NETWORK_DELAY_MS,
    )


def _max_unified_gib(host: Host) -> float:
    """Return the most RAM that a card may share, which leaves some for conversations."""
    return _MAX_UNIFIED_SHARE * (host.ram_gib or math.inf)


def _cpu(device: Device, host: Host, fit: Constants) -> ResolvedDevice:
    """Return a CPU device with every figure filled in, estimated from its threads if need be."""

    def threads_of(cpu: Device) -> int:
        wanted = cpu.threads or host.cores or 1
        return min(wanted, host.cores or wanted)

    resolved_host = _host(host)
    threads = threads_of(device)
    all_threads = sum(threads_of(other) for other in host.devices if other.kind == "cpu")
    speeds = cpu_speeds(device, threads, resolved_host.cpu_gbps)
    gflops = speeds.prompt_gflops
    gbps = speeds.decode_gbps
    is_measured = device.prompt_gflops and device.decode_gbps
    estimate = f"{device.id}: {gflops:.0f} GFLOP/s and {gbps:.0f} GB/s, from its thread count."
    return ResolvedDevice(
        id=device.id,
        name=device.name,
        host=resolved_host,
        is_cpu=True,
        free_bytes=resolved_host.ram_bytes,
        speeds=speeds,
        sm_ghz=gflops / fit.gflops_per_sm_ghz,
        core_share=min(1.0, (host.cores or all_threads) / all_threads),
        estimates=() if is_measured else (estimate,),
    )


def _card(device: Device, host: Host, fit: Constants) -> ResolvedDevice:
    """Return a card with every figure filled in, and a note of those that had to be assumed."""
    listed = find_card(device.name)
    card = listed or UNKNOWN_CARD
    sm_ghz = (device.sm_count or card.sm_count) * (device.clock_ghz or card.clock_ghz)
    free_gib, memory_estimate = _free_gib(device, card)
    link_gbps, link_estimate = _link_gbps(device, card, host)
    # A link that is neither measured nor stated is not weighted, whatever speed is assumed.
    is_link_known = device.h2d_gbps or device.pcie_gen or device.pcie_width
    runtime_gib = constants.RUNTIME_GIB if device.runtime_gib is None else device.runtime_gib
    estimates = (_speed_estimate(device, listed), memory_estimate, link_estimate)
    assumed = [estimate for estimate in estimates if estimate]
    return ResolvedDevice(
        id=device.id,
        name=device.name,
        host=_host(host),
        is_cpu=False,
        free_bytes=(min(free_gib, _max_unified_gib(host)) if device.unified else free_gib) * GIB,
        speeds=card_speeds(device, card, sm_ghz, fit),
        sm_ghz=sm_ghz,
        link_gbps=link_gbps,
        runtime_bytes=runtime_gib * GIB,
        link_scale=links.link_scale(link_gbps) if is_link_known else 1.0,
        estimates=(f"{device.id}: {'; '.join(assumed)}.",) if assumed else (),
    )


def _speed_estimate(device: Device, listed: CatalogEntry | None) -> str | None:
    """Say where a card's speed comes from, or return None if it was measured.

    `listed` is the card's entry in the catalog, if it has one.
    """
    if device.prompt_gflops and device.decode_gbps:
        return None
    if device.sm_count and device.clock_ghz and device.memory_gbps:
        return "speed from its stated figures"
    if listed:
        return f"speed from the catalog's {listed.name}"
    return (
        f"'{device.name}' is not in the catalog, so the speed of {UNKNOWN_CARD.name} "
        "(state sm_count, clock_ghz and memory_gbps)"
    )


def _free_gib(device: Device, card: CatalogEntry) -> tuple[float, str | None]:
    """Return a card's free memory, and a note if that was assumed."""
    if device.free_gib is not None:
        return device.free_gib, None
    if gib := device.memory_gib or memory_in_name(device.name) or card.memory_gib:
        return gib, f"all {gib:g} GiB free"
    raise InputError(
        f"Device {device.id}: its name does not tell its memory. State memory_gib, or paste output "
        "that has it, such as nvidia-smi's plain table."
    )


def _link_gbps(device: Device, card: CatalogEntry, host: Host) -> tuple[float, str | None]:
    """Return the speed of a card's link, and a note if that was estimated."""
    if device.unified:
        return math.inf, None
    if device.h2d_gbps:
        return device.h2d_gbps, None
    generation = device.pcie_gen or min(card.pcie_gen, slot_pcie_gen(host.cpu) or card.pcie_gen)
    width = device.pcie_width or card.pcie_width
    gbps = links.estimated_gbps(generation, width)
    if device.pcie_gen and device.pcie_width:
        basis = "from"
    elif device.pcie_gen or device.pcie_width:
        basis = "partly unknown, assuming"
    else:
        basis = "unknown, assuming"
    return gbps, f"link {basis} PCIe {generation} x{width}, {gbps:.1f} GB/s"
