"""The hosts and devices that a plan may use. A figure of None is unknown, never zero."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from evener.errors import InputError
from evener.planning.fast_paths import parse_fast_paths
from evener.records import NO_UNKNOWN_KEYS, check_range, from_json

FORMAT_VERSION = 1
MAX_DEVICES = 32

# Wide enough for any real machine, and narrow enough to catch MiB given as GiB or MHz as GHz.
_RANGES: dict[str, tuple[float, float]] = {
    "index": (0, 1023),
    "threads": (1, 4096),
    "memory_gib": (0.001, 1024),
    "free_gib": (0, 1024),
    "runtime_gib": (0, 1024),
    "sm_count": (1, 1024),
    "clock_ghz": (0.1, 10),
    "memory_gbps": (0.1, 50_000),
    "pcie_gen": (1, 7),
    "pcie_width": (1, 32),
    "h2d_gbps": (0.001, 1000),
    "prompt_gflops": (0.1, 10_000_000),
    "decode_gbps": (0.01, 50_000),
    "attention_gflops": (0.1, 10_000_000),
    "kv_gbps": (0.01, 50_000),
    "layer_ms": (0, 10_000),
    "break_ms": (0, 10_000),
    "prefill_layer_ms": (0, 10_000),
    "step_ms": (0, 10_000),
    "ram_gib": (0.01, 16_384),
    "cores": (1, 4096),
    "network_gbps": (0.0001, 1000),
    "network_delay_ms": (0, 60_000),
    "disk_gbps": (0.001, 1000),
}


# Those of a device's figures that the probe times on its kernels.
KERNEL_FIGURES = (
    "prompt_gflops",
    "attention_gflops",
    "decode_gbps",
    "kv_gbps",
    "step_ms",
    "layer_ms",
    "break_ms",
    "prefill_layer_ms",
)


@dataclass(frozen=True)
class Device:
    __pydantic_config__ = NO_UNKNOWN_KEYS

    id: str
    name: str = ""
    kind: Literal["gpu", "cpu"] = "gpu"
    threads: int | None = None  # of a CPU worker
    uuid: str | None = None
    index: int | None = None  # as nvidia-smi numbers the host's cards
    memory_gib: float | None = None
    free_gib: float | None = None
    unified: bool = False  # its memory is part of the host's RAM
    sm_count: int | None = None
    clock_ghz: float | None = None
    memory_gbps: float | None = None
    pcie_gen: int | None = None  # the highest that card and slot share, not the idle one
    pcie_width: int | None = None  # the lanes in use, not the card's maximum
    h2d_gbps: float | None = None  # measured
    prompt_gflops: float | None = None  # measured, on a prefill chunk's weight products
    decode_gbps: float | None = None  # measured: weight bytes read in a decode step
    runtime_gib: float | None = None  # of free_gib, what the engine itself takes; None is 1
    attention_gflops: float | None = None  # measured, on a prefill chunk's attention
    kv_gbps: float | None = None  # measured: KV bytes read in a decode step
    step_ms: float | None = None  # measured: the fixed cost of a decode step
    layer_ms: float | None = None  # measured: a plain layer's fixed cost in a decode step
    break_ms: float | None = None  # measured: what a layer adds if some experts are on the host
    prefill_layer_ms: float | None = None  # measured: a plain layer's fixed cost in a chunk
    fast_paths: str | None = None  # those that its worker uses, as --fast-paths names them

    def __post_init__(self) -> None:
        if not self.id or "," in self.id or len(self.id) > 100 or not self.id.isprintable():
            raise InputError(f"Device id {self.id!r:.60} must be 1 to 100 characters, no comma.")
        if self.kind not in ("gpu", "cpu"):
            raise InputError(f"Device {self.id}: kind must be gpu or cpu, not '{self.kind:.60}'.")
        _check_figures(f"Device {self.id}", self)
        if self.free_gib and self.memory_gib and self.free_gib > self.memory_gib:
            raise InputError(
                f"Device {self.id}: free_gib ({self.free_gib:g}) is more than "
                f"memory_gib ({self.memory_gib:g})."
            )
        if self.fast_paths is not None:
            parse_fast_paths(self.fast_paths)


@dataclass(frozen=True)
class Host:
    __pydantic_config__ = NO_UNKNOWN_KEYS

    name: str = "local"
    ram_gib: float | None = None  # what the stages may use, reclaimable file cache included
    devices: tuple[Device, ...] = ()
    cores: int | None = None
    cpu: str | None = None
    memory_gbps: float | None = None
    network_gbps: float | None = None
    disk_gbps: float | None = None
    network_delay_ms: float | None = None

    def __post_init__(self) -> None:
        _check_figures(f"Host {self.name}", self)


@dataclass(frozen=True)
class Inventory:
    __pydantic_config__ = NO_UNKNOWN_KEYS

    hosts: tuple[Host, ...]
    notes: tuple[str, ...] = ()  # what the probe or reader left out or found suspect
    version: int = FORMAT_VERSION

    def __post_init__(self) -> None:
        if self.version != FORMAT_VERSION:
            raise InputError(f"Inventory version {self.version} is not {FORMAT_VERSION}.")
        count = len(self.devices)
        if not 1 <= count <= MAX_DEVICES:
            raise InputError(f"An inventory must list 1 to {MAX_DEVICES} devices, not {count}.")
        _check_unique("device id", (device.id for device in self.devices))
        _check_unique("host name", (host.name for host in self.hosts))

    @property
    def devices(self) -> tuple[Device, ...]:
        return tuple(device for host in self.hosts for device in host.devices)


def merge_inventories(inventories: Iterable[Inventory]) -> Inventory:
    """Join workers' inventories. Hosts of one name become one, with the first one's figures.

    Its RAM is the most that any saw, since one may look before another has freed its last stage.
    """
    hosts: dict[str, Host] = {}
    notes: list[str] = []
    for inventory in inventories:
        notes += inventory.notes
        for host in inventory.hosts:
            known = hosts.get(host.name, dataclasses.replace(host, devices=()))
            ram_gib = max(filter(None, (known.ram_gib, host.ram_gib)), default=None)
            devices = known.devices + host.devices
            hosts[host.name] = dataclasses.replace(known, ram_gib=ram_gib, devices=devices)
    return Inventory(tuple(hosts.values()), tuple(dict.fromkeys(notes)))


def inventory_from_json(data: object) -> Inventory:
    keys = [field.name for kind in (Inventory, Host, Device) for field in dataclasses.fields(kind)]
    return from_json(_with_host(data), Inventory, keys=keys, flags=["unified"], choices=["kind"])


def _with_host(data: object) -> object:
    """One host may stand alone, or just its list of devices, which then need no ids."""
    if isinstance(data, list):
        data = {"devices": data}
    if not isinstance(data, dict):
        return data
    keys = {str(key).strip().lower(): key for key in data}
    if "hosts" in keys or not isinstance(devices := data.get(keys.get("devices")), list):
        return data
    top = {key: data[key] for name, key in keys.items() if name in ("version", "notes")}
    host = {key: value for key, value in data.items() if key not in top}
    host[keys["devices"]] = [
        {"id": f"gpu{number}", **device} if isinstance(device, dict) else device
        for number, device in enumerate(devices)
    ]
    return {"hosts": [host], **top}


def inventory_json(inventory: Inventory) -> dict[str, Any]:
    """The form that `inventory_from_json` reads, without the unknown figures."""

    def stated(items: list[tuple[str, Any]]) -> dict[str, Any]:
        return {k: v for k, v in items if v is not None and v is not False and v != ()}

    return dataclasses.asdict(inventory, dict_factory=stated)


def _check_figures(owner: str, record: Device | Host) -> None:
    for name, value in vars(record).items():
        if isinstance(value, str) and not value.isprintable():
            raise InputError(f"{owner!r:.80}: {name} holds a control character.")
        if name in _RANGES:
            check_range(f"{owner}: {name}", value, *_RANGES[name])


def _check_unique(field: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise InputError(f"Duplicate {field} '{value}'. Give each its own.")
