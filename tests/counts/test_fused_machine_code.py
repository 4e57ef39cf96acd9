"""Each fused kernel compiles with no card, at Qwen3.8-Flash-Next's sizes, and fits the card."""

import re
import subprocess

import pytest
import triton

from evener.pipeline.step import Lane
from evener.planning.fast_paths import FUSED_KERNELS, FUSED_PREFILL
from testbed.chains import Chains
from worker_svc.backends.ggml.device import GgmlDevice
from worker_svc.backends.ggml.kernels import (
    block_output,
    convolution,
    delta_rule,
    stream_mix,
    stream_mix_tiled,
)
from worker_svc.backends.ggml.kernels.cuda import compile_variant

pytestmark = pytest.mark.counts

MAX_SHARED_BYTES = 48 * 1024  # what a launch gets without asking


class Recorder:
    def __init__(self):
        self.variants = set()

    def load(self, variant):
        self.variants.add(variant)
        return lambda *_: None


@pytest.fixture(scope="module")
def variants():
    device = GgmlDevice(1, kernels=Recorder(), features=frozenset({FUSED_KERNELS, FUSED_PREFILL}))
    for matrices in "Q8_0", "BF16":
        formats = matrices, matrices, "F32"
        Chains(device, 1).hyper_connection(2560, 320, formats, top_k=10)
        Chains(device, 4).hyper_connection(2560, 320, formats)
        Chains(device, 128, lane=Lane.LONG).hyper_connection(2560, 320, formats)
    Chains(device, 1, 4).convolution(10240, 4, has_silu=True)
    Chains(device, 1, 4).delta_heads(48, 16, 128, True, "sigmoid")
    return device.kernels.variants


def spilled_bytes(compiled, folder):
    if "amdgcn" in compiled.asm:
        return int(re.search(r"private_segment_fixed_size: (\d+)", compiled.asm["amdgcn"])[1])
    (folder / "kernel.cubin").write_bytes(compiled.kernel)
    command = triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])


def test_no_kernel_is_left_out(variants):
    modules = block_output, convolution, delta_rule, stream_mix, stream_mix_tiled
    kernels = {
        each.fn
        for module in modules
        for name, each in vars(module).items()
        if isinstance(each, triton.JITFunction)
        if each.fn.__module__ == module.__name__ and not name.startswith("_")
    }
    assert {variant.kernel.fn for variant in variants} == kernels


@pytest.mark.parametrize("arch", [75, 86, 120, "gfx1100"])
def test_each_kernel_compiles_and_spills_no_register(variants, arch, tmp_path):
    spilling = set()
    for variant in variants:
        compiled = compile_variant(variant, "hip" if arch == "gfx1100" else "cuda", arch)
        assert compiled.metadata.shared <= MAX_SHARED_BYTES, variant
        if spilled_bytes(compiled, tmp_path):
            spilling.add((variant.kernel.fn.__module__, variant.kernel.fn.__name__))
    # Triton does not use Turing's matrix units, so the self-test judges a prefill's kernels apart.
    products = {(stream_mix_tiled.__name__, x) for x in ("project_down", "project_up_and_mix")}
    assert spilling <= (products if arch == 75 else set())
