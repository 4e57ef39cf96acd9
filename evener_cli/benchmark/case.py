"""Export results in the format of the published sweeps, with nothing that names their owner."""

import dataclasses
import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from evener import __version__
from evener.checkpoint.formats import Quantize
from evener.checkpoint.gguf_file import TensorInfo, read_header
from evener.checkpoint.hf import Folder
from evener.checkpoint.locate import locate
from evener.models.roles import is_expert
from evener.planning.inventory import Device, Inventory, inventory_json
from evener.planning.memory import GIB
from evener.planning.model_shape import ModelShape
from evener.planning.plan import Plan
from evener.presets import matching_preset
from evener_cli.benchmark.trials import Results, Speeds
from planner_svc.constants import FITTED
from planner_svc.hardware.catalog import find_card

FORMAT_VERSION = 1


def field_case(results: Results, model: str, quantize: Quantize) -> dict[str, Any]:
    """Return a benchmark's results as anonymous JSON data, in the format of the published cases.

    Each of its `arms` is one placement that was timed. `depths` has the served placement's speeds
    at each prompt length.
    """
    request = results.request
    ranking = results.ranking
    inventory = _anonymous(request.inventory)
    name = matching_preset(request.shape) or _describe_model(model, quantize)
    (served, by_depth), *_ = results.timed
    return {
        "version": FORMAT_VERSION,
        "id": f"{len(inventory.devices)}x-{name.replace(':', '-').lower()}",
        "source": f"evener bench, version {__version__}",
        "note": (
            "sm_count and clock_ghz are nominal; for a card that is not in the catalog, they are "
            "the equivalent of its measured rate."
        ),
        "engine": "evener",
        "ranks": "decode" if ranking.objective == "decode" else "prompt",
        "model": name,
        "model_sizes": _sizes(request.shape),
        "context": ranking.context,
        "slots": ranking.slots,
        "kv": request.options.kv,
        "kv_resident": ranking.kv_resident or None,
        "chunk": request.options.chunk,
        "spec": ranking.spec,
        "prompt_tokens": ranking.prompt_tokens,
        "output_tokens": served.options.output_tokens,
        "calibrated": bool(ranking.calibrated),
        "inventory": inventory_json(inventory),
        "arms": [
            {
                "devices": plan.devices,
                "split": plan.split,
                "chunk": plan.chunk,
                "labels": trial.labels,
                **_rates(plan, speeds),
            }
            for trial, plan, speeds in results.at_typical_depth()
        ],
        "depths": [
            {"prompt_tokens": depth, **_rates(served.predicted[depth], speeds)}
            for depth, speeds in by_depth.items()
        ],
    }


def _rates(predicted: Plan, measured: Speeds) -> dict[str, float]:
    return {
        "prompt_tps": round(measured.prompt_tps, 2),
        "decode_tps": round(measured.decode_tps, 2),
        "predicted_prompt_tps": round(predicted.prompt_tps, 2),
        "predicted_decode_tps": round(predicted.decode_tps, 2),
    }


def _anonymous(inventory: Inventory) -> Inventory:
    """Return the inventory without host names, cards' UUIDs, or notes, which may hold paths."""
    hosts = (
        dataclasses.replace(host, name=f"host{at}", devices=tuple(map(_card, host.devices)))
        for at, host in enumerate(inventory.hosts)
    )
    return Inventory(tuple(hosts))


def _card(device: Device) -> Device:
    """Return a device without its UUID, and a card with its SM count and clock filled in.

    They come from the catalog. For an unlisted card they are made up to match its measured rate.
    """
    device = dataclasses.replace(device, uuid=None)
    if device.kind == "cpu" or (device.sm_count and device.clock_ghz):
        return device
    if listed := find_card(device.name):
        return dataclasses.replace(device, sm_count=listed.sm_count, clock_ghz=listed.clock_ghz)
    sm_ghz = (device.prompt_gflops or 0) / FITTED.gflops_per_sm_ghz
    count = max(1, round(sm_ghz / 2))  # as if the clock were about 2 GHz
    return dataclasses.replace(device, sm_count=count, clock_ghz=max(0.1, round(sm_ghz / count, 2)))


def _describe_model(model: str, quantize: Quantize) -> str:
    """Name a model by its contents, as granitemoe-1.3b:Q4_K, since a file's name may be private."""
    tensors: Mapping[str, TensorInfo]
    if (path := locate(model, weights=False)).is_file():
        header = read_header(path)
        architecture = header.metadata["general.architecture"]
        tensors = header.tensors
    else:
        folder = Folder(path, model)
        architecture = folder.config.architecture
        tensors = folder.tensors(quantize)
    routed = [tensor for name, tensor in tensors.items() if is_expert(name)]
    formats = Counter[str]()
    for tensor in routed or tensors.values():
        formats[tensor.format.name] += math.prod(tensor.shape)
    billions = sum(math.prod(tensor.shape) for tensor in tensors.values()) / 1e9
    return f"{architecture}-{billions:.1f}b:{formats.most_common(1)[0][0]}"


def _sizes(shape: ModelShape) -> dict[str, float]:
    return {
        "layers": len(shape.layers),
        "hidden": shape.hidden,
        "experts": max(layer.experts for layer in shape.layers),
        "top_k": shape.top_k,
        "dense_gib": round(sum(layer.dense_bytes for layer in shape.layers) / GIB, 3),
        "expert_gib": round(sum(x.experts * x.expert_bytes for x in shape.layers) / GIB, 3),
    }
