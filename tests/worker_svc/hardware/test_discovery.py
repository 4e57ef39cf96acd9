import json
import re

import pytest
from typer.testing import CliRunner

from evener_cli.app import app
from evener_cli.processes.ray_workers import assigned_card
from planner_svc.hardware.catalog import find_card
from worker_svc.hardware.host import probe_host


def names(cards):
    return {card.listed.id: [route.name for route in card.routes] for card in cards}


@pytest.fixture
def mixed(rig):
    rig.radeon()
    rig.nvidia()
    rig.arc()
    rig.lavapipe()
    return rig


def test_a_card_that_two_back_ends_see_is_listed_once(mixed):
    assert names(mixed.cards()) == {
        "gpu0": ["cuda:0", "vulkan:1"],
        "gpu1": ["hip:0", "vulkan:0"],
        "gpu2": ["vulkan:2"],
    }
    assert len({card.listed.uuid for card in mixed.cards()}) == 3
    assert mixed.find().notes == ()


def test_amd_and_intel_cards_have_names_that_the_catalog_knows(mixed):
    _, radeon, arc = probe_host().devices
    assert (radeon.memory_gib, radeon.free_gib, radeon.sm_count, radeon.index) == (24, 23, 96, 0)
    assert "7900 XTX" in find_card(radeon.name).name
    assert (arc.name, arc.memory_gib) == ("Intel Arc A770 Graphics", 16)
    assert "A770" in find_card(arc.name).name


def test_the_probe_of_a_mixed_rig_can_be_planned(mixed):
    mixed.radeon(vulkan=False)  # whose name only ROCm's driver gives
    probed = CliRunner().invoke(app, ["probe", "--untimed"], catch_exceptions=False).stdout
    assert "version: 1" in probed and "AMD gfx1100" in probed
    ids = ["gpu0", "gpu1", "gpu2", "gpu3"]
    arguments = "qwen3.8-flash-next:IQ3_S", "--inventory", "-", "--devices", ",".join(ids), "--json"
    planned = CliRunner().invoke(app, ["plan", *arguments], input=probed, catch_exceptions=False)
    assert [stage["device"] for stage in json.loads(planned.stdout)["plans"][0]["stages"]] == ids


def test_a_link_is_read_at_the_slot_and_not_behind_the_cards_own_switch(rig):
    rig.radeon(slot=("8.0", 1))
    rig.arc()
    inventory = probe_host()
    assert [(d.pcie_gen, d.pcie_width) for d in inventory.devices] == [(3, 1), (4, 16)]
    assert inventory.notes == ("gpu0 runs on 1 of its 16 PCIe lanes.",)


@pytest.mark.parametrize(
    ("add", "reason"),
    [
        (lambda rig: rig.arc(vulkan=False), "Intel 56a0.*mesa-vulkan-drivers"),
        (lambda rig: rig.radeon(vulkan=False, kfd=False), "AMD 744c.*mesa-vulkan-drivers"),
        (lambda rig: rig.radeon(vulkan=False, accessible=False), "`render` group"),
        (lambda rig: rig.pci("0x1002", "vfio-pci"), "virtual machine"),
        (lambda rig: rig.pci("0x1002", None), "no kernel driver"),
        (lambda rig: rig.pci("0x10de", "nouveau"), "nouveau. Install NVIDIA's"),
        (lambda rig: rig.pci("0x10de", "nvidia"), "NVML does not list it"),
        (
            lambda rig: rig.vulkan_device(
                "Old", rig.pci("0x8086", "i915").name, 1, supported=False
            ),
            "older than 1.2",
        ),
    ],
)
def test_a_card_that_no_back_end_reaches_is_named_with_the_reason(rig, add, reason):
    add(rig)
    inventory = probe_host()
    assert inventory.devices[0].kind == "cpu"
    (note,) = inventory.notes
    assert note.startswith("gpu0 (") and re.search(reason, note)


def test_a_servers_display_chip_is_not_a_card(rig):
    rig.pci("0x1a03", "ast")
    assert (rig.cards(), rig.find().notes) == ((), ())


