"""What graphs ask of ggml's allocator, beside what the plan charges."""

import gc
import weakref
from functools import partial
from itertools import chain

import numpy as np
import pytest

from evener.checkpoint import open_checkpoint
from evener.checkpoint.convert import write_gguf
from evener.ggml import lib
from evener.models import config_for
from evener.pipeline.step import Lane, Row, Sampling, Step
from evener.planning import memory
from evener.planning.memory import GIB, kv_capacity, stage_memory
from evener.planning.prefill_layout import max_unstaged_tokens
from testbed import cuda_rules
from testbed.models.random_gguf import FAMILY_CONFIGS, WIDE, WIDE_FORMATS
from testbed.stages import Stages, expert_bytes, family_model, finish, prompt
from worker_svc.backends.batch import Batch
from worker_svc.backends.disk import Disk
from worker_svc.backends.ggml import tensor
from worker_svc.backends.ggml.executor import Executor
from worker_svc.backends.ggml.experts import ram
from worker_svc.backends.ggml.tensor import floats
from worker_svc.hardware.devices import Cpu, Gpu
from worker_svc.probe.random_model import tensor_table

FLASH_NEXT = WIDE.model_copy(
    update={"layers": 48, "vocabulary": 248_320, "index_groups": (0, 0, 0, 4) * 12}
)
_LARGE = {"layers": 4, "vocabulary": 1024, "trained_context": 131_072, "head_dim": 128}
_ROUTED = {"experts": 128, "top_k": 8, "heads": 32, "kv_heads": 4, "hidden": 2048}
_COMPRESSED = {"heads": 64, "query_rank": 1024, "output_groups": 8, "output_rank": 1024}
_COMPRESSED |= {"window": 128, "index_top_k": 512, "top_k": 6}
# Published models' widths.
REAL_SHAPES = {
    "Llama 3 8B": config_for(
        architecture="llama", hidden=4096, feed_forward=14336, heads=32, kv_heads=8, **_LARGE
    ),
    "Mixtral": config_for(
        architecture="llama",
        hidden=4096,
        feed_forward=14336,
        heads=32,
        kv_heads=8,
        experts=8,
        top_k=2,
        **_LARGE,
    ),
    "Qwen3 30B": config_for(architecture="qwen3moe", expert_width=768, **_LARGE | _ROUTED),
    "Qwen3-Next": config_for(
        architecture="qwen3next",
        expert_width=512,
        shared_width=512,
        delta_taps=4,
        delta_key_heads=16,
        delta_key_dim=128,
        delta_heads=32,
        delta_inner=4096,
        **_LARGE
        | _ROUTED
        | {"experts": 512, "top_k": 10, "heads": 16, "kv_heads": 2, "head_dim": 256},
    ),
    "gpt-oss": FAMILY_CONFIGS["gpt_oss"].model_copy(
        update={"hidden": 2880, "expert_width": 2880, "heads": 64, "kv_heads": 8, "window": 128}
        | {"experts": 128, "top_k": 4, "layers": 3}
    ),
    "DeepSeek V3": FAMILY_CONFIGS["deepseek_v3"].model_copy(
        update={"hidden": 7168, "feed_forward": 18432, "heads": 128, "query_rank": 1536}
        | {"expanded_key_dim": 192, "expanded_value_dim": 128, "layers": 3, "top_k": 8}
        | {"experts": 256, "expert_width": 2048, "shared_experts": 1}
    ),
    "DeepSeek V4": FAMILY_CONFIGS["deepseek_v4"].model_copy(
        update=_COMPRESSED | {"hidden": 4096, "experts": 16, "expert_width": 2048}
    ),
    "DeepSeek V4.1": FAMILY_CONFIGS["deepseek_v41"].model_copy(
        update=_COMPRESSED
        | {"hidden": 5120, "experts": 16, "expert_width": 2304, "engram_width": 1024}
        | {"candidate_blocks": 2048, "candidate_block": 8}
    ),
    "Gemma 4 26B": FAMILY_CONFIGS["gemma4"].model_copy(
        update={"hidden": 2816, "feed_forward": 2112, "heads": 16, "kv_heads": 2, "window": 1024}
        | {"window_kv_heads": 8, "window_head_dim": 256, "window_rotary_dim": 256}
        | {"experts": 128, "top_k": 8, "expert_width": 704, "fused_gate_up": True}
    ),
}


def hollow(folder, config, formats):
    """A model whose weights are a hole in its file."""
    path, table = folder / "hollow.gguf", tensor_table(config, formats)
    write_gguf(path, config, [(info, []) for info in table], {})
    with path.open("ab") as file:
        file.truncate(file.tell() + sum(info.nbytes + 32 for info in table))
    return open_checkpoint(str(path), "none")


@pytest.fixture(autouse=True)
def holes_stay_unread(monkeypatch):
    """A hollow model's experts then take no RAM."""

    def start(disk, reads, original=Disk.start):
        return original(disk, (x for x in reads if x.file.path.name != "hollow.gguf"))

    monkeypatch.setattr(Disk, "start", start)
    monkeypatch.setattr(ram, "MIN_BACKGROUND_BYTES", float("inf"))


