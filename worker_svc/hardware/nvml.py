"""List NVIDIA's cards, as NVML reports them."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from evener.planning.inventory import Device
from evener.planning.memory import GIB
from evener.planning.pastes import narrow_link_note
from worker_svc.hardware.found_card import FoundCard, Route, select_visible
from worker_svc.hardware.modules import cuda_module


@dataclass(frozen=True)
class NvidiaCards:
    visible: tuple[FoundCard, ...] = ()
    count: int = 0  # with those that are hidden or lost
    notes: tuple[str, ...] = ()


def nvidia_cards(host_ram_bytes: int) -> NvidiaCards:
    """Return the cards that CUDA_VISIBLE_DEVICES leaves visible, with notes on any problems.

    `host_ram_bytes` stands for the memory of a card that shares the host's.
    """
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return NvidiaCards()
    except pynvml.NVMLError as error:
        return NvidiaCards(notes=(f"No NVIDIA card could be read: {error}.",))
    cards: list[FoundCard | None] = []  # a lost card keeps its number
    notes = []
    try:
        for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
            try:
                cards.append(_card(index, host_ram_bytes))
            except pynvml.NVMLError as error:
                cards.append(None)
                notes.append(f"gpu{index} is left out: {error}.")
    finally:
        pynvml.nvmlShutdown()

    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    selected, selection_notes = select_visible(
        "CUDA_VISIBLE_DEVICES", setting, cards, lambda card: (card and card.listed.uuid) or ""
    )
    notes += selection_notes
    unequal = len({card.listed.name for card in cards if card}) > 1
    by_number = any(entry.strip().isdecimal() for entry in (setting or "").split(","))
    if unequal and by_number and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        notes.append(
            "CUDA_VISIBLE_DEVICES is read in nvidia-smi's numbering, which CUDA's may not match. "
            "Use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    visible = [
        dataclasses.replace(card, routes=(dataclasses.replace(card.routes[0], number=number),))
        for number, card in enumerate(filter(None, selected))
    ]
    return NvidiaCards(tuple(visible), len(cards), tuple(notes))


def _card(index: int, host_ram_bytes: int) -> FoundCard:
    """Describe NVML's card of this index. One with no memory of its own gets `host_ram_bytes`."""
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total = memory.total
        free = memory.free
        unified = False
    except pynvml.NVMLError_NotSupported:  # the card shares the host's memory
        total = free = host_ram_bytes
        unified = True
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    listed = Device(
        id=f"gpu{index}",
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "",
        uuid=uuid,
        index=index,
        memory_gib=round(total / GIB, 3),
        free_gib=round(free / GIB, 3),
        unified=unified,
        # An idle card drops to generation 1, so the current generation says nothing.
        pcie_gen=None if unified else _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        pcie_width=None if unified else _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
    )
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    driver = _ask(pynvml.nvmlSystemGetCudaDriverVersion)  # 12020 for 12.2
    return FoundCard(
        listed=listed,
        vendor="nvidia",
        address=f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" if pci else None,
        routes=(Route(cuda_module(f"{major}{minor}"), index, uuid),),
        cuda_driver=(driver // 1000, driver % 1000 // 10) if driver else None,
        notes=tuple(narrow_link_note(listed, _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle))),
    )


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """Return one field from NVML, or None where it is unsupported or zero."""
    try:
        return query(*arguments) or None
    except pynvml.NVMLError:
        return None
