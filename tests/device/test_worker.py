"""Worker processes on the card: the probe, a pipeline, and running out of memory."""

import subprocess
import sys

import pytest
import structlog

from evener.errors import EvenerError, NoRoomError
from testbed.driver import describe, driving
from testbed.servers import services
from testbed.stages import Stages, prompt, spec_for
from worker_svc import loader
from worker_svc.backends.ggml import executor
from worker_svc.backends.interface import OutOfMemoryError
from worker_svc.hardware.devices import Cpu
from worker_svc.probe import self_test


def worker(card):
    return "worker", "--device", card.name, "--threads", 1, "--memory-gib", 1.25


async def test_a_probed_card_and_a_cpu_stage_choose_the_reference_tokens(card, models):
    model = models("qwen3_5_moe", top_k=8)  # every expert, so that rounding cannot change which
    specs = [spec_for(model, 0, 2, 0.6, pcie_frac=0.5), spec_for(model, 2, 3)]
    reference, position, tokens = Stages.reference(model), 0, prompt(40)
    with services(worker(card), ("worker", "--threads", 1)) as workers:
        served = {"model": specs[0].model, "quantize": "none", "kv": specs[0].kv}
        (device,) = (await describe(workers[0], **served)).devices
        assert device.kind == "gpu" and 0 < device.free_gib <= 1.25
        assert device.h2d_gbps and device.prompt_gflops and device.decode_gbps
        async with driving(workers, specs) as driver:
            for _ in range(8):
                first, last = await driver.step(0, position, tokens)
                expected = reference.logits((0, position, tokens))[-1]
                assert expected[last.sampled[0].token] > expected.max() - 0.05
                assert first.compute_ms > first.link_wait_ms + first.handoff_ms > 0
                assert 0 <= first.expert_hits <= first.expert_lookups == 2 * 8 * len(tokens)
                position, tokens = position + len(tokens), [int(expected.argmax())]


def test_a_refused_allocation_is_explained_and_the_card_serves_again(
    card, checked, models, monkeypatch
):
    """The budget would refuse this context first, so it is taken out of the way."""
    model = models("granitemoe")
    with monkeypatch.context() as patch, pytest.raises(OutOfMemoryError) as refusal:
        patch.setattr(loader.card, "_expert_budget", lambda *_: None)
        Stages(card.gpu, model, slots=1, context=2**42)
    error = loader.no_room(spec_for(model), refusal.value)
    assert isinstance(error, NoRoomError) and "MiB were refused" in str(error)
    stages = checked(card.gpu, model)
    stages.converse()
    stages.assert_matches_reference()


@pytest.mark.device
def test_an_operation_that_the_card_lacks_is_reported_and_runs_on_the_cpu(
    real_card, checked, models
):
    model = models("qwen4_exp", index_dim=64)  # no card has an indexer of this width
    executor._warn_once.cache_clear()
    with structlog.testing.capture_logs() as logs:
        stages = checked(real_card.gpu, model)
        stages.converse()
    assert [entry["operation"] for entry in logs] == ["LIGHTNING_INDEXER"]
    stages.assert_matches_reference()


@pytest.mark.device
@pytest.mark.parametrize("status", [0, 3])
def test_a_process_that_opened_the_card_ends_with_its_own_status(real_card, status):
    program = (
        "from worker_svc.hardware.devices import DeviceChoice, open_hardware\n"
        f"card = open_hardware(DeviceChoice({real_card.name!r}), threads=1)\n"
        f"raise SystemExit({status})"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == status


def test_the_self_test_passes_and_notices_a_wrong_card(card, monkeypatch):
    monkeypatch.setattr(self_test, "open_hardware", lambda *_, **__: card.gpu)
    self_test.self_test(card.name)

    def logits(spec, hardware, right=self_test._logits):
        result = right(spec, hardware)
        result[-3] *= isinstance(hardware, Cpu)  # the prompt's last token
        return result

    monkeypatch.setattr(self_test, "_logits", logits)
    with pytest.raises(EvenerError, match="differ from the CPU's by"):
        self_test.self_test(card.name)