def batch_of(lane, context, *counts):
    """Rows that end their slots."""
    rows = tuple(Row(slot, context - n, [0] * n, Sampling()) for slot, n in enumerate(counts))
    return Batch(Step(0, lane, rows), [kv_capacity(context)] * len(rows), None)


def scratch_bytes(runner, batch, layers):
    """Return what these layers' program needs, without running it."""
    backend = runner.backend
    executor = Executor(backend.workspace.device)
    layout = floats(*runner.model.residual_shape(batch.tokens))
    (residual,) = executor.device.allocate_tensors([layout])
    step = backend.experts.step(batch)
    record = partial(backend.record, batch, layers, residual, step.__enter__())
    list(executor.record_ahead(record, key=None))
    step.__exit__(GeneratorExit, None, None)
    return executor.nbytes


def workspace_bytes(runner, batch):
    """Return what the largest layer's program needs."""
    return max(scratch_bytes(runner, batch, range(at, at + 1)) for at in runner.model.layers)


def runtime_bytes(model, slots):
    """Return what the plan counts as a card's runtime, given no fetch buffer and no driver."""
    shape = model.shape
    short_tokens = max_unstaged_tokens(model.config.experts, shape.top_k)
    operands = memory.routed_bytes(shape, short_tokens)
    batch = 4 * short_tokens * shape.top_k * (2 * shape.hidden + 3 * shape.feed_forward_width)
    decode = memory.buffer_bytes(shape, slots, 256, "f32")
    workspace = memory.card_workspace_bytes(shape, len(shape.layers), slots)
    # The CPU's share of the misses has operands and scratch of the same sizes, which are seen too.
    return workspace + 2 * (operands + batch) + decode


@pytest.fixture
def live_bytes(monkeypatch):
    """Return the size of all ggml buffers but the host's weights, as a list: now, and at most."""
    buffers = weakref.WeakSet()
    totals = [0, 0]

    def counted(buffer, pointer, data=None, original=tensor.Buffer.__init__):
        original(buffer, pointer, data)
        if data is None or data.flags.writeable:
            buffers.add(buffer)
        totals[0] = sum(x.nbytes for x in buffers)
        totals[1] = max(totals)

    monkeypatch.setattr(tensor.Buffer, "__init__", counted)
    return totals


@pytest.mark.parametrize("kv", ["f16", "int8"])
def test_the_real_flash_next_at_400_000_tokens_fits_its_plan_and_cudas_rules(
    tmp_path, monkeypatch, kv
):
    cuda_rules.enforce(monkeypatch)
    model, sizes = (
        hollow(tmp_path, FLASH_NEXT, WIDE_FORMATS),
        {"slots": 2, "context": 400_000, "spec": 4},
    )
    card = Gpu.emulated(1, 64, 100)
    (runner,) = Stages(card, model, link_gbps=100, cached=0.002, chunk=8192, kv=kv, **sizes).stages
    plan, decoding = (
        stage_memory(model.shape, range(48), chunk=n, kv=kv, **sizes) for n in (8192, 6)
    )

    caches = runner.backend.caches.values()
    held = sum(x.layout.nbytes for c in caches for x in chain(c.tensors, *c.pending_updates))
    assert 0.99 * plan.kv_bytes < held <= plan.kv_bytes
    for tile in 2048, 8192:
        planned = memory.workspace_bytes(model.shape, tile, kv_capacity(400_000), kv)
        needed = workspace_bytes(runner, batch_of(Lane.LONG, 400_000, tile))
        assert needed <= planned
    chunk_bytes = memory.buffer_bytes(model.shape, 8192, kv_capacity(400_000), kv, tile=8192)
    assert planned - needed < 0.4 * chunk_bytes
    decode = scratch_bytes(runner, batch_of(Lane.DECODE, 400_000, 5, 1), range(48))
    assert decode <= decoding.buffer_bytes + memory.card_workspace_bytes(model.shape, 48, 2, 4)


@pytest.mark.parametrize("hardware", [Cpu(1), Gpu.emulated(1, 12, 100)], ids=["cpu", "card"])
@pytest.mark.parametrize(("chunk", "context"), [(128, 131_072), (2048, 4096)])
@pytest.mark.parametrize("name", REAL_SHAPES)
def test_a_chunk_of_each_kind_of_model_fits_its_plan(tmp_path, hardware, name, chunk, context):
    model = hollow(tmp_path, REAL_SHAPES[name], {"": "Q8_0"})
    (runner,) = Stages(
        hardware, model, cached=0, slots=1, chunk=chunk, context=context, kv="f16"
    ).stages
    planned = memory.workspace_bytes(model.shape, chunk, context, "f16")
    plan = stage_memory(
        model.shape, runner.model.layers, slots=1, chunk=chunk, context=context, kv="f16"
    )
    assert sum(x.tensors[0].layout.nbytes for x in runner.backend.caches.values()) == plan.kv_bytes
    assert 0.3 * planned < workspace_bytes(runner, batch_of(Lane.LONG, context, chunk)) <= planned


