"""A stage's weights are those of the file that it opened, whatever lies at that path later."""

import mmap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evener.checkpoint.safetensors import Safetensors
from evener.errors import InputError
from testbed.stages import Stages, family_model, prompt
from tests.promises.samples import write_model
from worker_svc.backends.storage import map_bytes, read_bytes, zero_anonymous
from worker_svc.hardware.devices import Cpu

# Prefill maps Q4_K weights anew for each graph, and the embedding is mapped at its first use.
SIZES = {"layers": 2, "hidden": 256, "expert_width": 256, "experts": 2, "top_k": 2}


def replace_with_zeros(path):
    other = path.with_name("other")
    other.write_bytes(bytes(path.stat().st_size))
    other.replace(path)


@pytest.mark.parametrize("change", [replace_with_zeros, lambda path: path.unlink()])
def test_a_loaded_stage_keeps_its_weights_when_its_file_is_replaced_or_deleted(tmp_path, change):
    model = family_model(tmp_path, "mixtral", {"": "Q4_K"}, **SIZES)
    row = 0, 0, prompt(130)
    expected = Stages(Cpu(1), model, chunk=256).logits(row)
    stages = Stages(Cpu(1), model, chunk=256)
    tensor = model.tensors["token_embd.weight"]
    stored = read_bytes(tensor)
    change(tensor.path)
    np.testing.assert_array_equal(stages.logits(row), expected)
    np.testing.assert_array_equal(read_bytes(tensor), stored)
    np.testing.assert_array_equal(map_bytes(tensor), stored)


def test_a_file_that_was_cut_short_gives_an_error_and_no_partial_tensor(tmp_path):
    tensor = family_model(tmp_path, "llama").tensors["output.weight"]
    with tensor.path.open("r+b") as file:
        file.truncate(tensor.offset + 8)
    with pytest.raises(InputError, match="too soon"):
        read_bytes(tensor)


def test_safetensors_that_change_during_a_conversion_are_never_mixed(tmp_path):
    folder = write_model(tmp_path / "model", seed=0)
    head = Safetensors(folder).entries["lm_head"]
    expected = head.read()
    replace_with_zeros(head.path)
    np.testing.assert_array_equal(head.read(), expected)

    head = Safetensors(write_model(tmp_path / "again", seed=0)).entries["lm_head"]
    with head.path.open("ab") as file:
        file.write(b"more")
    with pytest.raises(InputError, match="was overwritten"):
        head.read()


@given(st.integers(0, 2 * mmap.PAGESIZE), st.integers(0, 3 * mmap.PAGESIZE))
def test_zeroing_memory_spares_the_bytes_on_either_side(start, nbytes):
    pages = mmap.mmap(-1, 6 * mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = np.frombuffer(pages, np.uint8)
    memory[:] = 1
    zero_anonymous(memory.ctypes.data + start, nbytes)
    assert np.array_equal(np.flatnonzero(memory == 0), np.arange(start, start + nbytes))
