"""Open the device that a worker was told to use."""

import copy
import dataclasses
import os
from dataclasses import dataclass
from typing import Any, Literal

import structlog

from evener.checkpoint.disk_cache import cache_dir
from evener.errors import InputError
from evener.planning.fast_paths import format_fast_paths
from evener.planning.inventory import Device, Inventory
from evener.planning.memory import GIB
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.emulated import EmulatedCard
from worker_svc.backends.ggml.kernels.cuda import open_kernels
from worker_svc.backends.ggml.uploader import Uploader
from worker_svc.hardware.cards import installed_route, open_card
from worker_svc.hardware.discovery import find_cards
from worker_svc.hardware.fast_paths import proven_paths
from worker_svc.hardware.host import available_ram_bytes, probe_cpu

log = structlog.get_logger()

BackendName = Literal["ggml", "torch"]

# Of a card's memory: the driver's context, and all that a stage takes whatever its model.
CARD_RUNTIME_BYTES = GIB
# The part of that which is taken only once a stage runs: buffers for misses and for short prefills.
_STAGE_RUNTIME_BYTES = 640 * 2**20
_READING_BYTES = GIB // 16  # a card's free memory is rounded down to this
_UNPACED_GBPS = 500.0


@dataclass(frozen=True)
class DeviceChoice:
    name: str = "cpu"  # or cuda:N, hip:N, vulkan:N or a card's UUID; for torch, any of its devices
    memory_gib: float | None = None  # limits a card, and makes the CPU emulate one
    emulate_link_gbps: float | None = None
    backend: BackendName = "ggml"
    fast_paths: frozenset[str] | None = None  # None leaves the choice to the self-test
    ram_gib: float | None = None  # for all of the host's stages; None goes by what is free


class Cpu:
    """The host's CPU has a stage's weights in RAM, as far as they fit."""

    def __init__(
        self, threads: int, burst_threads: int | None = None, ram_gib: float | None = None
    ) -> None:
        """`burst_threads` replaces `threads` in a step that is alone in the pipeline.

        `ram_gib` limits the RAM of all the host's stages. None goes by what is free.
        """
        self.device = GgmlDevice(threads, burst_threads=burst_threads)
        self.ram_gib = ram_gib
        self.use_cores = self.device.use_cores

    def inventory(self) -> Inventory:
        """Describe the device as it is now, with nothing timed."""
        return probe_cpu(self.device.threads, self.ram_gib)


class Gpu:
    """A card, real or emulated, has a memory of its own behind a link."""

    def __init__(
        self,
        device: GgmlDevice,
        listed: Device,
        memory_gib: float | None = None,
        notes: tuple[str, ...] = (),
        ram_gib: float | None = None,
    ) -> None:
        """`listed` is the card's inventory entry, and `notes` are discovery's remarks for the user.

        `memory_gib` limits the card's memory that is used, and `ram_gib` the RAM of all the host's
        stages. None goes by what is free.
        """
        self.ram_gib = ram_gib
        self.device = device
        self.uploader = Uploader(device)
        self.use_cores = device.use_cores
        self._listed = listed
        self._notes = notes
        # An emulated card's runtime lies in the host's memory.
        self.runtime_bytes = 0 if device.is_host else CARD_RUNTIME_BYTES
        self._limit_gib = memory_gib

    @classmethod
    def emulated(
        cls,
        threads: int,
        memory_gib: float,
        link_gbps: float,
        burst_threads: int | None = None,
        ram_gib: float | None = None,
    ) -> "Gpu":
        """Return a card that the CPU emulates, with `memory_gib` behind a link of `link_gbps`.

        `burst_threads` replaces `threads` in a step that is alone in the pipeline, and `ram_gib`
        limits the RAM of all the host's stages.
        """
        name = f"emulated card, {memory_gib:g} GiB"
        listed = Device("emulated", name, memory_gib=memory_gib, free_gib=memory_gib)
        device = EmulatedCard(threads, link_gbps, burst_threads=burst_threads)
        return cls(device, listed, memory_gib, ram_gib=ram_gib)

    def limited_to(self, memory_gib: float | None) -> "Gpu":
        """Return the same card, as with another --memory-gib."""
        other = copy.copy(self)
        other._limit_gib = memory_gib
        return other

    def free_bytes(self) -> int:
        """Return what a new stage may take for its weights, caches, buffers and experts."""
        limits = [] if self.device.is_host else [self.device.free_bytes() - _STAGE_RUNTIME_BYTES]
        if self._limit_gib is not None:
            limits.append(int(self._limit_gib * GIB) - self.runtime_bytes)
        return max(0, min(limits))

    def inventory(self) -> Inventory:
        """Describe the host and the card, with the memory that a plan may count on now."""
        changes: dict[str, Any] = {"runtime_gib": self.runtime_bytes / GIB}
        if not self.device.is_host:
            changes["fast_paths"] = format_fast_paths(self.device.features)
            # Our context exists by now, so the runtime goes back in for the planner to take out.
            free_bytes = max(0, self.device.free_bytes() - _STAGE_RUNTIME_BYTES)
            free_gib = (free_bytes + self.runtime_bytes) // _READING_BYTES * _READING_BYTES / GIB
            # Only the reading is rounded, against noise. --memory-gib counts in full.
            changes["free_gib"] = min(
                free_gib, self._limit_gib or free_gib, self._listed.memory_gib or free_gib
            )
        host = dataclasses.replace(probe_cpu(self.device.threads, self.ram_gib), notes=self._notes)
        return with_device(host, dataclasses.replace(self._listed, **changes))


