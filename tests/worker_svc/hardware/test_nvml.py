import pynvml
import pytest

from worker_svc.hardware.host import probe_cpu, probe_host, usable_cores

NOT_SUPPORTED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
LOST = pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)


def test_an_idle_card_reports_its_highest_generation_and_its_current_width(rig):
    rig.nvidia(UUID="GPU-a", CurrPcieLinkWidth=1)
    inventory = probe_host()
    (device,) = inventory.devices
    assert (device.pcie_gen, device.pcie_width, device.h2d_gbps) == (4, 1, None)
    assert (device.uuid, device.memory_gib, device.free_gib) == ("GPU-a", 24, 20)
    assert inventory.notes == ("gpu0 runs on 1 of its 16 PCIe lanes.",)


def test_a_card_tells_its_architecture_address_and_driver(rig):
    rig.cuda_driver = 12020
    rig.nvidia(capability=(12, 0))
    (card,) = rig.cards()
    assert (card.routes[0].module.arch, card.address) == ("120", "0000:13:00.0")
    assert card.cuda_driver == (12, 2)


def test_a_lost_card_or_an_unsupported_field_costs_only_itself(rig):
    rig.nvml.append(LOST)
    rig.nvidia(CurrPcieLinkWidth=NOT_SUPPORTED, MaxPcieLinkGeneration=0)
    inventory = probe_host()
    (device,) = inventory.devices
    assert (device.id, device.pcie_gen, device.pcie_width) == ("gpu1", None, None)
    assert inventory.notes == ("gpu0 is left out: GPU is lost.",)


def test_a_card_without_memory_of_its_own_shares_the_hosts(rig):
    rig.nvidia(MemoryInfo=NOT_SUPPORTED)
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
def test_cuda_visible_devices_selects_by_index_or_uuid_prefix(rig, monkeypatch, setting, ids):
    for uuid in ("GPU-a0", "GPU-b1", "GPU-b2"):
        rig.nvidia(UUID=uuid)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [device.id for device in probe_host().devices] == ids
    assert [card.routes[0].number for card in rig.cards()] == list(range(len(rig.cards())))


def test_indexes_of_unequal_cards_get_a_warning_that_cuda_numbers_them_otherwise(rig, monkeypatch):
    rig.nvidia()
    rig.nvidia("RTX 3060")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert "PCI_BUS_ID" in probe_host().notes[-1]


def test_without_a_driver_the_host_has_one_cpu_device(rig, monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_DRIVER_NOT_LOADED)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    inventory = probe_host()
    assert inventory.devices == probe_cpu(usable_cores()).devices
    assert "Driver Not Loaded" in inventory.notes[0]
