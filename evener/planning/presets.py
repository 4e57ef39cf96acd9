"""Model shapes that ship with Evener, named MODEL:QUANTISATION, for planning before a download."""

import functools
import tomllib
from importlib import resources
from typing import Any

from evener.errors import InputError, NotFoundError
from evener.planning.model_shape import LayerShape, ModelShape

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


def preset_names() -> list[str]:
    return [
        f"{name}:{quant}" for name, model in _models().items() for quant in model["quantisations"]
    ]


def preset_shape(name: str) -> ModelShape | None:
    """The named preset, in any letter case; None if the name is not of a preset's model."""
    model_name, _, wanted = name.lower().partition(":")
    if (model := _models().get(model_name)) is None:
        return None
    for quant, sizes in model["quantisations"].items():
        if quant.lower() == wanted:
            return _shape(f"{model_name}:{quant}", model, sizes)
    raise NotFoundError(
        f"There is no preset '{name:.80}'. Write {model_name}: and one of "
        f"{', '.join(model['quantisations'])}."
    )


def require_preset(name: str) -> ModelShape:
    if shape := preset_shape(name):
        return shape
    raise InputError(f"'{name:.80}' is not one of the presets: {', '.join(preset_names())}.")


def matching_preset(shape: ModelShape) -> str | None:
    """The preset whose experts have exactly this model's sizes, layer by layer."""

    def sizes(of: ModelShape) -> list[tuple[int, int]]:
        return [(layer.experts, layer.expert_bytes) for layer in of.layers]

    matches = (name for name in preset_names() if sizes(require_preset(name)) == sizes(shape))
    return next(matches, None)


@functools.cache
def _models() -> dict[str, Any]:
    files = sorted((resources.files("evener") / "data").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): tomllib.loads(file.read_text()) for file in files}


def _shape(name: str, model: dict[str, Any], sizes: dict[str, Any]) -> ModelShape:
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
        name=name,
        layers=tuple(map(layer, range(count))),
        embedding_bytes=sizes["non_expert_bytes"] - sizes["dense_bytes"],
        head_bytes=sizes["head_bytes"],
        **{field: model[field] for field in _COPIED_FIELDS},
    )
