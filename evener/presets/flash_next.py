"""Qwen3.8-Flash-Next's published files mix formats in their own ways, listed here by size."""

import functools
import tomllib
from importlib import resources
from typing import Any

from evener.planning.model_shape import LayerShape, ModelShape

NAME = "qwen3.8-flash-next"

_COPIED_FIELDS = (
    "hidden",
    "vocabulary",
    "trained_context",
    "query_width",
    "feed_forward_width",
    "top_k",
    "residual_streams",
    "attention_window",
    "host_only_bytes",
    "draft_bytes",
)


def quantisations() -> list[str]:
    return list(_table()["quantisations"])


def shape(quant: str) -> ModelShape:
    """Build the model's shape in one quantisation, from the table of its published sizes."""
    model = _table()
    sizes = model["quantisations"][quant]
    # Only totals are published for the dense weights and the arithmetic, so layers share them.
    count = model["layers"]
    head_flops = 2 * model["hidden"] * model["vocabulary"]

    def layer(index: int) -> LayerShape:
        attends = index in model["attention_layers"]
        return LayerShape(
            dense_bytes=(sizes["dense_bytes"] - sizes["head_bytes"]) // count,
            flops_per_token=(model["flops_per_token"] - head_flops) / count,
            experts=sizes["experts"],
            expert_bytes=sizes["expert_bytes"][index],
            kv_width=model["kv_width"] if attends else 0,
            index_bytes_per_token=model["index_bytes_per_token"] if attends else 0,
            state_bytes=0 if attends else model["state_bytes"],
        )

    return ModelShape(
        name=f"{NAME}:{quant}",
        layers=tuple(map(layer, range(count))),
        embedding_bytes=sizes["non_expert_bytes"] - sizes["dense_bytes"],
        head_bytes=sizes["head_bytes"],
        **{field: model[field] for field in _COPIED_FIELDS},
    )


@functools.cache
def _table() -> dict[str, Any]:
    return tomllib.loads((resources.files("evener.presets") / f"{NAME}.toml").read_text())
