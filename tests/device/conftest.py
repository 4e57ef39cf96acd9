"""Each test here runs on an emulated card, and under the marker `device` on this host's first card.

On both, every graph is held to CUDA's rules, and nothing may fall back to the CPU.
"""

import functools
import os
from dataclasses import dataclass

import pytest

from evener.planning.fast_paths import ONE_GRAPH
from testbed import cuda_rules
from testbed.checked_stages import CheckedStages
from testbed.choices import ChoiceLog
from testbed.interpreter import interpreting_gpu
from testbed.stages import family_model
from worker_svc.backends.ggml import weights
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.experts import in_graph
from worker_svc.backends.ggml.kernels.cuda import open_kernels
from worker_svc.hardware.cards import open_card
from worker_svc.hardware.devices import Gpu
from worker_svc.hardware.discovery import find_cards
from worker_svc.hardware.host import available_ram_bytes

# lavapipe takes minutes to compile each attention shader for heads of 512 and 576.
ON_LAVAPIPE = "lvp_icd" in os.environ.get("VK_DRIVER_FILES", "")
NARROW_HEADS = {
    "deepseek_v3": {"latent_rank": 64, "head_dim": 128},
    "deepseek_v4": {"head_dim": 128},
    "deepseek_v41": {"head_dim": 128},
    "gemma4": {"head_dim": 64, "rotary_dim": 64, "rope_divisors": (1.0,) * 8 + (1e30,) * 24},
    "glm5_next": {"latent_rank": 64, "head_dim": 64},
}


@dataclass
class CardUnderTest:
    name: str  # for --device
    gpu: Gpu


@pytest.fixture(scope="session")
def real_card():
    found = find_cards(available_ram_bytes())
    names = [route.name for card in found.cards + found.spare for route in card.routes]
    if not (name := os.environ.get("TEST_DEVICE") or next(iter(names), None)):
        pytest.fail(" ".join(["This host has no card to test.", *found.notes]), pytrace=False)
    opened = open_card(name)
    return CardUnderTest(name, Gpu(GgmlDevice(1, opened.handle), opened.listed))


@pytest.fixture(scope="session")
def emulated_card():
    return CardUnderTest("cpu", Gpu.emulated(1, memory_gib=4, link_gbps=100))


@pytest.fixture(params=["emulated_card", pytest.param("real_card", marks=pytest.mark.device)])
def card(request, monkeypatch):
    cuda_rules.enforce(monkeypatch)
    # An emulated card then holds its weights as a real one does, with their matrices joined.
    monkeypatch.setattr(weights, "_copies", lambda device: device.is_card)
    if ON_LAVAPIPE:  # elsewhere the real widths are held to this rule
        monkeypatch.setattr(cuda_rules, "attention_has_kernel", lambda *_: True)
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.device)])
def fast_card(request, monkeypatch):
    """Return a function from the names of fast paths to a card that uses them."""
    cuda_rules.enforce(monkeypatch)
    monkeypatch.setattr(weights, "_copies", lambda device: device.is_card)
    if request.param == "emulated":
        return interpreting_gpu
    opened = open_card(request.getfixturevalue("real_card").name)
    if not (kernels := open_kernels(opened.handle)):
        pytest.skip("This card runs no Triton kernels.")
    device = functools.partial(GgmlDevice, 2, opened.handle, kernels=kernels)
    return lambda *features: Gpu(device(features=frozenset(features)), opened.listed)


@pytest.fixture
def one_graph_gpu(fast_card, monkeypatch):
    gpu = fast_card(ONE_GRAPH)
    if gpu.device.is_host:  # the interpreter takes a millisecond for a poll
        monkeypatch.setattr(in_graph, "_MAX_POLLS", 20_000)
    return gpu


@pytest.fixture
def checked(monkeypatch):
    """Return a function that takes the arguments of `Stages`, and builds `CheckedStages`."""
    return functools.partial(CheckedStages, log=ChoiceLog(monkeypatch))


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Return a function from a family, formats and changes to its config, to a random model."""

    @functools.cache
    def get(family, dense_format="F32", expert_format="F32", f16_roles=(), **changes):
        narrow = NARROW_HEADS.get(family, {}) if ON_LAVAPIPE else {}
        experts = {f"ffn_{part}_exps": expert_format for part in ("gate", "up", "gate_up", "down")}
        formats = {"": dense_format} | experts | dict.fromkeys(f16_roles, "F16")
        return family_model(tmp_path_factory.mktemp("model"), family, formats, **narrow | changes)

    return get
