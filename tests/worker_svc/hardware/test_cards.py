"""Opening a card. The modules here are stand-ins in C; the device suite opens a real one."""

import os
from types import SimpleNamespace

import pytest

from evener.errors import InputError
from worker_svc.hardware import cards
from worker_svc.hardware.cards import open_card
from worker_svc.hardware.modules import Module

CUDA, HIP, VULKAN = Module("cuda", "86"), Module("hip", "gfx1100"), Module("vulkan")
WORKING = "int cudaDeviceGetAttribute(int *n, int which, int device) { *n = 128; return 0; }"
DRIVER_TOO_OLD = """
void *ggml_backend_init(void) { return 0; }
int cudaGetDeviceCount(int *count) { return 35; }
const char *cudaGetErrorString(int error) { return error == 35 ? "driver too old" : ""; }
"""
VARIABLES = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"


@pytest.fixture(autouse=True)
def nothing_loaded(monkeypatch):
    monkeypatch.setattr(cards, "_registries", {})


@pytest.fixture
def loads(monkeypatch):
    """The variables at each load, in a ggml whose device n is the card in slot n."""
    seen = []

    def load(path):
        seen.append({name: os.environ[name] for name in VARIABLES if name in os.environ})
        return 1

    fake = SimpleNamespace(
        backend_load=load,
        backend_reg_dev_count=lambda registry: 3,
        backend_reg_dev_get=lambda registry, index: index + 1,
    )
    monkeypatch.setattr(cards, "lib", fake)
    monkeypatch.setattr(
        cards, "device_props", lambda n: SimpleNamespace(device_id=f"0000:{n}3:00.0".encode())
    )
    return seen


@pytest.mark.parametrize(
    ("name", "backend", "slot", "variables"),
    [
        ("cuda:1", "cuda", 3, {"CUDA_VISIBLE_DEVICES": "GPU-3abc"}),
        ("GPU-2ab", "cuda", 2, {"CUDA_VISIBLE_DEVICES": "GPU-2abc"}),
        ("hip:0", "hip", 1, {"HIP_VISIBLE_DEVICES": "0"}),
        ("vulkan:2", "vulkan", 3, {"GGML_VK_VISIBLE_DEVICES": "3"}),
    ],
)
def test_the_back_end_is_shown_one_card_and_matched_to_it_by_address(
    rig, loads, name, backend, slot, variables
):
    rig.lavapipe()
    rig.radeon()
    rig.nvidia()
    rig.nvidia()
    for module in (CUDA, HIP, VULKAN):
        rig.install(module, WORKING)
    opened = open_card(name)
    assert (opened.backend, opened.handle) == (backend, slot)
    assert opened.listed.sm_count == {"cuda": 128, "hip": 96, "vulkan": None}[backend]
    assert open_card(name) == opened
    assert loads == [variables]
    assert not os.environ.keys() & set(VARIABLES)


def test_only_a_software_driver_is_denied_cooperative_matrices(rig, loads, monkeypatch):
    monkeypatch.setattr(os, "environ", {**os.environ, "GGML_VK_VISIBLE_DEVICES": "0,1"})
    os.environ.pop("GGML_VK_DISABLE_COOPMAT", None)
    rig.arc()
    rig.lavapipe()
    rig.install(VULKAN, WORKING)
    open_card("vulkan:0")
    assert "GGML_VK_DISABLE_COOPMAT" not in os.environ
    open_card("vulkan:1")
    assert os.environ["GGML_VK_DISABLE_COOPMAT"] == "1"


def test_a_uuid_takes_whichever_back_end_is_built_and_cuda_n_only_cuda(rig, loads):
    rig.nvidia()
    rig.install(VULKAN, WORKING)
    rig.install(Module("cuda", "75"), WORKING)
    assert open_card("GPU-1").backend == "vulkan"
    with pytest.raises(InputError, match=r"cuda-86 module.*`evener setup --backend cuda`"):
        open_card("cuda:0")


@pytest.mark.parametrize("name", ["cuda:2", "hip:0", "GPU-", "GPU-f", "gpu"])
def test_a_name_that_fits_no_one_card_is_answered_with_those_that_do(rig, name):
    rig.nvidia("A")
    rig.nvidia("B", vulkan=False)
    rig.arc(vulkan=False)
    expected = r"has cpu, cuda:0 or vulkan:0 \(A\), cuda:1 \(B\)\. gpu2 .* is left out"
    with pytest.raises(InputError, match=expected):
        open_card(name)


def test_a_card_that_nvml_lists_and_cuda_cannot_use_gets_the_cause_and_a_remedy(rig):
    rig.nvidia()
    rig.install(CUDA, DRIVER_TOO_OLD)
    with pytest.raises(InputError, match=r"find gpu0 .*: driver too old\. Check `nvidia-smi`"):
        open_card("cuda:0")


def test_a_module_that_does_not_load_gives_the_linkers_reason(rig):
    rig.nvidia()
    rig.install(CUDA)
    with pytest.raises(InputError, match=r"invalid ELF header.*Delete .*cuda-86.*evener setup"):
        open_card("cuda:0")
