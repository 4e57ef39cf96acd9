"""Each test here runs on a real card (marker gpu) and under Triton's interpreter (kernels)."""

import os
import re
import sys

import pytest
import torch

# Triton reads this as each kernel is defined, its own library's included. So if collecting other
# tests has imported Triton already, as transformers does, its Python modules must load again.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    for name in [name for name in sys.modules if re.fullmatch(r"triton(\.(?!_C).*)?", name)]:
        del sys.modules[name]

from evener.planning.inventory import Device
from tests.gpu.interpreted import Interpreted, call_helpers_directly
from worker_svc.hardware import Nvidia
from worker_svc.kernels.cuda import attention, products


@pytest.fixture
def real_card():
    if not torch.cuda.is_available():
        pytest.fail("These tests need an NVIDIA card, and torch sees none.", pytrace=False)


@pytest.fixture(
    params=[
        pytest.param("card", marks=pytest.mark.gpu),
        pytest.param("interpreted", marks=pytest.mark.kernels),
    ]
)
def hardware(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "card":
        request.getfixturevalue("real_card")
        return Nvidia(2, Device("gpu0"), memory_gib=None)
    if torch.cuda.is_available():
        pytest.skip("Set CUDA_VISIBLE_DEVICES= to use the interpreter on a host with a card.")
    call_helpers_directly(monkeypatch)
    return Interpreted()


@pytest.fixture
def fewer_programs(monkeypatch):
    """The interpreter's time goes by their number. The kernels' own tests use the real sizes."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(products, "_VECTOR_OUTPUTS", 128)
        monkeypatch.setattr(attention, "_MAX_PARTS", 1)
