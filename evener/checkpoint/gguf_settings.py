"""Read a GGUF's family and config in the way that llama.cpp's loader does.

A setting that changes the mathematics is honoured, or refused by name.
"""

from collections.abc import Mapping
from typing import Any

from evener.checkpoint.gguf_file import TensorInfo
from evener.errors import InputError
from evener.models import by_architecture
from evener.models.base import Family
from evener.models.config import Config
from evener.models.roles import EMBEDDING, TensorTable, is_expert

Tensors = Mapping[str, TensorInfo]

# Each with the value at which it changes nothing. Any other needs a family that `honours` the key.
# Settings that come with tensors of their own need no entry, since those tensors are refused.
_NEUTRAL: dict[str, Any] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.indexer.kpool_select_tail": True,
    "attention.kv_lora_rank": 0,
    "attention.max_alibi_bias": 0,
    "attention.output_scale": 1,
    "attention.rope_pattern": True,
    "attention.shared_kv_layers": 0,
    "attention.sliding_window": 0,
    "attention.temperature_scale": 0,
    "attention.value_scale": 1,
    "attn_logit_softcapping": 0,
    "embedding_length_per_layer_input": 0,
    "hyper_connection.count": 1,
    "rope.scaling.alpha": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "router_logit_softcapping": 0,
    "swiglu_clamp": 0,
    "swiglu_clamp_exp": 0,
    "swiglu_clamp_shexp": 0,
}
_ROTATED_WEIGHTS = "prism.hadamard.version"
# These may be listed by layer, with 0 for a layer that has no such part.
_BY_LAYER = (
    "attention.head_count",
    "attention.head_count_kv",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_used_count",
)


def read_family(name: str, metadata: Mapping[str, Any], tensors: Tensors) -> Family[Any]:
    is_moe = any(map(is_expert, tensors))
    return by_architecture(metadata.get("general.architecture"), is_moe, name)


def read_config(
    name: str, family: Family[Any], metadata: Mapping[str, Any], tensors: Tensors, layers: int
) -> Config:
    """Build the family's config from a GGUF's metadata and its list of tensors.

    `layers` counts the model's layers without any draft layers. `name` names the model in errors.
    """
    prefix = f"{family.architecture}."
    stated = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    if _ROTATED_WEIGHTS in metadata:
        raise InputError(f"{name} sets {_ROTATED_WEIGHTS}, which Evener cannot run.")
    _refuse_unhonoured(name, family, stated)
    if any(tensor.endswith(".attn_kv_b.weight") for tensor in tensors):
        raise InputError(
            f"{name} has attn_kv_b, from before llama.cpp cached latents. Use a newer GGUF of the "
            "model, which has attn_k_b and attn_v_b."
        )

    stated |= _rope_scaling(stated) | {
        "block_count": layers,
        "vocab_size": tensors[EMBEDDING].shape[0],
        "attention.sliding_window_pattern": _window_pattern(stated, layers) or None,
        "expert_gating_func": stated.get("expert_gating_func") or None,
    }
    found = family.config.from_tensors(TensorTable(tensors, layers))
    _merge_lists(name, stated, found, layers)
    settings = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
    settings["general.architecture"] = family.architecture
    settings |= {prefix + key: value for key, value in stated.items()}
    config: Config = family.config.from_gguf(settings, found, family.defaults, name)
    return config


def _window_pattern(stated: Mapping[str, Any], layers: int) -> Any:
    """Return whether each layer has a sliding window, or () if the metadata does not say.

    `stated` is the metadata without its architecture's prefix. A pattern that is a number n gives a
    window to all layers but every n-th, and 0 gives one to all.
    """
    pattern = stated.get("attention.sliding_window_pattern", ())
    if not stated.get("attention.sliding_window"):
        return ()
    if isinstance(pattern, int):
        return tuple(not pattern or bool((layer + 1) % pattern) for layer in range(layers))
    return pattern


def _refuse_unhonoured(name: str, family: Family[Any], stated: Mapping[str, Any]) -> None:
    """Refuse a setting that changes the mathematics, unless the family implements it.

    `stated` is the GGUF's metadata without its architecture's prefix. `name` is the model's.
    """
    for key, neutral in _NEUTRAL.items():
        value = stated.get(key, neutral)
        values = set(value) if isinstance(value, tuple | list) else {value}
        if key == "attention.sliding_window" and value == stated.get("context_length"):
            continue  # it leaves nothing out
        if values - {neutral} and key not in family.honours:
            raise InputError(
                f"{name} sets {family.architecture}.{key} to {value!s:.80}, which Evener cannot "
                f"run in a {family.model_type}."
            )


def _rope_scaling(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Return the GGUF keys for RoPE scaling's type and factor, with their defaults filled in.

    A factor with no type is linear. Older files call the factor `rope.scale_linear`.
    """
    factor = stated.get("rope.scaling.factor", stated.get("rope.scale_linear")) or 1.0
    kind = stated.get("rope.scaling.type", "none" if factor == 1 else "linear")
    return {"rope.scaling.type": kind, "rope.scaling.factor": factor}


def _merge_lists(name: str, stated: dict[str, Any], found: dict[str, Any], layers: int) -> None:
    """Replace each size that the metadata `stated` lists by layer with one value, in place.

    A layer with 0 key heads is noted as recurrent. Sliding-window layers may have their own number
    of key heads, which goes into the config fields `found`. `name` names the model in errors.
    """
    kv_heads = stated.get("attention.head_count_kv")
    windows = stated["attention.sliding_window_pattern"]
    if isinstance(kv_heads, tuple | list):
        kv_heads = kv_heads[:layers]
        if 0 in kv_heads:
            stated.setdefault("attention.recurrent_layers", [not heads for heads in kv_heads])
        if isinstance(windows, tuple) and windows:
            pairs = list(zip(kv_heads, windows, strict=False))
            in_windows = [heads for heads, has_window in pairs if has_window]
            found["window_kv_heads"] = _only(name, "attention.head_count_kv", in_windows)
            stated["attention.head_count_kv"] = [heads for heads, has in pairs if not has]
    for key in _BY_LAYER:
        if isinstance(stated.get(key), tuple | list):
            stated[key] = _only(name, key, stated[key][:layers])


def _only(name: str, key: str, by_layer: list[Any]) -> Any:
    """Return the one size that the layers have besides 0, or refuse sizes that differ.

    The result is None if all are 0. The model's `name` and the GGUF `key` are for the error.
    """
    sizes = sorted(set(by_layer) - {0})
    if len(sizes) > 1:
        raise InputError(
            f"{name} has a {key} that differs from layer to layer, from {sizes[0]} to "
            f"{sizes[-1]}. Evener runs this family with one."
        )
    return sizes[0] if sizes else None
