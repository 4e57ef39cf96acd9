"""A model's hyperparameters, read from GGUF metadata or from a transformers config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PositiveFloat, ValidationError

from evener.errors import InputError

Size = Annotated[int, Field(gt=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]  # 0 in a family without that part
Sizes = tuple[Annotated[int, Field(ge=0, lt=2**63)], ...]

# Beside a recent transformers, llama.cpp's converter writes a group size of 0 for every layer.
PUBLISHED_INDEX_GROUP = 4


@dataclass(frozen=True)
class Keys:
    """What each kind of checkpoint calls a field. GGUF keys follow the architecture's name.

    Where transformers has no such key, a family works the value out, under the field's own name.
    """

    gguf: str
    transformers: str = ""


class Config(BaseModel, frozen=True):
    architecture: str
    layers: Annotated[Size, Field(le=1024), Keys("block_count", "num_hidden_layers")]
    hidden: Annotated[Size, Keys("embedding_length", "hidden_size")]
    vocabulary: Annotated[Size, Keys("vocab_size", "vocab_size")]
    trained_context: Annotated[Size, Keys("context_length", "max_position_embeddings")]
    norm_eps: Annotated[PositiveFloat, Keys("attention.layer_norm_rms_epsilon", "rms_norm_eps")] = (
        1e-6
    )
    embedding_scale: Annotated[PositiveFloat, Keys("embedding_scale", "embedding_multiplier")] = 1.0
    residual_scale: Annotated[PositiveFloat, Keys("residual_scale", "residual_multiplier")] = 1.0
    logit_divisor: Annotated[PositiveFloat, Keys("logit_scale", "logits_scaling")] = 1.0

    heads: Annotated[Size, Keys("attention.head_count", "num_attention_heads")]
    kv_heads: Annotated[Size, Keys("attention.head_count_kv", "num_key_value_heads")] = Field(
        default_factory=lambda known: known.get("heads", 1)
    )
    head_dim: Annotated[Size, Keys("attention.key_length", "head_dim")] = Field(
        default_factory=lambda known: known.get("hidden", 1) // known.get("heads", 1)
    )
    attention_scale: Annotated[float | None, Keys("attention.scale", "attention_multiplier")] = None

    rotary_dim: Annotated[Size, Keys("rope.dimension_count")] = Field(
        default_factory=lambda known: known.get("head_dim", 1)
    )
    rope_base: Annotated[float, Field(gt=1), Keys("rope.freq_base", "rope_theta")] = 10_000.0
    rope_scaling: Annotated[str, Keys("rope.scaling.type", "rope_type")] = "none"
    rope_factor: Annotated[PositiveFloat, Keys("rope.scaling.factor", "factor")] = 1.0
    yarn_context: Annotated[
        Count, Keys("rope.scaling.original_context_length", "original_max_position_embeddings")
    ] = 0
    yarn_attn_factor: Annotated[
        PositiveFloat | None, Keys("rope.scaling.yarn_attn_factor", "attention_factor")
    ] = None
    yarn_beta_fast: Annotated[PositiveFloat, Keys("rope.scaling.yarn_beta_fast", "beta_fast")] = (
        32.0
    )
    yarn_beta_slow: Annotated[PositiveFloat, Keys("rope.scaling.yarn_beta_slow", "beta_slow")] = 1.0
    yarn_truncate: Annotated[bool, Keys("rope.scaling.yarn_truncate", "truncate")] = True
    rope_divisors: tuple[float, ...] = ()  # Llama 3's, one a frequency; GGUF keeps them as a tensor

    feed_forward: Annotated[Count, Keys("feed_forward_length", "intermediate_size")] = 0
    experts: Annotated[Count, Keys("expert_count", "num_local_experts")] = 0
    top_k: Annotated[Count, Keys("expert_used_count", "num_experts_per_tok")] = 0
    expert_width: Annotated[Count, Keys("expert_feed_forward_length", "moe_intermediate_size")] = (
        Field(default_factory=lambda known: known.get("feed_forward", 0))
    )
    shared_width: Annotated[
        Count, Keys("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
    ] = 0

    # Gated delta nets. Without a list, every `attention_every`-th layer attends instead.
    recurrent_layers: Annotated[tuple[bool, ...], Keys("attention.recurrent_layers")] = ()
    attention_every: Annotated[Size, Keys("full_attention_interval", "full_attention_interval")] = 4
    delta_taps: Annotated[Count, Keys("ssm.conv_kernel", "linear_conv_kernel_dim")] = 0
    delta_key_heads: Annotated[Count, Keys("ssm.group_count", "linear_num_key_heads")] = 0
    delta_key_dim: Annotated[Count, Keys("ssm.state_size", "linear_key_head_dim")] = 0
    delta_heads: Annotated[Count, Keys("ssm.time_step_rank", "linear_num_value_heads")] = 0
    delta_inner: Annotated[Count, Keys("ssm.inner_size")] = 0  # of all value heads together

    streams: Annotated[Size, Keys("hyper_connection.count", "hc_count")] = 1
    stream_rank: Annotated[Count, Keys("hyper_connection.low_rank", "hc_lowrank")] = 0

    # Sparse attention reads the `index_budget` tokens of the best-scoring groups.
    index_heads: Annotated[Count, Keys("attention.indexer.head_count", "indexer_n_heads")] = 0
    index_dim: Annotated[Count, Keys("attention.indexer.key_length", "indexer_head_dim")] = 0
    index_budget: Annotated[Count, Keys("attention.indexer.top_k", "indexer_budget")] = 0
    index_groups: Annotated[Sizes, Keys("attention.compress_ratios")] = ()  # tokens, by layer

    ngram_layers: Annotated[Sizes, Keys("ple.layers")] = ()
    ngram_size: Annotated[Count, Keys("ple.ngram_size", "ngram_size")] = 0
    ngram_taps: Annotated[Count, Keys("ple.conv_kernel", "ple_conv_kernel_size")] = 0
    ngram_break: Annotated[Count, Keys("ple.eos_token_id")] = 0  # no n-gram reaches past this token
    ngram_width: Annotated[Count, Keys("embedding_length_per_layer_input")] = 0  # of a table row
    ngram_rows: Annotated[Count, Keys("ple.rows")] = 0
    ngram_multipliers: Annotated[Sizes, Keys("ple.layer_multipliers")] = ()
    ngram_offsets: Annotated[Sizes, Keys("ple.head_offsets")] = ()  # each head's first row
    ngram_moduli: Annotated[Sizes, Keys("ple.head_vocab_sizes")] = ()

    @property
    def index_group(self) -> int:
        return max(self.index_groups, default=0) or PUBLISHED_INDEX_GROUP

    def is_recurrent(self, layer: int) -> bool:
        if layer < len(self.recurrent_layers):
            return self.recurrent_layers[layer]
        return bool(self.delta_heads and (layer + 1) % self.attention_every)

    @classmethod
    def from_gguf(cls, metadata: Mapping[str, Any], source: str) -> Self:
        architecture = str(metadata.get("general.architecture"))
        names = {field: f"{architecture}.{keys.gguf}" for field, keys in _KEYS.items()}
        return cls._read(architecture, metadata, names, source)

    @classmethod
    def from_transformers(cls, architecture: str, values: Mapping[str, Any], source: str) -> Self:
        names = {field: keys.transformers or field for field, keys in _KEYS.items()}
        return cls._read(architecture, values, names, source)

    def to_gguf(self) -> dict[str, Any]:
        values = self.model_dump()
        return {
            f"{self.architecture}.{keys.gguf}": values[field]
            for field, keys in _KEYS.items()
            if values[field] not in (None, ())
        }

    @classmethod
    def _read(
        cls, architecture: str, values: Mapping[str, Any], names: Mapping[str, str], source: str
    ) -> Self:
        given = {field: values[key] for field, key in names.items() if values.get(key) is not None}
        try:
            config = cls(architecture=architecture, **given)
        except ValidationError as error:
            fault = error.errors()[0]
            key = names[str(fault["loc"][0])]
            raise InputError(f"{source}: {key}: {fault['msg'].lower()}.") from None
        if complaint := config._contradiction():
            raise InputError(f"{source}: {complaint}.")
        return config

    def _contradiction(self) -> str | None:
        if self.heads % self.kv_heads:
            return f"{self.heads} heads cannot share {self.kv_heads} key heads"
        if self.head_dim % 2 or self.rotary_dim % 2 or self.rotary_dim > self.head_dim:
            return f"cannot rotate {self.rotary_dim} of a head's {self.head_dim} values"
        if self.experts and not 1 <= self.top_k <= self.experts:
            return f"cannot route to {self.top_k} of {self.experts} experts"
        delta_sizes = self.delta_heads, self.delta_key_heads, self.delta_key_dim, self.delta_taps
        if any(map(self.is_recurrent, range(self.layers))) and not all(delta_sizes):
            return "it has recurrent layers, and does not state all their sizes"
        if self.delta_heads and (
            self.delta_heads % max(1, self.delta_key_heads) or self.delta_inner % self.delta_heads
        ):
            return f"its {self.delta_heads} recurrent heads do not divide evenly"
        if self.index_heads and 256 % self.index_group:
            return f"its indexer's groups of {self.index_group} tokens do not divide 256"
        ends = map(sum, zip(self.ngram_offsets, self.ngram_moduli, strict=False))
        if 0 in self.ngram_moduli or max(ends, default=0) > self.ngram_rows:
            return f"its n-gram heads do not fit their table of {self.ngram_rows} rows"
        return None


_KEYS = {
    name: keys
    for name, field in Config.model_fields.items()
    for keys in field.metadata
    if isinstance(keys, Keys)
}
