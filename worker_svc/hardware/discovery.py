"""Find every vendor's cards. NVML, sysfs, KFD and Vulkan are joined by PCI address."""

import dataclasses
import os
import re
import socket
import uuid
from dataclasses import dataclass
from pathlib import Path

from evener.planning.inventory import Device
from evener.planning.memory import GIB
from evener.planning.pastes import narrow_link_note
from evener.planning.pastes.amd import INTEGRATED_ARCHS
from worker_svc.hardware.found_card import FoundCard, Route, Vendor, select_visible
from worker_svc.hardware.modules import Module
from worker_svc.hardware.nvml import nvidia_cards
from worker_svc.hardware.sysfs import KfdNode, PciCard, gfx_name, kfd_nodes, pci_cards
from worker_svc.hardware.vulkan import VulkanDevice, visible_to_ggml, vulkan_devices

ROOT = Path("/")
_MAKERS: dict[Vendor, str] = {"nvidia": "NVIDIA", "amd": "AMD", "intel": "Intel"}
_INTEL_INTEGRATED_ADDRESS = "0000:00:02.0"


@dataclass(frozen=True)
class Discovery:
    cards: tuple[FoundCard, ...]  # those that a back end can reach
    spare: tuple[FoundCard, ...]  # integrated ones beside discrete cards, used only by name
    notes: tuple[str, ...]  # on the cards that are left out


def find_cards(host_ram_bytes: int) -> Discovery:
    """Find NVML's cards, then the others on the PCI bus, and then those that only Vulkan has.

    Each card gets a route for each ggml back end that can reach it, and notes say why any is left
    out. `host_ram_bytes` stands for the memory of an NVIDIA card that shares the host's.
    """
    nvidia = nvidia_cards(host_ram_bytes)
    all_kfd = kfd_nodes(ROOT)
    hip_routes, hip_notes = _hip_routes(all_kfd)
    kfd = {node.address: node for node in all_kfd}
    all_vulkan = vulkan_devices()
    vulkan_setting = os.environ.get("GGML_VK_VISIBLE_DEVICES")
    vulkan_routes = {
        device: Route(Module("vulkan"), number, str(device.index), device.driver_version)
        for number, device in enumerate(visible_to_ggml(all_vulkan, vulkan_setting))
        if device.supported
    }

    def over_vulkan(address: str | None) -> tuple[Route, ...]:
        """Return the Vulkan back end's routes to the card at this PCI address."""
        return tuple(r for d, r in vulkan_routes.items() if address and d.address == address)

    cards = [
        dataclasses.replace(card, routes=card.routes + over_vulkan(card.address))
        for card in nvidia.visible
    ]
    notes = [*nvidia.notes, *hip_notes]
    if vulkan_setting and not vulkan_routes:
        notes.append(
            f"GGML_VK_VISIBLE_DEVICES is '{vulkan_setting:.40}', which names no usable device of "
            f"the {len(all_vulkan)} that Vulkan offers."
        )
    on_bus = pci_cards(ROOT)
    # Hidden cards are numbered too, so that every process of a host gives a card the same id.
    others = [pci for pci in on_bus if not (pci.driver == "nvidia" and nvidia.count)]
    for number, pci in enumerate(others, nvidia.count):
        if pci.address in kfd and pci.address not in hip_routes:
            continue  # hidden by the user
        vulkan = next((device for device in all_vulkan if device.address == pci.address), None)
        hip = (hip_routes[pci.address],) if pci.address in hip_routes else ()
        routes = hip + over_vulkan(pci.address)
        card = _pci_card(f"gpu{number}", pci, kfd.get(pci.address), vulkan, routes)
        if routes:
            cards.append(card)
        elif not (vulkan and vulkan.supported):  # else hidden by the user
            notes.append(f"{card} is left out: {_why_unreachable(pci, vulkan)}")

    addresses = {card.address for found in (on_bus, nvidia.visible) for card in found} - {None}
    off_bus = [device for device in all_vulkan if device.address not in addresses]
    for number, device in enumerate(off_bus, nvidia.count + len(others)):
        # WSL2's Dozen driver offers NVML's cards again, with no address to match them by.
        is_repeated = device.is_nvidia and nvidia.count and not device.address
        if device in vulkan_routes and not is_repeated:
            cards.append(_vulkan_card(f"gpu{number}", device, vulkan_routes[device]))

    spare = []
    if vulkan_setting is None and not all(card.integrated for card in cards):
        spare = [card for card in cards if card.integrated]
        notes += [
            f"{card} is left out: it is integrated, and this host has a discrete card. "
            f"`evener worker --device {card.routes[-1].name}` uses it."
            for card in spare
        ]
    return Discovery(tuple(c for c in cards if c not in spare), tuple(spare), tuple(notes))


def vulkan_driver_remedy(vendor: Vendor) -> str:
    if vendor == "nvidia":
        return "install the Vulkan loader (libvulkan1) and the graphics part of NVIDIA's driver"
    return "install Mesa's Vulkan driver (mesa-vulkan-drivers)"


