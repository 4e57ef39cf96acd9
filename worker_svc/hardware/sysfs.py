"""Read what Linux says of the cards on the PCI bus, and of those that ROCm's driver (KFD) has."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from worker_svc.hardware.found_card import Vendor

_VENDORS: dict[str, Vendor] = {"0x10de": "nvidia", "0x1002": "amd", "0x8086": "intel"}
_DISPLAY_CLASS = "0x03"
_ACCELERATOR_CLASS = "0x12"
_PCIE_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6}  # by GT/s


@dataclass(frozen=True)
class PciCard:
    address: str
    vendor: Vendor
    device_id: str
    driver: str | None  # the kernel's
    accessible: bool  # this user may open its render node
    product_name: str
    memory_bytes: int | None  # only amdgpu gives these three
    used_bytes: int | None
    shared_bytes: int | None  # of the host's RAM, which it may map
    pcie_gen: int | None
    pcie_width: int | None
    max_pcie_width: int | None


@dataclass(frozen=True)
class KfdNode:
    address: str
    arch: str
    compute_units: int | None
    uuid: str  # as ROCR_VISIBLE_DEVICES takes it


def pci_cards(root: Path) -> list[PciCard]:
    """Return NVIDIA's, AMD's and Intel's cards in bus order, from the sysfs under `root`.

    Other vendors' display devices, such as a server's BMC, compute nothing.
    """
    cards = []
    for link in sorted(root.glob("sys/bus/pci/devices/*")):
        vendor = _VENDORS.get(_text(link / "vendor"))
        kind = _text(link / "class")[:4]
        # AMD's newest Instinct cards are of the accelerator class, but so is Intel's NPU.
        if vendor and (kind == _DISPLAY_CLASS or (kind, vendor) == (_ACCELERATOR_CLASS, "amd")):
            cards.append(_card(link.resolve(), vendor, root))
    return cards


def kfd_nodes(root: Path) -> list[KfdNode]:
    """Return the cards of ROCm's kernel driver (KFD), from the sysfs under `root`.

    They are in ROCm's own order, which skips those that this user may not open.
    """
    if not _may_open(root / "dev/kfd"):
        return []
    nodes = []
    folders = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for folder in sorted(folders, key=lambda folder: int(folder.name)):
        lines = re.findall(r"^(\w+) (\d+)$", _text(folder / "properties"), re.MULTILINE)
        node = {key: int(value) for key, value in lines}
        render_node = root / f"dev/dri/renderD{node.get('drm_render_minor')}"
        if not (node.get("simd_count") and _may_open(render_node)):
            continue
        target = node.get("gfx_target_version", 0)  # 90010 for 9.0.10
        # The location packs a PCI address: 8 bits of bus, 5 of device and 3 of function.
        bus, device_and_function = divmod(node["location_id"], 256)
        device, function = divmod(device_and_function, 8)
        simds_per_cu = node.get("simd_per_cu")
        nodes.append(
            KfdNode(
                address=f"{node.get('domain', 0):04x}:{bus:02x}:{device:02x}.{function:x}",
                arch=gfx_name(target // 10000, target // 100 % 100, target % 100),
                compute_units=node["simd_count"] // simds_per_cu if simds_per_cu else None,
                uuid=f"GPU-{node.get('unique_id', 0):016x}",
            )
        )
    return nodes


def gfx_name(major: int, minor: int, stepping: int) -> str:
    """Return AMD's name for an architecture's version, such as gfx90a for 9.0.10."""
    return f"gfx{major}{minor:x}{stepping:x}"


def _card(folder: Path, vendor: Vendor, root: Path) -> PciCard:
    """Read a card's folder in sysfs. Its link has the lowest speed and width on its PCIe path."""
    ports = _ports(folder)
    speeds = [_text(port / "max_link_speed").partition(" ")[0].removesuffix(".0") for port in ports]
    generations = [_PCIE_GENERATIONS[speed] for speed in speeds if speed in _PCIE_GENERATIONS]
    # A port that is asleep reads as 0 or as all ones.
    widths = [w for port in ports if (w := _number(port / "current_link_width")) and w <= 32]
    driver = folder / "driver"
    return PciCard(
        address=folder.name,
        vendor=vendor,
        device_id=_text(folder / "device").removeprefix("0x"),
        driver=driver.readlink().name if driver.is_symlink() else None,
        accessible=any(_may_open(root / "dev/dri" / n.name) for n in folder.glob("drm/renderD*")),
        product_name=_text(folder / "product_name"),
        memory_bytes=_number(folder / "mem_info_vram_total"),
        used_bytes=_number(folder / "mem_info_vram_used"),
        shared_bytes=_number(folder / "mem_info_gtt_total"),
        pcie_gen=min(generations, default=None),
        pcie_width=min(widths, default=None),
        max_pcie_width=_number(ports[-1] / "max_link_width"),
    )


def _ports(card: Path) -> list[Path]:
    """Return both ends of each link from the CPU to the card's edge connector.

    Radeon and Arc cards have a switch on board, and the link behind it says nothing of the slot:
    a Radeon's is always x16, and an Arc's x1.
    """
    ports = [folder for folder in (*reversed(card.parents), card) if (folder / "vendor").exists()]
    has_switch = len(ports) >= 4 and len({_text(port / "vendor") for port in ports[-3:]}) == 1
    return ports[:-2] if has_switch else ports


def _may_open(node: Path) -> bool:
    return os.access(node, os.R_OK | os.W_OK)


def _number(path: Path) -> int | None:
    return int(text) if (text := _text(path)).isdecimal() else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
