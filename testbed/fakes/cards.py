"""Card discovery sees a host made of a fake NVML, a sysfs tree and a list of Vulkan devices."""

import dataclasses
import subprocess
from types import SimpleNamespace

import pynvml
import pytest

from worker_svc.hardware import discovery
from worker_svc.hardware.modules import install
from worker_svc.hardware.vulkan import VulkanDevice

GIB = 2**30
_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "GGML_VK_VISIBLE_DEVICES"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
)
_NVML_QUERIES = (
    *("Name", "UUID", "MemoryInfo", "PciInfo", "CudaComputeCapability"),
    *("MaxPcieLinkGeneration", "CurrPcieLinkWidth", "MaxPcieLinkWidth"),
)


def _answer(value):
    """Return a fake NVML query's value, or raise it if it is an exception."""
    if isinstance(value, Exception):
        raise value
    return value


class Rig:
    """Each card that is added takes the next slot. Slot n's card is at 0000:n3:00.0."""

    def __init__(self, folder, patch):
        """Make card discovery see an empty fake host in `folder`. `patch` is a monkeypatch."""
        self.root, self.nvml, self.vulkan = folder / "host", [], []
        self.cuda_driver = 13000
        self._slots = self._kfd_nodes = 0
        for name in _VARIABLES:
            patch.delenv(name, raising=False)
        patch.setenv("EVENER_BACKEND_DIR", str(folder / "backends"))
        patch.setenv("EVENER_CACHE_DIR", str(folder / "cache"))
        patch.setattr(discovery, "ROOT", self.root)
        patch.setattr(discovery, "vulkan_devices", lambda: self.vulkan)
        patch.setattr(pynvml, "nvmlInit", lambda: None)
        patch.setattr(pynvml, "nvmlShutdown", lambda: None)
        patch.setattr(pynvml, "nvmlSystemGetCudaDriverVersion", lambda: self.cuda_driver)
        patch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(self.nvml))
        patch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda i: _answer(self.nvml[i]))
        for query in _NVML_QUERIES:
            patch.setattr(pynvml, f"nvmlDeviceGet{query}", lambda c, q=query: _answer(c[q]))

    def cards(self):
        return self.find().cards

    def find(self):
        return discovery.find_cards(64 * GIB)

    def nvidia(self, name="NVIDIA GeForce RTX 4090", capability=(8, 9), vulkan=True, **changed):
        """Add an NVIDIA card of 24 GiB, which Vulkan lists too if `vulkan`.

        `changed` replaces NVML's answers by query, such as `MemoryInfo`. An exception there is
        raised.
        """
        address = self.pci("0x10de", "nvidia").name
        answers = {
            "Name": name,
            "UUID": f"GPU-{self._slots}abc",
            "MemoryInfo": SimpleNamespace(total=24 * GIB, free=20 * GIB),
            "PciInfo": SimpleNamespace(domain=0, bus=int(address[5:7], 16), device=0),
            "CudaComputeCapability": capability,
            "MaxPcieLinkGeneration": 4,
            "CurrPcieLinkWidth": 16,
            "MaxPcieLinkWidth": 16,
        }
        self.nvml.append(answers | changed)
        if vulkan:
            self.vulkan_device(name, address, 24)

    def radeon(self, vulkan=True, kfd=True, slot=("16.0", 16), accessible=True):
        """Add a Radeon RX 7900 XTX, which Vulkan lists if `vulkan`, and ROCm's driver if `kfd`.

        `slot` is its PCIe slot's GT/s and lanes. Unless `accessible`, it has no node in /dev/dri.
        """
        card = self.pci("0x1002", "amdgpu", slot, ("16.0", 16), accessible)
        self._write(card, mem_info_vram_total=24 * GIB, mem_info_vram_used=GIB, device="0x744c")
        if vulkan:
            self.vulkan_device("AMD Radeon RX 7900 XTX (RADV NAVI31)", card.name, 24)
        if kfd:
            self.kfd_node(card, 110000)

    def arc(self, vulkan=True):
        """Add an Intel Arc A770, whose link inside the card reads as PCIe 1 x1."""
        card = self.pci("0x8086", "i915", ("16.0", 16), behind_switch=("2.5", 1))
        self._write(card, device="0x56a0")
        if vulkan:
            self.vulkan_device("Intel(R) Arc(tm) A770 Graphics (DG2)", card.name, 16)

    def integrated(self):
        """Add an integrated Intel GPU, which shares the host's memory."""
        card = self.pci("0x8086", "i915")
        self.vulkan_device("Intel(R) UHD Graphics 770 (ADL-S GT1)", card.name, 32, integrated=True)

    def lavapipe(self):
        """Add Mesa's software Vulkan device, which runs on the CPU."""
        self.vulkan_device("llvmpipe (LLVM 23.1.1, 256 bits)", None, 24, is_gpu=False)

    def vulkan_device(self, name, address, gib, **changed):
        """Make Vulkan list a device at this PCI address. `changed` sets other fields of it."""
        device = VulkanDevice(len(self.vulkan), name, address, gib * GIB)
        self.vulkan.append(dataclasses.replace(device, **changed))

    def pci(self, vendor, driver, slot=("16.0", 16), behind_switch=None, accessible=True):
        """Add a card to the fake sysfs in the next PCIe slot, and return its folder.

        `vendor` is its PCI vendor id, and `driver` the kernel driver bound to it, if any. `slot` is
        the slot's GT/s and lanes. `behind_switch` is the same pair for the link inside a card that
        has its own PCIe switch. Unless `accessible`, the card has no node in /dev/dri.
        """
        self._slots += 1
        n, (speed, lanes) = self._slots, slot
        folder = self.root / f"sys/devices/pci0000:00/0000:00:0{n}.1"
        self._port(folder, "0x8086", "0x060400", speed, lanes)
        link = "16.0", lanes
        if behind_switch:
            folder /= f"0000:{n}1:00.0"
            self._port(folder, vendor, "0x060400", *link)
            folder, link = folder / f"0000:{n}2:00.0", behind_switch
            self._port(folder, vendor, "0x060400", *link)
        folder /= f"0000:{n}3:00.0"
        self._port(folder, vendor, "0x030000", *link)
        if driver:
            (folder / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
            (folder / f"drm/renderD{127 + n}").mkdir(parents=True)
        if accessible:
            self._write(self.root / "dev/dri", **{f"renderD{127 + n}": ""})
        return folder

    def kfd_node(self, card, target):
        """List a card in the topology of ROCm's kernel driver.

        `card` is its sysfs folder, and `target` its gfx version, such as 110000 for gfx1100.
        """
        nodes = self.root / "sys/class/kfd/kfd/topology/nodes"
        self._write(self.root / "dev", kfd="")
        self._write(nodes / "0", properties="cpu_cores_count 16\nsimd_count 0\nlocation_id 0")
        self._kfd_nodes += 1
        properties = {
            "simd_count": 192,
            "simd_per_cu": 2,
            "gfx_target_version": target,
            "location_id": int(card.name[5:7], 16) << 8,
            "domain": 0,
            "drm_render_minor": next(card.glob("drm/*")).name.removeprefix("renderD"),
            "unique_id": 0xABC0 + self._kfd_nodes,
        }
        text = "\n".join(f"{key} {value}" for key, value in properties.items())
        self._write(nodes / str(self._kfd_nodes), properties=text)

    def install(self, module, c_source=None):
        """Install a fake ggml back end as `module`, compiled from `c_source`.

        Without a source, the installed file is no library at all.
        """
        built = self.root.with_name("built.so")
        if c_source:
            command = "cc", "-shared", "-fPIC", "-xc", "-", "-o", built
            subprocess.run(command, input=c_source, text=True, check=True)
        else:
            built.write_text(f"{module} " * 100)
        install(module, built, [])

    def _port(self, folder, vendor, kind, speed, lanes):
        """Write a PCI device's sysfs files. `kind` is its class code, and `speed` is in GT/s."""
        link = {"max_link_speed": f"{speed} GT/s PCIe", "current_link_width": lanes}
        self._write(folder, vendor=vendor, max_link_width=16, **link, **{"class": kind})
        listing = self.root / "sys/bus/pci/devices"
        listing.mkdir(parents=True, exist_ok=True)
        (listing / folder.name).symlink_to(folder)

    def _write(self, folder, **files):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(f"{text}\n")


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path, monkeypatch)