@pytest.mark.parametrize("name", REAL_SHAPES)
def test_a_chunk_with_every_expert_on_the_card_fits_its_plan(tmp_path, monkeypatch, name):
    monkeypatch.setattr(lib, "backend_tensor_set", lambda *_: None)  # so no page is touched
    model = hollow(tmp_path, REAL_SHAPES[name], {"": "Q8_0"})
    sizes = {"slots": 1, "chunk": 2048, "context": 4096, "kv": "f16"}
    (runner,) = Stages(Gpu.emulated(1, 512, 100), model, **sizes).stages
    planned = memory.workspace_bytes(model.shape, 2048, 4096, "f16")
    assert workspace_bytes(runner, batch_of(Lane.LONG, 4096, 2048)) <= planned


def test_the_workspace_for_a_context_holds_the_mask_of_any_shorter_one(tmp_path):
    model = hollow(tmp_path, REAL_SHAPES["Qwen3 30B"], {"": "Q8_0"})
    sizes = {"slots": 1, "chunk": 512, "context": 140_000, "kv": "f16"}
    (runner,) = Stages(Gpu.emulated(1, 12, 100), model, cached=0, **sizes).stages
    planned = memory.workspace_bytes(model.shape, 512, kv_capacity(140_000), "f16")
    assert workspace_bytes(runner, batch_of(Lane.LONG, 131_072, 512)) <= planned


def test_a_cards_peak_memory_stays_within_the_plan_while_it_lends(
    tmp_path, monkeypatch, live_bytes
):
    monkeypatch.setattr(memory, "FETCH_BUFFER_BYTES", 0)
    model = family_model(tmp_path, "granitemoe", layers=12, experts=64, top_k=4)
    plan = stage_memory(model.shape, range(12), slots=3, context=256, chunk=3, kv="f32")
    planned = plan.kv_bytes + plan.buffer_bytes + expert_bytes(model) // 2
    card = Gpu.emulated(1, (planned + plan.dense_bytes) / GIB, 100)  # dense weights stay mapped
    stages = Stages(card, model, cached=0.5, chunk=200, pcie_frac=0.5)
    for _ in range(2):
        stages.logits((0, 0, prompt(200)))
        assert stages.experts.cache.is_lending
        stages.converse()
    runtime = runtime_bytes(model, slots=3)
    assert 0.95 * planned < live_bytes[1] <= planned + runtime < 1.1 * planned


def test_with_keys_and_values_on_the_host_a_card_holds_ten_windows_within_its_plan(
    tmp_path, monkeypatch, live_bytes
):
    monkeypatch.setattr(memory, "FETCH_BUFFER_BYTES", 0)
    model = family_model(tmp_path, "qwen4_exp", layers=4, index_groups=(4,) * 4, attention_every=1)
    sizes = {"slots": 1, "context": 5120, "chunk": 128, "kv": "f32", "kv_resident": 512}
    plan = stage_memory(model.shape, range(4), **sizes)
    whole = stage_memory(model.shape, range(4), **sizes | {"kv_resident": 0})
    card = Gpu.emulated(1, 1, 100)
    stages = Stages(card, model, **sizes)
    resident = stages.stages[0].backend.caches.resident.values()
    on_host = sum(x.tensors[0].layout.nbytes for each in resident for x in each.caches.values())
    stages.logits((0, 0, prompt(8)))
    for lane, position, count in (Lane.LONG, 4980, 128), (Lane.DECODE, 5108, 1):
        step = Step(0, lane, (Row(0, position, [0] * count),))
        batch = Batch(step, [5120], lambda row, n: np.zeros((len(row.tokens), n + 1), np.int64))
        finish(stages.stages[0].backend.forward(batch, None))
    assert on_host == 4 * 5120 * 1024 and whole.kv_bytes - plan.kv_bytes == 0.9 * on_host
    decode = memory.buffer_bytes(model.shape, 1, 5120, "f32")
    planned = plan.kv_bytes + plan.expert_bytes + plan.buffer_bytes + decode
    assert live_bytes[1] - on_host <= planned + runtime_bytes(model, slots=1)


@pytest.mark.parametrize("hardware", [Cpu(1), Gpu.emulated(1, 1, 100)], ids=["cpu", "card"])
def test_a_released_stage_gives_back_all_its_memory(tmp_path, hardware, live_bytes):
    def load_and_run():
        stages = Stages(hardware, family_model(tmp_path, "qwen4_exp"), cached=0.5, pcie_frac=0.5)
        stages.converse()
        stages.stages[0].backend.close()

    load_and_run()
    gc.collect()
    hardware.device.allocate(1)
    assert live_bytes[0] < 10_000 < live_bytes[1] / 100  # all that stays is a few constants
