"""Presets are built-in model shapes, named MODEL:QUANTISATION, for planning before a download."""

import dataclasses
import functools
import itertools
import tomllib
from collections.abc import Iterator
from importlib import resources
from typing import Any

from evener.errors import InputError
from evener.planning.model_shape import LayerShape, ModelShape
from evener.presets import flash_next
from evener.records import did_you_mean

_OTHER_SPELLINGS = {"MXFP4_MOE": "MXFP4", "BF16": "F16"}
_USUAL_QUANTISATIONS = ("Q4_K_M", "UD-Q4_K_XL", "MXFP4")


def preset_models() -> dict[str, list[str]]:
    """Return each model's name, with the names of the others that have its shape."""
    models = {name: entry.get("also", []) for name, entry in _entries().items()}
    return models | {flash_next.NAME: []}


def quantisations(model: str) -> list[str]:
    """Return the names of the quantisations that a preset model comes in, such as Q4_K_M."""
    if model == flash_next.NAME:
        return flash_next.quantisations()
    from evener.presets.mixes import STANDARD

    settings = _settings(model)
    return [*settings.get("quantisations", STANDARD), *settings.get("more_quantisations", ())]


def usual_quantisation(model: str) -> str:
    """Return the quantisation that a model's bare name stands for."""
    return next(quant for quant in _USUAL_QUANTISATIONS if quant in quantisations(model))


def hub_id(preset: str) -> str | None:
    """Return a preset's hub id, if known: `org/repo:MXFP4` for `gpt-oss-20b:MXFP4`."""
    repo = _table("repos.toml").get(preset)
    return repo and f"{repo}:{preset.partition(':')[2]}"


def download_bytes(shape: ModelShape) -> int:
    """Return the size of a model's tensors, with any lookup table that stays on the disk."""
    layers = sum(x.dense_bytes + x.experts * x.expert_bytes for x in shape.layers)
    embedding = 0 if shape.tied_head else shape.embedding_bytes
    return layers + embedding + shape.head_bytes + shape.host_only_bytes


def preset_shape(name: str, with_draft: bool = False) -> ModelShape | None:
    """Return the preset with this name in any letter case, or None if no model has the name.

    `name` is MODEL or MODEL:QUANTISATION. `with_draft` adds the model's draft (MTP) layer to the
    shape, if Evener runs one for it.
    """
    given, _, wanted = name.strip().lower().partition(":")
    if (model := _models_by_any_name().get(given)) is None:
        return None
    wanted = wanted or usual_quantisation(model)
    offered = {quant.upper(): quant for quant in quantisations(model)}
    if (quant := offered.get(_OTHER_SPELLINGS.get(wanted.upper(), wanted.upper()))) is None:
        raise InputError(
            f"There is no preset '{name:.80}'. Write {given}: and one of "
            f"{', '.join(offered.values())}. For any other, give the file or its hub id."
        )
    shape = _shape(f"{given}:{quant}", model, quant)
    if with_draft and _has_draft_layer(given, model):
        return dataclasses.replace(shape, draft_layer=_draft_layer(shape))
    return shape


def require_preset(name: str, with_draft: bool = False) -> ModelShape:
    """Return the named preset's shape, or raise. `with_draft` includes any draft (MTP) layer."""
    if shape := preset_shape(name, with_draft):
        return shape
    raise InputError(f"'{name:.80}' is not one of the presets.{preset_hint(name)}")


def preset_hint(name: str) -> str:
    """Return the sentences to add to an error about a name that is no preset's."""
    hint = did_you_mean(name.lower().partition(":")[0], _models_by_any_name())
    return f"{hint} `evener presets` lists the presets."


def matching_preset(shape: ModelShape) -> str | None:
    """Return the preset whose experts have exactly this model's sizes, layer by layer."""
    if not shape.top_k:
        return None

    def sizes(of: ModelShape) -> list[tuple[int, int]]:
        return [(layer.experts, layer.expert_bytes) for layer in of.layers]

    def candidates(model: str) -> Iterator[ModelShape]:
        shapes = (_shape(f"{model}:{quant}", model, quant) for quant in quantisations(model))
        return itertools.takewhile(lambda each: len(each.layers) == len(shape.layers), shapes)

    presets = (preset for model in preset_models() for preset in candidates(model))
    return next((preset.name for preset in presets if sizes(preset) == sizes(shape)), None)


def _shape(name: str, model: str, quant: str) -> ModelShape:
    """Compute the shape of a preset `model` in the quantisation `quant`, to be shown as `name`."""
    if model == flash_next.NAME:
        return flash_next.shape(quant)
    # Slow to import, and `evener plan` comes here for every name that it is given.
    from evener.checkpoint import published_shape
    from evener.presets.mixes import MIXES

    settings = preset_settings(model)
    count = settings["num_hidden_layers"]
    is_tied = settings.get("tie_word_embeddings", False)
    mix = MIXES[quant].sparing(settings.get("min_formats", {}))
    return published_shape(name, settings, lambda tensor: mix.format_of(tensor, count, is_tied))


def preset_settings(model: str) -> dict[str, Any]:
    """Return as much of the model's config.json as decides its sizes.

    A preset's `layer_types` is a short pattern, which is repeated here to cover every layer.
    `full_attention_layers` lists any exceptions to it.
    """
    settings = _settings(model)
    if pattern := settings.get("layer_types"):
        full = settings.get("full_attention_layers", ())
        settings["layer_types"] = [
            "full_attention" if layer in full else pattern[layer % len(pattern)]
            for layer in range(settings["num_hidden_layers"])
        ]
    return settings


def _has_draft_layer(name: str, model: str) -> bool:
    """Return whether Evener runs a draft (MTP) layer for the model called `name`.

    `model` is the preset's main name, and `name` is that or another model of the same shape.
    """
    if model == flash_next.NAME:
        return True
    settings = _settings(model)
    return settings.get("draft_layer", False) and name not in settings.get("no_draft_layer", ())


def _draft_layer(shape: ModelShape) -> LayerShape:
    """Estimate a draft layer as the last attention layer, plus an input projection in Q8_0."""
    last = next(layer for layer in reversed(shape.layers) if layer.kv_width)
    weights = 2 * shape.hidden**2
    return dataclasses.replace(
        last,
        dense_bytes=last.dense_bytes + weights * 34 // 32,  # Q8_0 has 32 values in 34 bytes
        flops_per_token=last.flops_per_token + 2 * weights,
    )


def _settings(model: str) -> dict[str, Any]:
    """Return a preset's config, laid over that of the preset which its `like` key names."""
    entry = _entries()[model]
    return (_settings(entry["like"]) if "like" in entry else {}) | dict(entry)


def _models_by_any_name() -> dict[str, str]:
    """Map every name that a preset answers to, its own included, to the preset's main name."""
    return {name: model for model, others in preset_models().items() for name in (model, *others)}


def _entries() -> dict[str, Any]:
    return _table("models.toml")


@functools.cache
def _table(name: str) -> dict[str, Any]:
    return tomllib.loads((resources.files("evener.presets") / name).read_text())
