import gguf
import numpy as np
import pytest

from evener.checkpoint import read_shape
from evener_cli.flags.missing_kernels import missing_kernel_notes
from testbed.fakes.cards import Rig
from testbed.models.tiny import write_gguf
from worker_svc.hardware.modules import Module


@pytest.fixture
def rig(tmp_path, monkeypatch):
    return Rig(tmp_path, monkeypatch)


def notes(path):
    return missing_kernel_notes(str(path), read_shape(str(path), "none"))


def test_ternary_weights_are_named_for_the_cards_that_lack_them(rig, tiny, tmp_path):
    def add_ternary(_, tensors):
        tensors["extra.weight"] = np.zeros((1, 66), np.uint8), gguf.GGMLQuantizationType.TQ2_0

    rig.nvidia()
    rig.arc()
    assert notes(write_gguf(tiny(), tmp_path / "plain.gguf")[0]) == []
    (note,) = notes(write_gguf(tiny(), tmp_path / "ternary.gguf", edit=add_ternary)[0])
    assert note.startswith("gpu0 (NVIDIA GeForce RTX 4090) has no CUDA kernel for TQ2_0 weights")


def test_an_indexer_on_pascal_is_named_only_under_vulkan(rig, tiny):
    rig.nvidia("Tesla P40", (6, 1))
    rig.nvidia()
    rig.install(Module("vulkan"))
    (note,) = notes(tiny("qwen4_exp").path)
    assert "Tesla P40" in note and "indexer" in note
    rig.install(Module("cuda", "61"))
    assert notes(tiny("qwen4_exp").path) == []
