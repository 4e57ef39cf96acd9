"""Tests and benchmarks plan for these machines and models."""

import dataclasses
import random
from typing import Any

from evener.planning.inventory import Device, Host, Inventory
from evener.planning.model_shape import LayerShape, ModelShape
from evener.planning.plan import Plan, PlanOptions, PlanRequest, Ranking
from evener.presets import preset_shape
from planner_svc.planner import rank

_CARD_GIB = {
    "RTX 4090": 24,
    "RTX 3090": 24,
    "RTX 5080": 16,
    "RTX 4060 Ti": 16,
    "RTX 3060": 12,
    "RTX 2080 Ti": 11,
    "Tesla P40": 24,
    "Tesla V100": 32,
    "RTX 5090": 32,
    "RTX 3080": 10,
}


def _preset(name: str) -> ModelShape:
    shape = preset_shape(name)
    assert shape
    return shape


BIG = _preset("qwen3.8-flash-next:UD-Q4_K_XL")
GRANITE = ModelShape(
    name="granite",
    layers=(LayerShape(2_200_000, 0.76e9 / 24, 32, 950_000, 1024),) * 24,
    hidden=1024,
    vocabulary=49_155,
    trained_context=131_072,
    embedding_bytes=41_000_000,
    head_bytes=41_000_000,
    query_width=1024,
    feed_forward_width=512,
    top_k=8,
    tied_head=True,
)


def rig(*cards: dict[str, Any], **host: Any) -> Inventory:
    """Return an inventory of one host, with a card for each dict of `Device` fields.

    A card is an RTX 4090 D unless its dict names another. `host` has the fields of the `Host`.
    """
    devices = tuple(
        Device(f"gpu{index}", **{"name": "RTX 4090 D", **card}) for index, card in enumerate(cards)
    )
    return Inventory((Host("rig", devices=devices, **host),))


def cpus(*threads: int, **host: Any) -> Inventory:
    """Return an inventory of one host, with a CPU device for each thread count.

    `host` has the fields of the `Host`.
    """
    devices = tuple(Device(f"cpu{i}", "CPU", "cpu", count) for i, count in enumerate(threads))
    return Inventory((Host("box", devices=devices, **host),))


X16_AND_X1 = rig({"h2d_gbps": 23.9}, {"h2d_gbps": 1.6}, ram_gib=128)


def ranked(inventory: Inventory, shape: ModelShape = BIG, **options: Any) -> Ranking:
    return rank(PlanRequest(inventory, shape, PlanOptions(**options)))


def best(inventory: Inventory, shape: ModelShape = BIG, **options: Any) -> Plan:
    return ranked(inventory, shape, top=1, **options).plans[0]


def unequal_cards(count: int, seed: int) -> Inventory:
    """Return an inventory of one host with `count` cards of random kinds, memory and links."""
    chance = random.Random(seed)
    devices = tuple(
        Device(
            f"gpu{index}",
            name,
            free_gib=round(_CARD_GIB[name] - chance.uniform(0.3, 1.5), 2),
            h2d_gbps=round(chance.choice([1.6, 3, 6, 12, 24, 24]) * chance.uniform(0.95, 1.05), 2),
        )
        for index, name in enumerate(chance.choices(list(_CARD_GIB), k=count))
    )
    return Inventory((Host("rig", 256, devices),))


def model_of(layer_count: int) -> ModelShape:
    """Return the shape of a model of this depth, which repeats Qwen3.8-Flash-Next's layers."""
    shape = _preset("qwen3.8-flash-next:IQ3_S")
    layers = tuple(shape.layers[index % len(shape.layers)] for index in range(layer_count))
    return dataclasses.replace(shape, layers=layers)