def test_an_integrated_gpu_is_used_only_where_there_is_no_discrete_one(rig):
    rig.integrated()
    (alone,) = rig.cards()
    assert (alone.listed.unified, alone.listed.pcie_width) == (True, None)
    rig.radeon()
    assert list(names(rig.cards())) == ["gpu1"]
    assert "--device vulkan:0" in rig.find().notes[0]


def test_lavapipe_is_a_card_only_when_it_is_named(rig, monkeypatch):
    rig.lavapipe()
    assert rig.cards() == ()
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "0")
    assert names(rig.cards()) == {"gpu0": ["vulkan:0"]}
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "1")
    assert "names no usable device of the 1" in rig.find().notes[0]


def test_of_two_vulkan_drivers_for_one_card_the_better_is_taken(rig):
    address = rig.pci("0x1002", "amdgpu").name
    for preferred in (False, True, False):
        rig.vulkan_device("Radeon", address, 8, preferred_driver=preferred)
    (card,) = rig.cards()
    assert [(route.name, route.selector) for route in card.routes] == [("vulkan:0", "1")]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": ""}, {"gpu1": ["hip:0", "vulkan:0"], "gpu2": ["vulkan:2"]}),
        ({"HIP_VISIBLE_DEVICES": "-1"}, {"gpu0": ["cuda:0", "vulkan:1"], "gpu2": ["vulkan:2"]}),
        (
            {"GGML_VK_VISIBLE_DEVICES": "2"},
            {"gpu0": ["cuda:0"], "gpu1": ["hip:0"], "gpu2": ["vulkan:0"]},
        ),
        ({"GGML_VK_VISIBLE_DEVICES": ""}, {"gpu0": ["cuda:0"], "gpu1": ["hip:0"]}),
    ],
)
def test_hiding_a_card_changes_no_other_cards_id(mixed, monkeypatch, settings, expected):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert (names(mixed.cards()), mixed.find().notes) == (expected, ())


def test_hips_variable_counts_among_the_cards_that_rocr_leaves(rig, monkeypatch):
    for _ in range(3):
        rig.radeon(vulkan=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "GPU-000000000000abc3,0")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "1")
    (card,) = rig.cards()
    assert (card.listed.id, card.routes[0].name, card.routes[0].selector) == ("gpu0", "hip:0", "1")


def test_an_amd_architecture_is_named_as_rocm_names_it(rig, monkeypatch):
    rig.kfd_node(rig.pci("0x1002", "amdgpu"), 90010)
    assert rig.cards()[0].routes[0].module.arch == "gfx90a"
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "10.3.0")
    assert rig.cards()[0].routes[0].module.arch == "gfx1030"


@pytest.mark.parametrize(
    ("kind", "variable", "value"),
    [
        ("nvidia", "CUDA_VISIBLE_DEVICES", "1"),
        ("radeon", "HIP_VISIBLE_DEVICES", "1"),
        ("arc", "ONEAPI_DEVICE_SELECTOR", "level_zero:1"),
    ],
)
def test_a_ray_actor_takes_the_card_that_ray_names(rig, monkeypatch, kind, variable, value):
    rig.integrated()
    for _ in range(3):
        getattr(rig, kind)()
    second = rig.cards()[1].listed.uuid
    monkeypatch.setenv(variable, value)
    assert assigned_card() == second


def test_under_wsl2_a_card_that_dozen_also_offers_is_listed_once(rig):
    rig.nvidia(vulkan=False)
    rig.vulkan_device("Microsoft Direct3D12 (NVIDIA GeForce RTX 4090)", None, 24, is_nvidia=True)
    rig.vulkan_device("Microsoft Direct3D12 (Intel(R) Arc(TM) A770 Graphics)", None, 16)
    assert [(card.listed.name, card.routes[0].name) for card in rig.cards()] == [
        ("NVIDIA GeForce RTX 4090", "cuda:0"),
        ("Intel Arc A770 Graphics", "vulkan:1"),
    ]