def _hip_routes(nodes: list[KfdNode]) -> tuple[dict[str, Route], list[str]]:
    """Return how ggml's HIP back end opens each visible AMD card, and notes on bad settings.

    The cards are keyed by PCI address. ROCR_VISIBLE_DEVICES selects among `nodes`, and
    HIP_VISIBLE_DEVICES among those that it leaves.
    """

    def select(variable: str, among: list[KfdNode]) -> tuple[list[KfdNode], list[str]]:
        return select_visible(variable, os.environ.get(variable), among, lambda node: node.uuid)

    in_rocr, rocr_notes = select("ROCR_VISIBLE_DEVICES", nodes)
    in_hip, hip_notes = select("HIP_VISIBLE_DEVICES", in_rocr)
    # ROCm then takes every card for this architecture, and runs only its code.
    override = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    arch = gfx_name(*map(int, override.groups())) if override else None
    routes = {
        node.address: Route(Module("hip", arch or node.arch), number, str(in_rocr.index(node)))
        for number, node in enumerate(in_hip)
    }
    return routes, rocr_notes + hip_notes


def _pci_card(
    id: str,
    pci: PciCard,
    kfd: KfdNode | None,
    vulkan: VulkanDevice | None,
    routes: tuple[Route, ...],
) -> FoundCard:
    """Describe one card from what sysfs, ROCm's driver (KFD) and Vulkan each say of it.

    `routes` are the ggml back ends that can open it, each with the card's index there.
    """
    if vulkan:
        name = _model_name(vulkan)
        integrated = vulkan.integrated
        if pci.product_name and not re.search(r"\d", name):  # Mesa says only "Radeon Graphics"
            name = pci.product_name
    else:
        name = pci.product_name or f"{_MAKERS[pci.vendor]} {kfd.arch if kfd else pci.device_id}"
        is_intel_integrated = pci.vendor == "intel" and pci.address == _INTEL_INTEGRATED_ADDRESS
        integrated = is_intel_integrated or bool(kfd and INTEGRATED_ARCHS.fullmatch(kfd.arch))
    total = free = None
    if pci.memory_bytes:
        total = pci.memory_bytes + ((pci.shared_bytes or 0) if integrated else 0)
        free = max(0, total - (pci.used_bytes or 0))
    elif vulkan:
        total = vulkan.memory_bytes
    listed = Device(
        id=id,
        name=name,
        uuid=_made_uuid(f"{pci.address} {pci.device_id}"),
        index=next((int(route.selector) for route in routes if route.backend == "hip"), None),
        memory_gib=round(total / GIB, 3) if total else None,
        free_gib=None if free is None else round(free / GIB, 3),
        unified=integrated,
        sm_count=kfd.compute_units if kfd else None,
        pcie_gen=None if integrated else pci.pcie_gen,
        pcie_width=None if integrated else pci.pcie_width,
    )
    notes = tuple(narrow_link_note(listed, pci.max_pcie_width))
    return FoundCard(listed, pci.vendor, pci.address, routes, integrated, notes=notes)


def _vulkan_card(id: str, device: VulkanDevice, route: Route) -> FoundCard:
    """Describe a card that only Vulkan knows, such as lavapipe. `route` says how ggml opens it.

    Its memory is capped at 1024 GiB, the most that an inventory accepts.
    """
    listed = Device(
        id=id,
        name=_model_name(device),
        uuid=_made_uuid(f"{device.index} {device.name}"),
        memory_gib=min(1024, round(device.memory_bytes / GIB, 3)) or None,
        unified=device.integrated or not device.is_gpu,
    )
    return FoundCard(
        listed, "other", device.address, (route,), device.integrated, software=not device.is_gpu
    )


def _model_name(device: VulkanDevice) -> str:
    """Return the card's name without its parts in brackets, such as (TM) or Mesa's driver name."""
    name = re.sub(r"^Microsoft Direct3D12 \((.*)\)$", r"\1", device.name)  # as Dozen wraps it
    return " ".join(re.sub(r"\([^)]*\)", "", name).split()) or name


def _made_uuid(identity: str) -> str:
    """Make a stable UUID from the host's name and `identity`, which tells its cards apart.

    Vulkan's own UUIDs can repeat between hosts, and few cards have a serial number.
    """
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{socket.gethostname()} {identity}')}"


def _why_unreachable(pci: PciCard, vulkan: VulkanDevice | None) -> str:
    """Say why no back end can reach a card on the PCI bus, and what to do about it."""
    if pci.driver == "vfio-pci":
        return "it is bound to vfio-pci, for a virtual machine."
    if vulkan:
        return "its Vulkan driver is older than 1.2, which ggml needs. Update the driver."
    if pci.driver == "nvidia":
        return "NVML does not list it. Mend `nvidia-smi`, or give the container the card (--gpus)."
    if pci.vendor == "nvidia":
        return f"its kernel driver is {pci.driver or 'missing'}. Install NVIDIA's."
    if not pci.driver:
        return "it has no kernel driver. Install its firmware, or a newer kernel."
    if not pci.accessible:
        return (
            "this user cannot open it in /dev/dri. Join the `render` group, or give the "
            "container that device."
        )
    return f"no Vulkan driver offers it. To use it, {vulkan_driver_remedy(pci.vendor)}."
