"""Work out a model's shape from its tensor table, whose names are alike in every family."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from evener.checkpoint.gguf_file import TensorInfo
from evener.checkpoint.gguf_settings import Tensors, read_config, read_family
from evener.errors import InputError
from evener.models import roles
from evener.models.base import Family
from evener.models.cache_spec import CacheSpec, CompressedCache, IndexCache, TokenCache, WindowCache
from evener.models.config import Config
from evener.planning.model_shape import LayerShape, ModelShape


def measure(name: str, metadata: Mapping[str, Any], tensors: Tensors) -> ModelShape:
    """Return the sizes that the planner needs, from a GGUF's metadata and its list of tensors.

    For a family that Evener cannot run, the sizes of the caches are estimated from the metadata.
    """
    architecture = metadata.get("general.architecture")

    def number(key: str, default: int | None = None) -> int:
        value = metadata.get(f"{architecture}.{key}", default)
        if isinstance(value, tuple | list):  # one for each layer
            value = max(value, default=None)
        if not isinstance(value, int) or value < 0:
            raise InputError(f"{name} does not state {architecture}.{key}. Is it a language model?")
        return value

    by_layer: defaultdict[int, dict[str, TensorInfo]] = defaultdict(dict)
    for tensor in tensors.values():
        if (index := roles.layer_of(tensor.name)) is not None:
            by_layer[index][roles.name_in_layer(tensor.name)] = tensor
    count = number("block_count") - number("nextn_predict_layers", 0)
    if roles.EMBEDDING not in tensors or not 0 < count <= number("block_count") <= len(by_layer):
        raise InputError(f"{name} lacks its embedding or some of its {count} layers.")

    embedding = tensors[roles.EMBEDDING]
    head = tensors.get(roles.HEAD, embedding)
    hidden = number("embedding_length")
    heads = max(1, number("attention.head_count"))
    key_width = number("attention.key_length", hidden // heads)
    value_width = number("attention.value_length", key_width)
    kv_width = number("attention.head_count_kv", heads) * (key_width + value_width)
    state_dim = number("ssm.state_size", 0)
    inner = number("ssm.inner_size", 0)
    convolved = inner + 2 * number("ssm.group_count", 0) * state_dim
    # A recurrent layer keeps its state and its convolution's last inputs, in f32.
    state_bytes = 4 * (state_dim * inner + max(0, number("ssm.conv_kernel", 0) - 1) * convolved)
    top_k = number("expert_used_count", 0)
    streams = number("hyper_connection.count", 1)
    runnable = _family_and_config(name, metadata, tensors, count)

    def layer(index: int, tensors: Tensors) -> LayerShape:
        if runnable:
            family, config = runnable
            state = state_sizes(family.layer(config, index).caches().values())
            state |= config.layer_terms(index)
        elif any(role.startswith("ssm_") for role in tensors):
            state = {"state_bytes": state_bytes}
        else:
            state = {"kv_width": key_width if "attn_k_b.weight" in tensors else kv_width}
        return layer_shape(tensors, top_k, state)

    # What mixes the streams for the head runs with the last layer.
    by_layer[count - 1] |= {k: v for k, v in tensors.items() if roles.is_head_mixer(k)}
    drafts = (by_layer[index] for index in range(count, number("block_count")))
    tables = [tensor for tensor in tensors.values() if roles.is_host_table(tensor.name)]
    return ModelShape(
        name=name,
        layers=tuple(layer(index, by_layer[index]) for index in range(count)),
        hidden=hidden,
        vocabulary=embedding.shape[0],
        trained_context=number("context_length"),
        embedding_bytes=embedding.nbytes,
        head_bytes=head.nbytes,
        query_width=heads * key_width,
        feed_forward_width=number("expert_feed_forward_length", 0) or number("feed_forward_length"),
        top_k=top_k,
        residual_streams=streams,
        tied_head=head is embedding,
        attention_window=number("attention.indexer.top_k", 0),
        host_only_bytes=sum(table.nbytes for table in tables),
        draft_bytes=sum(tensor.nbytes for draft in drafts for tensor in draft.values()),
        head_dim=key_width,
        carried_width=sum(runnable[1].carried.values()) if runnable else 0,
    )


def layer_shape(tensors: Tensors, top_k: int, state: Mapping[str, Any]) -> LayerShape:
    """Return a layer's shape from its tensors. `state` has the fields that describe its caches.

    A token's arithmetic counts the dense weights and `top_k` of the routed experts.
    """
    routed = [tensor for name, tensor in tensors.items() if roles.is_expert(name)]
    dense = [tensor for name, tensor in tensors.items() if not roles.is_expert(name)]
    experts = routed[0].shape[0] if routed else 0
    weights = sum(math.prod(tensor.shape) for tensor in dense)
    weights += top_k * sum(math.prod(tensor.shape[1:]) for tensor in routed)
    return LayerShape(
        dense_bytes=sum(tensor.nbytes for tensor in dense),
        flops_per_token=2.0 * weights,
        experts=experts,
        expert_bytes=sum(tensor.nbytes for tensor in routed) // max(1, experts),
        **state,
    )


def _family_and_config(
    name: str, metadata: Mapping[str, Any], tensors: Tensors, layers: int
) -> tuple[Family[Any], Config] | None:
    """Return the model's family and config, or None if only other engines can run it.

    `layers` counts the model's layers without any draft layers.
    """
    try:
        family = read_family(name, metadata, tensors)
        config = read_config(name, family, metadata, tensors, layers)
    except InputError:
        return None
    return family, config


def state_sizes(caches: Collection[CacheSpec]) -> dict[str, int]:
    """Sum one layer's caches into the fields of the planner's `LayerShape`, by name.

    Widths count values. Indexer keys and recurrent states are f32, at 4 bytes a value.
    """
    sizes = defaultdict[str, int](int)
    for spec in caches:
        if isinstance(spec, TokenCache):
            sizes["kv_width"] += spec.width
        elif isinstance(spec, WindowCache):
            sizes["kv_width"] += spec.width
            sizes["window"] = spec.tokens
        elif isinstance(spec, CompressedCache):
            sizes["compressed_width"] += spec.width
        elif isinstance(spec, IndexCache):
            sizes["index_bytes_per_token"] += math.ceil(4 * spec.width / spec.group)
        else:
            sizes["state_bytes"] += 4 * math.prod(spec.shape)
    return dict(sizes)
