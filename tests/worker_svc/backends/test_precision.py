"""The precision that graphs ask of a card's products."""

from unittest import mock

import pytest

from evener.ggml import PREC_Q8, lib
from tests.support.stages import Stages, family_model
from worker_svc.hardware.devices import Gpu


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
