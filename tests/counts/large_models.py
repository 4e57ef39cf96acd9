"""Runs one engine on a full-size stand-in on the null device, and saves what it counted."""

import json
import os
import sys
from pathlib import Path

from bench.null_cuda.device import CARD_GIB as NULL_CARD_GIB
from bench.null_cuda.device import NullDevice, total
from bench.null_cuda.engines import (
    TWO_LINKS_GBPS,
    Evener,
    LlamaCpp,
    Rig,
    load_hollow_stage,
    open_card,
    quieten_logs,
)
from bench.null_cuda.scenarios import Conversation
from bench.offload.counts import DRIVER_GIB
from bench.offload.sizes import expert_bytes
from evener.checkpoint import read_shape
from evener.checkpoint.hf import Published
from evener.pipeline.stage_spec import StageSpec
from evener.planning.inventory import Device, Host, Inventory
from evener.planning.memory import GIB
from evener.planning.plan import PlanOptions, PlanRequest
from evener.presets import preset_settings
from planner_svc.planner import rank
from testbed.models.random_gguf import write_sparse_model
from worker_svc.backends.disk import Disk, Reading
from worker_svc.backends.ggml import executor, uploader

EXPERT_FORMATS = {"deepseek-v4.1-flash": "MXFP4", "glm-5.3-flash": "Q4_K"}
CARD_GIB = 24
# Taking this much of a null card leaves what a real one has beside its driver.
BALLAST_BYTES = int((NULL_CARD_GIB - CARD_GIB + DRIVER_GIB) * GIB)
RAM_GIB = 128
CONTEXT = 131_072  # a stage warms up at its end
# This is past every window, every indexer's budget, and DeepSeek's 16,384 candidates.
PROMPT_TOKENS = 17_408
COUNTED_TOKENS = 16


def write_stand_in(model, path):
    """Write the preset's model as a sparse file. Neither one's experts fit in the cards and RAM."""
    experts = {f"ffn_{part}_exps": EXPERT_FORMATS[model] for part in ("gate", "up", "down")}
    config = Published(preset_settings(model), model).config
    write_sparse_model(path, config, {"": "Q8_0"} | experts)


def planned(shape):
    """Return the plan for two RTX 3090s, on links of PCIe 4.0 x16 and x4."""
    cards = tuple(
        Device(f"gpu{index}", "RTX 3090", free_gib=CARD_GIB, h2d_gbps=gbps)
        for index, gbps in enumerate(TWO_LINKS_GBPS)
    )
    options = PlanOptions(slots=1, context=CONTEXT, use_all_devices=True, top=1)
    return rank(PlanRequest(Inventory((Host("rig", RAM_GIB, cards),)), shape, options)).plans[0]


class AsPlanned(Evener):
    def __init__(self, device, model, shape, plan):
        os.environ["GGML_CUDA_REGISTER_HOST"] = "1"  # as opening a real card does
        rig = Rig()
        self.chunk = plan.chunk
        self._shape = shape
        self._stages = []
        self._ballast = []
        for index, stage in enumerate(plan.stages):
            spec = StageSpec(
                pipeline_id="",
                model=str(model),
                quantize="none",
                first_layer=stage.first_layer,
                end_layer=stage.end_layer,
                slots=1,
                context=CONTEXT,
                kv="f16",
                next_worker="",
                overtake_share=0,
                chunk=plan.chunk,
                cache_bytes=stage.cache_bytes,
                ram_bytes=stage.ram_bytes,
                pcie_frac=rig.pcie_frac,
            )
            card = open_card(device, index, rig, None)
            self._ballast.append(card.device.allocate(BALLAST_BYTES))
            self._stages.append(load_hollow_stage(spec, card, stage.link_gbps))

    def cache_bytes(self):
        """Return the size of the experts that each card caches while it decodes."""
        return [
            sum(pool.plan.slots * self._shape.layers[-1].expert_bytes for pool in pools)
            for pools in (set(x.backend.experts.cache.pool_of.values()) for x in self._stages)
        ]


def main(library, engine_name, model, output):
    quieten_logs()
    fallbacks = []
    executor._warn_once = lambda *operation: fallbacks.append(operation)
    Disk.start = lambda *_: Reading([])  # it would only copy hundreds of gigabytes of zeros
    # The device really copies small pieces, which a link that seems slow would otherwise get.
    uploader._MIN_PIECE_BYTES = uploader._BOUNCE_BYTES
    shape = read_shape(model, "none")
    plan = planned(shape)
    device = NullDevice(Path(library))
    device.route(shape.top_k)
    with device.following_thread_pools():
        if engine_name == "evener":
            engine = AsPlanned(device, model, shape, plan)
        else:  # On one card with a cache as large, llama.cpp too runs every layer's experts there.
            share = sum(stage.cache_bytes for stage in plan.stages) / expert_bytes(shape)
            engine = LlamaCpp(device, Path(model), shape, Rig(share, CONTEXT))
        conversation = Conversation(device, engine, shape)
        conversation.read(PROMPT_TOKENS)
        conversation.decode(COUNTED_TOKENS)
        counted = total(conversation.decode(COUNTED_TOKENS))
    results = {
        "kernels": counted.figures["kernels"] / COUNTED_TOKENS,
        "peak_bytes": device.peak_bytes(),
        "cache_bytes": engine.cache_bytes() if engine_name == "evener" else None,
        "fallbacks": fallbacks,
        "faults": device.faults,
    }
    Path(output).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # the engines' threads and the library's destructors would race to end
