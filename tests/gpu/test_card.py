"""What only a real card can show: its link, its allocator, and workers that share it."""

import numpy as np
import pytest
import torch

from bench.stages import describe, driving
from evener.errors import NoRoomError
from evener.planning.inventory import Device
from evener.planning.memory import GIB, stage_memory
from tests.support.servers import services
from tests.worker_svc.stages import (
    Stages,
    expert_bytes,
    finish,
    prompt,
    small_model,
    spec_for,
    step_of,
)
from worker_svc.devices.cuda import CudaCard
from worker_svc.devices.link import Urgency
from worker_svc.experts import offload
from worker_svc.hardware import CARD_RUNTIME_BYTES, Nvidia

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("real_card")]
WORKER = "worker", "--device", "cuda:0", "--threads", 2


def test_the_link_carries_parts_larger_than_its_pinned_buffers():
    card, rng = CudaCard(), np.random.default_rng(0)
    parts = [rng.integers(0, 256, size, np.uint8) for size in (9_000_001, 5, 12_000_000)]
    targets = torch.zeros(6, sum(map(len, parts)), dtype=torch.uint8, device=card.memory)
    sent = [card.link.send(target, parts, card.mark(), Urgency.MISS) for target in targets]
    assert all(each.result().busy_ms > 0 for each in sent)
    assert (targets.cpu().numpy() == np.concatenate(parts)).all()


def test_a_replayed_step_with_every_expert_cached_never_synchronises(tmp_path):
    stages = Stages.on(Nvidia(2, Device("gpu0"), None), small_model(tmp_path))
    stages.logits((0, 0, [1]))
    (stage,) = stages.stages
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            assert finish(stage.run(step_of((0, 1, [2])), None)).is_cuda
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_peak_memory_stays_within_the_plan(tmp_path, monkeypatch):
    # With the least rings, nearly all of the runtime allowance is left out of the comparison.
    monkeypatch.setattr(offload, "PREFETCH_RING_BYTES", 0)
    monkeypatch.setattr(offload, "MISS_RING_BYTES", 0)
    sizes = {"hidden": 2048, "feed_forward": 512, "experts": 256, "top_k": 8, "heads": 16}
    model, limits = small_model(tmp_path, {"": "Q4_K"}, **sizes), {"context": 2048, "kv": "f16"}
    plan = stage_memory(model.shape, range(3), slots=3, chunk=3, **limits)
    planned = plan.dense_bytes + plan.kv_bytes + plan.buffer_bytes + expert_bytes(model) // 2
    hardware = Nvidia(2, Device("gpu0"), (planned + CARD_RUNTIME_BYTES) / GIB)
    hardware.card.release()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stages = Stages.on(hardware, model, cached=0.5, chunk=1024, **limits)
    for position in (0, 1024):
        stages.logits((1, position, prompt(1024)))
    stages.converse()
    assert 0.9 * planned < torch.cuda.max_memory_allocated() - before < planned + 2**25


async def test_two_workers_on_one_card_choose_the_reference_tokens(tmp_path):
    model = small_model(tmp_path)
    specs = [spec_for(model, 0, 1, 0.5), spec_for(model, 1, 3, 0.5, pcie_frac=0.5)]
    reference, position, tokens = Stages.reference(model), 0, prompt(40)
    with services(WORKER, WORKER) as workers:
        (device,) = (await describe(workers[0])).devices
        assert device.uuid and device.h2d_gbps and device.prompt_gflops and device.decode_gbps
        async with driving(workers, specs) as driver:
            for _ in range(12):
                report = (await driver.step(0, position, tokens))[-1]
                expected = int(reference.logits((0, position, tokens))[-1].argmax())
                assert report.sampled[0].token == expected
                assert report.compute_ms > report.link_wait_ms + report.handoff_ms > 0
                position, tokens = position + len(tokens), [expected]


async def test_running_out_of_memory_is_explained_and_the_worker_serves_again(tmp_path):
    model = small_model(tmp_path, hidden=1024, top_k=8)
    specs = [spec_for(model, context=16384, chunk=16384)]
    with services(WORKER) as workers:
        async with driving(workers, specs) as driver:
            size = (
                torch.cuda.mem_get_info()[0] - 2**28
            )  # the chunk's buffers need twice what is left
            intruder = torch.empty(size, dtype=torch.uint8, device="cuda")
            with pytest.raises(NoRoomError, match="ran out of memory for layers 0-2"):
                await driver.step(0, 0, prompt(16384))
        del intruder
        torch.cuda.empty_cache()
        async with driving(workers, specs) as driver:
            assert (await driver.step(0, 0, prompt(16384)))[0].sampled
