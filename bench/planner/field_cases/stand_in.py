"""Estimates the shape of a model of which a case gives only the settings and the file's size."""

from typing import Any

from evener.checkpoint.formats import FORMATS
from evener.planning.memory import GIB
from evener.planning.model_shape import LayerShape, ModelShape

# Every Qwen hybrid in the cases has a delta net of these sizes.
_DELTA_KEY_WIDTH = 2048
_DELTA_VALUE_WIDTH = 4096
_DELTA_HEAD_DIM = 128


def stand_in(model: dict[str, Any]) -> ModelShape:
    """Estimate a model's shape from a case's JSON, which has only its settings and file size.

    Dense weights take the format that the case assumes, and experts take the rest of the file.
    """
    (kind,) = (x for x in FORMATS.values() if x.name == model["dense_format_assumed"])
    bytes_per_weight = kind.block_bytes / kind.block_values
    hidden = model["hidden"]
    query_width = model["heads"] * model["head_dim"]
    attention_every: int = model.get("attention_every", 1)
    kv_width = 2 * model["kv_heads"] * model["head_dim"]
    dense_layers = model.get("dense_layers", 0)
    stored = model["layers"] + model.get("draft_layers", 0)  # the layers in the file

    def is_recurrent(index: int) -> bool:
        return (index + 1) % attention_every > 0

    def dense_weights(index: int) -> int:
        """Return the number of a layer's weights, apart from its routed experts and its router."""
        mixer = kv_width + query_width * (3 if attention_every > 1 else 2)  # a hybrid has a gate
        if is_recurrent(index):
            mixer = 2 * _DELTA_KEY_WIDTH + 3 * _DELTA_VALUE_WIDTH
        width = model["dense_width"] if index < dense_layers else model.get("shared_width", 0)
        return int(hidden * (mixer + 3 * width))

    def dense_bytes(index: int) -> int:
        router = 0 if index < dense_layers else 4 * hidden * model["experts"]
        return int(dense_weights(index) * bytes_per_weight + router)

    table_bytes = int(hidden * model["vocabulary"] * bytes_per_weight)
    all_experts = model["file_gib"] * GIB - 2 * table_bytes - sum(map(dense_bytes, range(stored)))

    def layer(index: int) -> LayerShape:
        experts = 0 if index < dense_layers else model["experts"]
        routed = 3 * hidden * model["expert_width"] * model["top_k"] if experts else 0
        return LayerShape(
            dense_bytes=dense_bytes(index),
            flops_per_token=2 * (dense_weights(index) + routed),
            experts=experts,
            expert_bytes=int(all_experts / (stored - dense_layers) / experts) if experts else 0,
            kv_width=0 if is_recurrent(index) else kv_width,
            state_bytes=4 * _DELTA_HEAD_DIM * _DELTA_VALUE_WIDTH if is_recurrent(index) else 0,
        )

    return ModelShape(
        name=model["name"],
        layers=tuple(map(layer, range(model["layers"]))),
        hidden=hidden,
        vocabulary=model["vocabulary"],
        trained_context=262_144,
        embedding_bytes=table_bytes,
        head_bytes=table_bytes,
        query_width=query_width,
        feed_forward_width=model["expert_width"],
        top_k=model["top_k"],
    )
