"""Opens the device that a worker was told to use."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Protocol

import structlog
import torch

from evener.errors import InputError
from evener.planning.inventory import Device, Inventory
from evener.planning.memory import GIB
from worker_svc.devices.cuda import CudaCard
from worker_svc.devices.host import EmulatedCard
from worker_svc.devices.interface import Card
from worker_svc.kernels.cpu.backend import CpuBackend
from worker_svc.kernels.cpu.emulated import EmulatedBackend
from worker_svc.kernels.interface import AddLayer, Backend
from worker_svc.probe.host import probe_cpu, probe_host

log = structlog.get_logger()

# Of a card's memory: the driver's context, and the workspace that `CudaCard` keeps free.
CARD_RUNTIME_BYTES = GIB
_UNPACED_GBPS = 500.0
_OLDEST_CAPABILITY = (7, 0)


@dataclass(frozen=True)
class DeviceChoice:
    name: str = "cpu"  # or cuda:N, or a card's UUID
    memory_gib: float | None = None  # limits a card, and makes the CPU emulate one
    emulate_link_gbps: float | None = None


class Hardware(Protocol):
    threads: int  # of the host's CPU

    @property
    def card(self) -> Card | None: ...

    def inventory(self) -> Inventory:
        """As it is now, with nothing timed."""

    def backend(self, add_layer: AddLayer) -> Backend: ...


class Cpu:
    card = None

    def __init__(self, threads: int, notes: tuple[str, ...] = ()) -> None:
        self.threads, self._notes = threads, notes

    def inventory(self) -> Inventory:
        return dataclasses.replace(probe_cpu(self.threads), notes=self._notes)

    def backend(self, add_layer: AddLayer) -> Backend:
        return CpuBackend(self.threads)


class Emulated:
    def __init__(self, threads: int, memory_gib: float, link_gbps: float) -> None:
        self.threads, self._memory_gib = threads, memory_gib
        self.card = EmulatedCard(int(memory_gib * GIB), link_gbps)

    def inventory(self) -> Inventory:
        gib = self._memory_gib
        device = Device(
            "emulated", f"emulated card, {gib:g} GiB", memory_gib=gib, free_gib=gib, runtime_gib=0
        )
        return with_device(probe_cpu(self.threads), device)

    def backend(self, add_layer: AddLayer) -> Backend:
        return EmulatedBackend(self.threads, add_layer)


class Nvidia:
    """The process's current CUDA device."""

    def __init__(
        self, threads: int, listed: Device, memory_gib: float | None, notes: tuple[str, ...] = ()
    ) -> None:
        limit = None if memory_gib is None else max(0, int(memory_gib * GIB) - CARD_RUNTIME_BYTES)
        self.card = CudaCard(limit)
        self.threads, self._listed, self._notes = threads, listed, notes

    def inventory(self) -> Inventory:
        # Our context exists by now, so the runtime goes back in for the planner to take out.
        free_gib = (self.card.free_bytes() + CARD_RUNTIME_BYTES) * 16 // GIB / 16
        device = dataclasses.replace(
            self._listed,
            free_gib=min(free_gib, self._listed.memory_gib or free_gib),
            runtime_gib=CARD_RUNTIME_BYTES / GIB,
            sm_count=torch.cuda.get_device_properties(self.card.memory).multi_processor_count,
        )
        return with_device(Cpu(self.threads, self._notes).inventory(), device)

    def backend(self, add_layer: AddLayer) -> Backend:
        from worker_svc.kernels.cuda.backend import CudaBackend  # loads Triton

        return CudaBackend(self.card, CpuBackend(self.threads, repack=False), add_layer)


def open_hardware(choice: DeviceChoice, threads: int) -> Hardware:
    """A process can open one NVIDIA card, and only before anything else has used CUDA."""
    if choice.name == "cpu":
        if choice.memory_gib:
            return Emulated(threads, choice.memory_gib, choice.emulate_link_gbps or _UNPACED_GBPS)
        return Cpu(threads)
    host = probe_host()
    listed = _find_card(choice.name, host)
    # CUDA numbers cards its own way. With one visible, every thread's default device is that one.
    os.environ["CUDA_VISIBLE_DEVICES"] = listed.uuid or str(listed.index)
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    if not torch.cuda.is_available():
        raise InputError(
            f"torch {torch.__version__} cannot use {listed.id} ({listed.name}). Install a CUDA "
            "build of torch that matches the driver, or use --device cpu."
        )
    if not _is_targeted(torch.cuda.get_device_capability(), torch.cuda.get_arch_list()):
        note = f"{listed.id} ({listed.name}) is too old for torch or Triton: the CPU stands in."
        log.warning(note)
        return Cpu(threads, (note,))
    return Nvidia(threads, listed, choice.memory_gib, host.notes)


def with_device(inventory: Inventory, device: Device, **host_figures: float) -> Inventory:
    (host,) = inventory.hosts
    changes: dict[str, Any] = {"devices": (device,), **host_figures}
    return dataclasses.replace(inventory, hosts=(dataclasses.replace(host, **changes),))


def _find_card(name: str, host: Inventory) -> Device:
    cards = [device for device in host.devices if device.kind == "gpu"]
    found = [
        card
        for number, card in enumerate(cards)
        if name == f"cuda:{number}"
        or (name.startswith("GPU-") and (card.uuid or "").startswith(name))
    ]
    if len(found) == 1:
        return found[0]
    known = "".join(f", cuda:{number} ({card.name})" for number, card in enumerate(cards))
    raise InputError(
        " ".join([f"--device is '{name}', and this host has cpu{known}.", *host.notes])
    )


def _is_targeted(capability: tuple[int, int], architectures: list[str]) -> bool:
    """`architectures` are those that torch was built for, such as sm_75 or sm_90a."""
    oldest = min(int(name.split("_")[1].rstrip("af")) for name in architectures)
    return capability >= max(_OLDEST_CAPABILITY, divmod(oldest, 10))
