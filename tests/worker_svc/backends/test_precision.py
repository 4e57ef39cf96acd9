"""The precision of products: what graphs ask of a card, and the range of their inputs."""

from unittest import mock

import numpy as np
import pytest

from evener.ggml import PREC_Q8, lib
from testbed.stages import Stages, family_model, relative_error, rewritten
from worker_svc.hardware.devices import Cpu, Gpu


@pytest.mark.parametrize(
    ("kind", "operations"), [("NVFP4", {"MUL_MAT", "MUL_MAT_ID"}), ("Q8_0", set())]
)
def test_fp4_products_take_8_bit_inputs_as_prec_a4_may_demand(tmp_path, kind, operations):
    model = family_model(tmp_path, "qwen3_moe", {"": kind}, expert_width=64)
    asked = set()

    def note(node, precision, source):
        assert (precision, source) == (PREC_Q8, 1)
        asked.add(lib.op_desc(node).decode())

    with mock.patch.object(lib, "prec_set_src", note):
        Stages(Gpu.emulated(1, 4, 100), model).logits((0, 0, [1]))
    assert asked == operations


def test_flints_experts_take_activations_beyond_the_range_of_f16(tmp_path):
    """A Q4_1 product keeps the sums of its input's blocks in f16, which ends at 65,504."""
    plain = family_model(tmp_path, "flint", {"": "F32", "ffn_down_exps": "Q4_1"})
    scales = {
        f"blk.1.ffn_{part}_exps.scale": np.full(plain.config.experts, scale, np.float32)
        for part, scale in (("up", 2**20), ("down", 2**-20))
    }
    expected, found = (
        Stages(Cpu(1), model).converse() for model in (plain, rewritten(plain, added=scales))
    )
    assert relative_error(found, expected) < 1e-3
