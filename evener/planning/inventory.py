"""An inventory lists the hosts and devices that a plan may use. None means unknown, never zero.

The figures' bounds are wide enough for any real machine, and narrow enough to catch MiB given as
GiB, or MHz as GHz.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from evener.errors import InputError
from evener.planning.fast_paths import parse_fast_paths
from evener.records import NO_UNKNOWN_KEYS, check_fields, from_json

FORMAT_VERSION = 1
MAX_DEVICES = 32

_CardGib = Annotated[float | None, Field(ge=0, le=1024)]
_Gflops = Annotated[float | None, Field(ge=0.1, le=10_000_000)]
_MemoryGbps = Annotated[float | None, Field(ge=0.1, le=50_000)]
_ReadGbps = Annotated[float | None, Field(ge=0.01, le=50_000)]
_Ms = Annotated[float | None, Field(ge=0, le=10_000)]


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
    threads: Annotated[int | None, Field(ge=1, le=4096)] = None  # of a CPU worker
    uuid: str | None = None
    # As nvidia-smi numbers the host's cards.
    index: Annotated[int | None, Field(ge=0, le=1023)] = None
    memory_gib: Annotated[float | None, Field(ge=0.001, le=1024)] = None
    free_gib: _CardGib = None
    unified: bool = False  # its memory is part of the host's RAM
    sm_count: Annotated[int | None, Field(ge=1, le=1024)] = None
    clock_ghz: Annotated[float | None, Field(ge=0.1, le=10)] = None
    memory_gbps: _MemoryGbps = None
    # The highest that card and slot share, not the idle one.
    pcie_gen: Annotated[int | None, Field(ge=1, le=7)] = None
    # The lanes in use, not the card's maximum.
    pcie_width: Annotated[int | None, Field(ge=1, le=32)] = None
    h2d_gbps: Annotated[float | None, Field(ge=0.001, le=1000)] = None  # measured
    prompt_gflops: _Gflops = None  # measured, on a prefill chunk's weight products
    decode_gbps: _ReadGbps = None  # measured: weight bytes read in a decode step
    runtime_gib: _CardGib = None  # of free_gib, what the engine itself takes; None is 1
    attention_gflops: _Gflops = None  # measured, on a prefill chunk's attention
    kv_gbps: _ReadGbps = None  # measured: KV bytes read in a decode step
    step_ms: _Ms = None  # measured: the fixed cost of a decode step
    layer_ms: _Ms = None  # measured: a plain layer's fixed cost in a decode step
    break_ms: _Ms = None  # measured: what a layer adds if some experts are on the host
    prefill_layer_ms: _Ms = None  # measured: a plain layer's fixed cost in a chunk
    fast_paths: str | None = None  # those that its worker uses, as --fast-paths names them

    def __post_init__(self) -> None:
        if not self.id or "," in self.id or len(self.id) > 100 or not self.id.isprintable():
            raise InputError(f"Device id {self.id!r:.60} must be 1 to 100 characters, no comma.")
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
    # What the stages may use, reclaimable file cache included.
    ram_gib: Annotated[float | None, Field(ge=0.01, le=16_384)] = None
    devices: tuple[Device, ...] = ()
    cores: Annotated[int | None, Field(ge=1, le=4096)] = None
    cpu: str | None = None
    memory_gbps: _MemoryGbps = None
    network_gbps: Annotated[float | None, Field(ge=0.0001, le=1000)] = None
    disk_gbps: Annotated[float | None, Field(ge=0.001, le=1000)] = None
    network_delay_ms: Annotated[float | None, Field(ge=0, le=60_000)] = None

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

    A host's RAM is the most that any of its workers reported, since one worker may measure it
    before another has freed its previous stage.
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
    """Return the inventory in parsed JSON or YAML, or raise an error that names the bad field."""
    keys = [field.name for kind in (Inventory, Host, Device) for field in dataclasses.fields(kind)]
    return from_json(_with_host(data), Inventory, keys=keys, flags=["unified"], choices=["kind"])


def _with_host(data: object) -> object:
    """Wrap a lone host, or a bare list of devices, as a whole inventory.

    Devices that are given in either way need no ids.
    """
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
    """Return the form that `inventory_from_json` reads, without the unknown figures."""

    def stated(items: list[tuple[str, Any]]) -> dict[str, Any]:
        """Build a dict of the fields that say something: not None, False or empty tuples."""
        return {k: v for k, v in items if v is not None and v is not False and v != ()}

    return dataclasses.asdict(inventory, dict_factory=stated)


def _check_figures(owner: str, record: Device | Host) -> None:
    """Refuse control characters and out-of-range numbers. `owner` names the record in errors."""
    for name, value in vars(record).items():
        if isinstance(value, str) and not value.isprintable():
            raise InputError(f"{owner!r:.80}: {name} holds a control character.")
    check_fields(record, lambda name: f"{owner}: {name}")


def _check_unique(field: str, values: Iterable[str]) -> None:
    for value, count in Counter(values).items():
        if count > 1:
            raise InputError(f"Duplicate {field} '{value}'. Give each its own.")
