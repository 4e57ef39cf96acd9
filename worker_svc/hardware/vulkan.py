"""List the devices that the Vulkan loader offers, before ggml's module exists.

Run as a program, this prints them as JSON. Drivers are loaded only there, so a broken one cannot
crash the caller.
"""

import ctypes
import dataclasses
import json
import subprocess
import sys
from collections.abc import Sequence
from ctypes import byref, c_char, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, ClassVar

# Constants and layouts are from vulkan_core.h.
_API_1_2 = 1 << 22 | 2 << 12
_INTEGRATED_GPU = 1
_DISCRETE_GPU = 2
_HEAP_DEVICE_LOCAL = 1
_APPLICATION_INFO = 0
_INSTANCE_CREATE_INFO = 1
_PROPERTIES_2 = 1000059001
_DRIVER_PROPERTIES = 1000196000
_PCI_BUS_INFO = 1000212000
# Of two drivers for one card, ggml takes RADV, NVIDIA's own or Mesa's for Intel.
_PREFERRED_DRIVER_IDS = (3, 4, 6)
_NVIDIA_VENDOR_ID = 0x10DE


@dataclass(frozen=True)
class VulkanDevice:
    index: int  # in the loader's order, which GGML_VK_VISIBLE_DEVICES counts in
    name: str
    address: str | None  # on the PCI bus
    memory_bytes: int
    is_gpu: bool = True  # and not software, such as lavapipe
    integrated: bool = False
    supported: bool = True  # ggml needs Vulkan 1.2
    preferred_driver: bool = True
    driver_version: int = 0
    is_nvidia: bool = False


def vulkan_devices() -> list[VulkanDevice]:
    """Return the loader's devices, which are none without a loader or a working driver."""
    try:
        done = subprocess.run([sys.executable, "-I", __file__], capture_output=True, timeout=60)
        return [VulkanDevice(**each) for each in json.loads(done.stdout.splitlines()[-1])]
    except (subprocess.TimeoutExpired, IndexError, ValueError):
        return []


def visible_to_ggml(devices: list[VulkanDevice], setting: str | None) -> list[VulkanDevice]:
    """Return the devices that ggml numbers Vulkan0, Vulkan1 and so on.

    `setting` is the value of GGML_VK_VISIBLE_DEVICES. Without it, software devices are left out,
    and a card with two drivers is listed once, under the driver that ggml prefers.
    """
    if setting is not None:
        by_index = {str(device.index): device for device in devices}
        entries = dict.fromkeys(setting.replace(",", " ").split())
        return [by_index[entry] for entry in entries if entry in by_index]
    kept: dict[object, VulkanDevice] = {}
    for device in devices:
        key = device.address or device.index
        if device.is_gpu and (key not in kept or device.preferred_driver):
            kept.pop(key, None)
            kept[key] = device
    return list(kept.values())


class _Chained(ctypes.Structure):
    _fields_: ClassVar[Sequence[tuple[str, Any]]] = (("type", c_uint32), ("next", c_void_p))


class _ApplicationInfo(_Chained):
    _fields_ = (
        ("name", c_void_p),
        ("version", c_uint32),
        ("engine", c_void_p),
        ("engine_version", c_uint32),
        ("api_version", c_uint32),
    )


class _InstanceCreateInfo(_Chained):
    _fields_ = (
        ("flags", c_uint32),
        ("application", c_void_p),
        ("layers_and_extensions", c_void_p * 4),
    )


class _Properties(_Chained):
    _fields_ = (
        ("api_version", c_uint32),
        ("driver_version_and_ids", c_uint32 * 3),
        ("device_type", c_uint32),
        ("name", c_char * 256),
        ("rest", c_char * 548),
    )


class _DriverProperties(_Chained):
    _fields_ = (("driver_id", c_uint32), ("rest", c_char * 516))


class _PciBusInfo(_Chained):
    _fields_ = (("address", c_uint32 * 4),)


class _Heap(ctypes.Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class _MemoryProperties(ctypes.Structure):
    _fields_ = (("types", c_uint32 * 65), ("heap_count", c_uint32), ("heaps", _Heap * 16))


def _enumerate(vk: ctypes.CDLL) -> list[VulkanDevice]:
    """Describe every physical device of the Vulkan loader `vk`, or none if a call fails."""
    application = _ApplicationInfo(_APPLICATION_INFO, api_version=_API_1_2)
    info = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, application=ctypes.addressof(application))
    instance = c_void_p()
    count = c_uint32(64)
    handles = (c_void_p * count.value)()
    if vk.vkCreateInstance(byref(info), None, byref(instance)):
        return []
    if vk.vkEnumeratePhysicalDevices(instance, byref(count), handles):
        return []
    return [_describe(vk, index, c_void_p(handles[index])) for index in range(count.value)]


def _describe(vk: ctypes.CDLL, index: int, handle: c_void_p) -> VulkanDevice:
    """Query one physical device through the Vulkan loader `vk`, which lists it at `index`."""
    # A driver skips a structure that it does not know, which leaves this one's address zero.
    pci = _PciBusInfo(_PCI_BUS_INFO)
    driver = _DriverProperties(_DRIVER_PROPERTIES, ctypes.addressof(pci))
    properties = _Properties(_PROPERTIES_2, ctypes.addressof(driver))
    vk.vkGetPhysicalDeviceProperties2(handle, byref(properties))
    memory = _MemoryProperties()
    vk.vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))
    integrated = properties.device_type == _INTEGRATED_GPU
    heaps = memory.heaps[: memory.heap_count]
    return VulkanDevice(
        index=index,
        name=properties.name.decode(errors="replace"),
        address="{:04x}:{:02x}:{:02x}.{:x}".format(*pci.address) if any(pci.address) else None,
        memory_bytes=sum(h.size for h in heaps if integrated or h.flags & _HEAP_DEVICE_LOCAL),
        is_gpu=properties.device_type in (_INTEGRATED_GPU, _DISCRETE_GPU),
        integrated=integrated,
        supported=properties.api_version >= _API_1_2,
        preferred_driver=driver.driver_id in _PREFERRED_DRIVER_IDS,
        driver_version=properties.driver_version_and_ids[0],
        is_nvidia=properties.driver_version_and_ids[1] == _NVIDIA_VENDOR_ID,
    )


if __name__ == "__main__":
    found = _enumerate(ctypes.CDLL("libvulkan.so.1"))
    print(json.dumps([dataclasses.asdict(device) for device in found]), flush=True)
