"""What this host has: its cards as NVML reports them, and the cores and RAM it may use."""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import pynvml

from evener.planning.inventory import Device, Host, Inventory
from evener.planning.inventory_smi import narrow_link_note
from evener.planning.memory import GIB

_ROOT = Path("/")


def probe_host() -> Inventory:
    """This host's visible cards, or one CPU device if it has none. Nothing is timed."""
    cards, notes = _cards()
    return _inventory(cards or [_cpu(usable_cores())], notes)


def probe_cpu(threads: int) -> Inventory:
    return _inventory([_cpu(threads)], [])


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores, within this process's affinity mask and its cgroups' quotas."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    for group in _cgroups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota = _words(group / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdecimal():
            limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def available_ram_bytes(root: Path = _ROOT) -> int:
    """RAM that can still be taken, within the cgroups' limits. File cache counts as free."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
            cache = sum(
                stat.get(f"total_{key}", stat.get(key, 0))
                for key in ("active_file", "inactive_file")
            )
            limits.append(int(limit[0]) - int(used[0]) + cache)
    return max(0, min(limits))


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folder and those above it: a limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _inventory(devices: Sequence[Device], notes: Sequence[str]) -> Inventory:
    ram_gib = max(0.01, round(available_ram_bytes() / GIB, 2))
    host = Host(socket.gethostname(), ram_gib, tuple(devices), usable_cores())
    return Inventory((host,), tuple(notes))


def _cpu(threads: int) -> Device:
    return Device("cpu", f"CPU, {threads} thread{'s' * (threads > 1)}", "cpu", threads)


def _cards() -> tuple[list[Device], list[str]]:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound:
        return [], []
    except pynvml.NVMLError as error:
        return [], [f"No NVIDIA card could be read: {error}."]
    cards, notes = [], []
    try:
        for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
            try:
                card, card_notes = _card(index)
            except pynvml.NVMLError as error:
                notes.append(f"gpu{index} is left out: {error}.")
            else:
                cards.append(card)
                notes += card_notes
    finally:
        pynvml.nvmlShutdown()
    visible, selection_notes = _visible(cards)
    return visible, notes + selection_notes


def _card(index: int) -> tuple[Device, list[str]]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        total, free, unified = memory.total, memory.free, False
    except pynvml.NVMLError_NotSupported:
        total = free = available_ram_bytes()
        unified = True
    width = None if unified else _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    card = Device(
        id=f"gpu{index}",
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "",
        uuid=_ask(pynvml.nvmlDeviceGetUUID, handle),
        index=index,
        memory_gib=round(total / GIB, 3),
        free_gib=round(free / GIB, 3),
        unified=unified,
        # An idle card drops to generation 1, so the current generation says nothing.
        pcie_gen=None if unified else _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle),
        pcie_width=width,
    )
    return card, narrow_link_note(card, _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle))


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    """One field from NVML, or None where it is unsupported or zero."""
    try:
        return query(*arguments) or None
    except pynvml.NVMLError:
        return None


def _visible(cards: list[Device]) -> tuple[list[Device], list[str]]:
    """The cards that CUDA_VISIBLE_DEVICES names. As in CUDA, a bad entry ends the list."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None or not cards:
        return cards, []
    visible: list[Device] = []
    notes = []
    entries = [entry.strip() for entry in setting.split(",")]
    for entry in entries:
        named = [
            card
            for card in cards
            if entry == str(card.index)
            or (entry.startswith("GPU-") and (card.uuid or "").startswith(entry))
        ]
        if len(named) != 1 or named[0] in visible:
            if entry not in ("", "-1"):
                notes.append(f"CUDA_VISIBLE_DEVICES: '{entry}' and what follows are left out.")
            break
        visible += named
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not by_bus and len({card.name for card in cards}) > 1 and any(map(str.isdecimal, entries)):
        notes.append(
            "CUDA_VISIBLE_DEVICES is read in nvidia-smi's numbering, which CUDA's may not match. "
            "Use UUIDs, or set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        )
    return visible, notes
