"""Our fused kernels against the plain spellings: in Triton's interpreter, and on a real card."""

import numpy as np
import pytest

from evener.pipeline.step import Lane
from evener.planning.fast_paths import FUSED_KERNELS, FUSED_PREFILL
from testbed.chains import Chains
from testbed.stages import family_model, prompt
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.kernels import launch

# Of a result's norm. Decode sums f32 in another order. A prefill's products round each input to
# f16, by up to 0.05%.
F32_TOLERANCE = 1e-5
F16_TOLERANCE = 1e-3


@pytest.fixture
def gpu(fast_card):
    return fast_card(FUSED_KERNELS, FUSED_PREFILL)


@pytest.fixture
def launched(monkeypatch):
    """Return the set that gathers the names of the kernels that are recorded."""

    def variant(kernel, *rest, original=launch.KernelVariant):
        names.add(f"{kernel.__module__.split('.')[-1]}.{kernel.__name__}")
        return original(kernel, *rest)

    names = set()
    monkeypatch.setattr(launch, "KernelVariant", variant)
    return names


@pytest.fixture
def compare(gpu, launched):
    """Return a function that runs a chain fused, and plainly on the CPU."""

    def run(chain, *rows, lane=Lane.DECODE, tolerance=F32_TOLERANCE):
        expected = chain(Chains(GgmlDevice(1), *rows, lane=lane))
        actual = chain(Chains(gpu.device, *rows, lane=lane))
        assert launched
        for got, wanted in zip(actual, expected, strict=True):
            errors = np.linalg.norm(got - wanted, axis=-1)
            assert (errors <= tolerance * np.linalg.norm(wanted, axis=-1)).all()

    return run


@pytest.mark.parametrize(
    ("tokens", "hidden", "rank", "formats", "streams", "top_k"),
    [
        (1, 192, 96, ("Q8_0", "Q8_0", "F32"), 4, 0),
        (3, 64, 32, ("BF16", "BF16", "BF16"), 4, 10),
        (5, 64, 32, ("F16", "F32", "Q8_0"), 2, 2),
    ],
)
def test_a_hyper_connection_of_a_few_tokens(
    compare, launched, tokens, hidden, rank, formats, streams, top_k
):
    compare(lambda x: x.hyper_connection(hidden, rank, formats, streams, top_k), tokens)
    assert "stream_mix.project_down" in launched


@pytest.mark.parametrize("formats", [("Q8_0", "Q8_0", "F32"), ("BF16", "F16", "Q8_0")])
def test_a_hyper_connection_in_tiles(compare, launched, formats):
    def chain(chains):
        return chains.hyper_connection(128, 64, formats, streams=2)

    compare(chain, 130, lane=Lane.LONG, tolerance=F16_TOLERANCE)
    assert "stream_mix_tiled.project_down" in launched


@pytest.mark.device
@pytest.mark.parametrize("fast_card", ["real"], indirect=True)
@pytest.mark.parametrize("matrices", ["Q8_0", "BF16"])
@pytest.mark.parametrize("tokens", [1, 4, 700])
def test_a_hyper_connection_of_the_published_size(compare, matrices, tokens):
    def chain(chains):
        return chains.hyper_connection(2560, 320, (matrices, matrices, "F32"), top_k=10)

    if tokens <= 4:
        compare(chain, tokens)
    else:
        compare(chain, tokens, lane=Lane.LONG, tolerance=F16_TOLERANCE)


def test_the_tail_of_a_moe(compare):
    compare(lambda chains: chains.moe_tail(hidden=288, top_k=3), 5)


@pytest.mark.parametrize(("lane", "rows"), [(Lane.DECODE, (1, 2, 8)), (Lane.LONG, (2, 35, 17))])
@pytest.mark.parametrize(("taps", "dilation", "has_silu"), [(4, 1, True), (4, 3, False)])
def test_a_convolution_with_its_state_and_its_drafts(compare, lane, rows, taps, dilation, has_silu):
    compare(lambda chains: chains.convolution(160, taps, dilation, has_silu), *rows, lane=lane)


@pytest.mark.parametrize(
    "heads", [(6, 2, 128, True, "sigmoid"), (4, 2, 64, False, "silu"), (4, 4, 16, True, "silu")]
)
def test_a_delta_net_with_its_state_and_its_drafts(compare, heads):
    compare(lambda chains: chains.delta_heads(*heads), 2, 1, 8)


@pytest.mark.device
@pytest.mark.parametrize("fast_card", ["real"], indirect=True)
def test_windows_of_every_shape_and_a_draft_layer_match_the_reference(gpu, checked, tmp_path):
    """The interpreter takes minutes for this."""
    model = family_model(tmp_path, "qwen4_exp", has_draft=True, hidden=64)
    stages = checked(gpu, model, spec=4)
    stages.speculate()
    stages.assert_matches_reference()
    checked(gpu, model, spec=3, draft="auto").assert_draft_layer_matches_reference()


@pytest.mark.parametrize(("family", "cached"), [("qwen4_exp", 0.6), ("qwen3_next", 1)])
def test_a_model_with_drafts_matches_the_reference(gpu, checked, models, launched, family, cached):
    stages = checked(gpu, models(family, hidden=64), cached=cached, spec=4)
    stages.logits((0, 0, prompt(5)), (1, 0, prompt(2, 1)))
    stages.logits((0, 5, [3, 4, 5]), (1, 2, [6]), drafts=True)
    stages.logits((0, 7, [8]))
    stages.assert_matches_reference()
    assert {"delta_rule.advance_heads", "convolution.convolve"} <= launched
