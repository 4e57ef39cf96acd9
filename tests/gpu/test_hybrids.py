"""The recurrent and sparse families on the CUDA back end, with decode steps replayed."""

import pytest
import torch

from bench.random_model import FLASH_NEXT
from evener.pipeline.step import Copy
from tests.worker_svc.stages import Stages, assert_matches, prompt, relative_error, small_model
from worker_svc.kernels.delta import DeltaInputs
from worker_svc.kernels.interface import Batch, Span
from worker_svc.kernels.reference import ReferenceBackend

pytestmark = pytest.mark.usefixtures("fewer_programs")

HYBRID = {
    "layers": 2,
    "heads": 2,
    "kv_heads": 1,
    "rotated": 16,
    "residual_scale": 1,
    "norm_eps": 1e-3,
    "shared_width": 32,
    "attention_every": 2,
    "delta_taps": 4,
    "delta_key_heads": 1,
    "delta_key_width": 8,
    "delta_heads": 2,
    "delta_inner": 32,
}
SPARSE = {
    "streams": 2,
    "stream_rank": 32,
    "index_heads": 16,
    "index_width": 16,
    "index_budget": 16,
    "index_groups": (0, 4),
    "ngram_layers": (0,),
    "ngram_size": 3,
    "ngram_taps": 2,
    "ngram_width": 32,
    "ngram_rows": 200,
    "ngram_multipliers": FLASH_NEXT.ngram_multipliers,
    "ngram_offsets": (0, 97),
    "ngram_moduli": (97, 101),
}
FAMILIES = pytest.mark.parametrize(
    "sizes",
    [{"architecture": "qwen3next"}, {"architecture": "qwen4exp", **SPARSE}],
    ids=["next", "sparse"],
)


@pytest.mark.parametrize(("heads", "key_width", "width"), [(2, 128, 128), (3, 24, 40)])
def test_the_delta_step_matches_the_reference(hardware, heads, key_width, width):
    device, slots = hardware.card.memory, torch.tensor([2, 0], dtype=torch.int32)
    memory = torch.randn(3, heads, key_width, width)
    vectors = (torch.randn(2, heads, size) for size in (key_width, key_width, width))
    inputs = DeltaInputs(*vectors, torch.rand(2, heads), -torch.rand(2, heads))
    spans, on_card = [Span(2, 5, 1), Span(0, 5, 1)], memory.to(device, copy=True)
    got = hardware.backend(None).delta_step(
        on_card, DeltaInputs(*(x.to(device) for x in inputs)), Batch(spans, *[slots.to(device)] * 3)
    )
    expected = ReferenceBackend().delta_step(memory, inputs, Batch(spans, slots, slots, slots))
    assert max(relative_error(got, expected), relative_error(on_card, memory)) < 1e-5


@FAMILIES
def test_a_hybrid_matches_and_resumes_from_a_parked_state(hardware, tmp_path, sizes):
    model = small_model(tmp_path, **HYBRID | sizes)
    both = Stages.on(hardware, model, cached=0.5), Stages.reference(model)
    assert_matches(*(each.converse() for each in both))
    for row, commands in [
        ((0, 0, prompt(30)), ()),
        ((0, 0, [1]), (Copy(0, 7, 30),)),
        ((2, 30, [2]), (Copy(7, 2, 30),)),
    ]:
        assert_matches(*(each.logits(row, commands=commands) for each in both))


@FAMILIES
def test_replayed_windows_leave_a_hybrid_with_only_the_accepted_tokens(hardware, tmp_path, sizes):
    model = small_model(tmp_path, **HYBRID | sizes)
    stages = Stages.on(hardware, model, cached=0.5, spec=4)
    assert_matches(stages.speculate(), Stages.reference(model).speculate(drafts=False))
