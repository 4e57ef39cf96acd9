from types import SimpleNamespace

import pynvml
import pytest

from worker_svc.probe.host import available_ram_bytes, probe_cpu, probe_host, usable_cores

NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)


def card(uuid: str, **changed):
    """NVML's answers for an idle card in a one-lane slot, by query."""
    return {
        "Name": "RTX 4090",
        "UUID": uuid,
        "MemoryInfo": SimpleNamespace(total=24 * 2**30, free=20 * 2**30),
        "CurrPcieLinkGeneration": 1,
        "MaxPcieLinkGeneration": 4,
        "CurrPcieLinkWidth": 1,
        "MaxPcieLinkWidth": 16,
    } | changed


@pytest.fixture
def install(monkeypatch):
    def answer(value):
        if isinstance(value, Exception):
            raise value
        return value

    def install_cards(*cards):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(cards))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", lambda i: answer(cards[i]))
        for query in card(""):
            monkeypatch.setattr(pynvml, f"nvmlDeviceGet{query}", lambda c, q=query: answer(c[q]))

    return install_cards


def test_an_idle_card_reports_its_highest_generation_and_its_current_width(install):
    install(card("GPU-a"))
    inventory = probe_host()
    (device,) = inventory.devices
    assert (device.pcie_gen, device.pcie_width, device.h2d_gbps) == (4, 1, None)
    assert (device.uuid, device.memory_gib, device.free_gib) == ("GPU-a", 24, 20)
    assert inventory.notes == ("gpu0 runs on 1 of its 16 PCIe lanes.",)


def test_a_lost_card_or_an_unsupported_field_costs_only_itself(install):
    install(LOST, card("GPU-b", CurrPcieLinkWidth=NOT_SUPPORTED, MaxPcieLinkGeneration=0))
    inventory = probe_host()
    (device,) = inventory.devices
    assert (device.id, device.pcie_gen, device.pcie_width) == ("gpu1", None, None)
    assert inventory.notes == ("gpu0 is left out: GPU is lost.",)


def test_a_card_without_memory_of_its_own_shares_the_hosts(install):
    install(card("GPU-a", MemoryInfo=NOT_SUPPORTED))
    (host,) = probe_host().hosts
    assert host.devices[0].unified
    assert host.devices[0].free_gib == pytest.approx(host.ram_gib, rel=0.2)


@pytest.mark.parametrize(
    ("setting", "ids"),
    [
        ("2,0", ["gpu2", "gpu0"]),
        ("GPU-b1", ["gpu1"]),
        ("GPU-a, 2", ["gpu0", "gpu2"]),
        ("0,7,1", ["gpu0"]),
        ("GPU-b", ["cpu"]),
        ("", ["cpu"]),
        ("-1", ["cpu"]),
    ],
)
def test_cuda_visible_devices_selects_by_index_or_uuid_prefix(install, monkeypatch, setting, ids):
    install(card("GPU-a0"), card("GPU-b1"), card("GPU-b2"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [device.id for device in probe_host().devices] == ids


def test_indexes_of_unequal_cards_get_a_warning_that_cuda_numbers_them_otherwise(
    install, monkeypatch
):
    install(card("GPU-a"), card("GPU-b", Name="RTX 3060"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert "PCI_BUS_ID" in probe_host().notes[-1]


def test_without_a_driver_the_host_has_one_cpu_device(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    inventory = probe_host()
    assert inventory.devices == probe_cpu(usable_cores()).devices
    assert "Driver Not Loaded" in inventory.notes[0]


CGROUP_2 = {
    "proc/self/cgroup": "0::/pod/app",
    "sys/fs/cgroup/pod/app/memory.max": "max",
    "sys/fs/cgroup/pod/app/memory.current": "800",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/memory.max": "1000",
    "sys/fs/cgroup/pod/memory.current": "900",
    "sys/fs/cgroup/pod/memory.stat": "anon 400\nactive_file 200\ninactive_file 300",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
CGROUP_1 = {
    "proc/self/cgroup": "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 200\ntotal_inactive_file 300",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [CGROUP_1, CGROUP_2])
def test_a_containers_limits_bind_and_its_file_cache_counts_as_free(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert (available_ram_bytes(tmp_path), usable_cores(tmp_path)) == (600, 1)
