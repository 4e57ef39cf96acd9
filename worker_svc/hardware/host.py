"""Find what this host has: its cards, and the cores and RAM that this process may use."""

import os
import re
import socket
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import psutil

from evener.planning.inventory import Device, Host, Inventory
from evener.planning.memory import GIB
from evener.planning.ram import budget_bytes
from worker_svc.hardware.discovery import Discovery, find_cards

_ROOT = Path("/")
_MIN_FAST_CAPACITY = 0.8  # of the fastest core's; alike cores differ a little in their top clocks


def probe_host() -> Inventory:
    """Describe this host's visible cards, or one CPU device if it has none. Nothing is timed."""
    return host_inventory(find_cards(available_ram_bytes()))


def host_inventory(found: Discovery) -> Inventory:
    """Describe this host with the cards that were found, or with one CPU device if none was."""
    devices = [card.listed for card in found.cards] or [_cpu(usable_cores())]
    return _inventory(devices, [*found.notes, *(n for card in found.cards for n in card.notes)])


def probe_cpu(threads: int, ram_gib: float | None = None) -> Inventory:
    """Describe this host with one CPU device, untimed. `ram_gib` limits the RAM that it offers."""
    return _inventory([_cpu(threads)], [], ram_gib)


def usable_cores(root: Path = _ROOT) -> int:
    """Count the fast physical cores, within this process's affinity mask and cgroup quotas."""
    limits = [count_fast_cores(os.sched_getaffinity(0), root)]
    for group in _cgroups(root, "cpu"):
        version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        quota = _words(group / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdecimal():
            limits.append(int(quota[0]) // int(quota[1]))
    return max(1, min(limits))


def count_fast_cores(cpus: Collection[int], root: Path = _ROOT) -> int:
    """Count the physical cores that these logical CPUs lie on, less any efficiency cores.

    Threads wait for each other after every operation, so the slowest core sets the pace of all.
    """
    folders = {cpu: root / f"sys/devices/system/cpu/cpu{cpu}" for cpu in cpus}
    # Linux lists Intel's efficiency cores, and gives Arm's a lower capacity.
    atoms = _cpu_list(root / "sys/devices/cpu_atom/cpus")
    candidates = (set(cpus) - atoms) or cpus
    capacities = {cpu: _capacity(folders[cpu]) for cpu in candidates}
    min_capacity = _MIN_FAST_CAPACITY * max(capacities.values())
    fast = (cpu for cpu, capacity in capacities.items() if capacity >= min_capacity)
    siblings = (_cpu_list(folders[cpu] / "topology/thread_siblings_list") or {cpu} for cpu in fast)
    return len({min(each) for each in siblings})


def available_ram_bytes(root: Path = _ROOT) -> int:
    """Return the RAM that is free within the cgroups' limits. The page cache counts as free."""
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
    """Yield this process's cgroup folder and those above it, since a limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / folder


def _capacity(cpu_folder: Path) -> int:
    """Return Linux's figure for a core's relative speed, or 1 where it gives none."""
    words = _words(cpu_folder / "cpu_capacity")
    return int(words[0]) if words else 1


def _cpu_list(path: Path) -> set[int]:
    """Read a list such as `0-7,16`."""
    cpus = set[int]()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", " ".join(_words(path))):
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _inventory(
    devices: Sequence[Device], notes: Sequence[str], ram_gib: float | None = None
) -> Inventory:
    """Return a one-host inventory of these devices, with the RAM that the host's stages may share.

    `ram_gib` is the user's limit on that RAM. None takes what is free, less a margin.
    """
    # An inventory accepts no less than 0.01 GiB.
    budget_gib = max(0.01, round(budget_bytes(available_ram_bytes(), ram_gib) / GIB, 2))
    host = Host(socket.gethostname(), budget_gib, tuple(devices), usable_cores())
    return Inventory((host,), tuple(notes))


def _cpu(threads: int) -> Device:
    noun = "threads" if threads > 1 else "thread"
    return Device("cpu", f"CPU, {threads} {noun}", "cpu", threads)
