"""The trial that decides whether a card uses a fast path."""

import time

import pytest

from evener.planning.fast_paths import FAST_PATHS, FUSED_KERNELS, FUSED_PREFILL, ONE_GRAPH
from testbed.interpreter import interpreting_gpu
from worker_svc.backends.ggml.kernels import chains, launch
from worker_svc.probe.path_trial import MODEL, Trial

NARROW = {
    "layers": 2,
    "attention_every": 2,
    "index_groups": (0, 4),
    "hidden": 64,
    "stream_rank": 32,
    "expert_width": 32,
    "shared_width": 32,
    "delta_key_heads": 1,
    "delta_heads": 2,
    "delta_inner": 256,
}
BRIEF = Trial(MODEL.model_copy(update=NARROW), chunk=2, chunks=1, decode_steps=1)


@pytest.fixture
def plain_takes_an_hour(monkeypatch):
    """Return a plain card, whose graphs each move the clock on."""

    def slow_launch(graph, owner):
        hours.append(1)
        original(graph, owner)

    gpu = interpreting_gpu()
    hours = []
    original = gpu.device.launch
    monkeypatch.setattr(gpu.device, "launch", slow_launch)
    monkeypatch.setattr(time, "perf_counter", lambda: time.monotonic() + 3600 * len(hours))
    return gpu


def test_a_path_is_used_only_if_it_is_faster(plain_takes_an_hour):
    fused = interpreting_gpu(FUSED_KERNELS)
    assert BRIEF.run(FUSED_KERNELS, plain_takes_an_hour, fused).is_used
    verdict = BRIEF.run(FUSED_KERNELS, interpreting_gpu(), plain_takes_an_hour)
    assert not verdict.is_used and "of the time" in verdict.reason


@pytest.mark.parametrize("injection", [1.0, float("nan")])
def test_a_wrong_path_is_not_used(plain_takes_an_hour, monkeypatch, injection):
    monkeypatch.setattr(chains, "MAX_INJECTION", injection)
    verdict = BRIEF.run(FUSED_KERNELS, plain_takes_an_hour, interpreting_gpu(FUSED_KERNELS))
    assert not verdict.is_used and "logits" in verdict.reason


@pytest.mark.parametrize(("path", "kernel"), [(ONE_GRAPH, "collect"), (FUSED_PREFILL, "convolve")])
def test_the_other_paths_run_in_their_trials(path, kernel):
    gpu = interpreting_gpu(path)
    assert "of the time" in BRIEF.run(path, interpreting_gpu(), gpu).reason
    assert kernel in {variant.kernel.__name__ for variant in gpu.device.kernels.variants}


@pytest.mark.device
@pytest.mark.parametrize("fast_card", ["real"], indirect=True)
@pytest.mark.parametrize("path", FAST_PATHS)
def test_each_path_runs_in_its_trial_and_is_right(fast_card, path, monkeypatch):
    def run(node, stream, original=launch.KernelNode.run):
        launches.append(node)
        original(node, stream)

    launches = []
    monkeypatch.setattr(launch.KernelNode, "run", run)
    verdict = Trial(MODEL).run(path, fast_card(), fast_card(path))
    print(path, verdict)
    assert launches and "of the time" in verdict.reason