class TorchDevice:
    """Any of torch's devices holds a whole stage as f32, and so is planned as a CPU."""

    ram_gib = None

    def __init__(self, threads: int, name: str) -> None:
        import torch  # slow to import, and of no use to ggml's workers

        try:
            torch.ones(1, device=name).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise InputError(
                f"torch {torch.__version__} cannot use '{name}': {reason:.200}. Install a build "
                "of torch for that device, or leave out --backend torch."
            ) from None
        torch.set_num_threads(threads)
        self.name = name
        self._threads = threads

    def use_cores(self, is_alone: bool) -> bool:
        """Report no contention, since the reference back end never changes its threads."""
        return False

    def inventory(self) -> Inventory:
        host = probe_cpu(self._threads)
        return with_device(host, dataclasses.replace(host.devices[0], name=f"torch on {self.name}"))


Hardware = Cpu | Gpu | TorchDevice


def open_hardware(choice: DeviceChoice, threads: int, burst_threads: int | None = None) -> Hardware:
    """Open the chosen device: a card, the CPU, a card that the CPU emulates, or a torch device.

    `threads` are CPU threads. `burst_threads` replaces them in a step that is alone in the
    pipeline.
    """
    if choice.backend == "ggml" and choice.name != "cpu":
        return _open_gpu(choice, threads, burst_threads)
    if choice.fast_paths:
        raise _no_kernels(choice)
    if choice.backend == "torch":
        return TorchDevice(threads, choice.name)
    if choice.memory_gib:
        link_gbps = choice.emulate_link_gbps or _UNPACED_GBPS
        return Gpu.emulated(threads, choice.memory_gib, link_gbps, burst_threads, choice.ram_gib)
    return Cpu(threads, burst_threads, choice.ram_gib)


def _open_gpu(choice: DeviceChoice, threads: int, burst_threads: int | None) -> Gpu:
    """Open a card, behind an emulated link if the flags ask for one.

    Unless the flags name its fast paths, which use Evener's own kernels, it gets those that pass a
    self-test. `burst_threads` replaces `threads` in a step that is alone in the pipeline.
    """
    paths = choice.fast_paths
    if paths is None:  # any test comes first, since a card may allow only one process at a time
        found = find_cards(available_ram_bytes())
        paths = proven_paths(*installed_route(choice.name, found), say=log.info)
    card = open_card(choice.name)
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir() / "kernels"))
    kernels = open_kernels(card.handle) if paths else None
    if paths and not kernels:
        raise _no_kernels(choice)
    if not (link_gbps := choice.emulate_link_gbps):
        device = GgmlDevice(threads, card.handle, burst_threads, kernels, paths)
        return Gpu(device, card.listed, choice.memory_gib, card.notes, choice.ram_gib)
    paced = EmulatedCard(threads, link_gbps, card.handle, burst_threads, kernels, paths)
    listed = dataclasses.replace(card.listed, name=f"emulated link to {card.listed.name}")
    return Gpu(paced, listed, choice.memory_gib, card.notes, choice.ram_gib)


def _no_kernels(choice: DeviceChoice) -> InputError:
    return InputError(
        f"{choice.name} cannot run what --fast-paths names. That takes an NVIDIA card from Turing "
        "on, with the CUDA module and Triton from `evener setup`. Leave the flag out."
    )


def with_device(inventory: Inventory, device: Device, **host_figures: float) -> Inventory:
    """Return a one-host inventory with this as its only device, and these figures for the host."""
    (host,) = inventory.hosts
    changes: dict[str, Any] = {"devices": (device,), **host_figures}
    return dataclasses.replace(inventory, hosts=(dataclasses.replace(host, **changes),))
