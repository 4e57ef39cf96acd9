"""The settings that the whole engine needs, read from GGUF metadata or a transformers config.

Each part of a model, such as its attention, declares its own in a subclass beside its block. A
family's config inherits from those of its parts.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from evener.errors import InputError
from evener.models.ops import Activation
from evener.models.roles import TensorTable

Size = Annotated[int, Field(gt=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]  # 0 in a family without that part
Sizes = tuple[Annotated[int, Field(ge=0, lt=2**63)], ...]


@dataclass(frozen=True)
class Keys:
    """What each kind of checkpoint calls a field. GGUF keys follow the architecture's name.

    Where transformers has no such key, a family works the value out, under the field's own name.
    Where GGUF has none, the file's tensors or the family's defaults tell.
    """

    gguf: str
    transformers: str = ""


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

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
    logit_cap: Annotated[
        float | None, Field(ge=0), Keys("final_logit_softcapping", "final_logit_softcapping")
    ] = None
    activation: Activation = "swiglu"
    overflows_f16: bool = False  # in the sums of the products that end its blocks

    heads: Annotated[Size, Keys("attention.head_count", "num_attention_heads")]
    kv_heads: Annotated[Size, Keys("attention.head_count_kv", "num_key_value_heads")] = Field(
        default_factory=lambda known: known.get("heads", 1)
    )
    head_dim: Annotated[Size, Keys("attention.key_length", "head_dim")] = Field(
        default_factory=lambda known: known.get("hidden", 1) // known.get("heads", 1)
    )
    attention_scale: Annotated[float | None, Keys("attention.scale", "attention_multiplier")] = None
    attention_bias: bool = False
    qk_norm: Annotated[bool, Keys("", "use_qk_norm")] = False  # in a family where that varies
    keys_as_values: Annotated[bool, Keys("", "attention_k_eq_v")] = False  # outside windows

    # Sliding windows. Their layers' sizes are the others' unless stated.
    window: Annotated[Count | None, Keys("attention.sliding_window")] = None
    window_layers: Annotated[tuple[bool, ...], Keys("attention.sliding_window_pattern")] = ()
    window_kv_heads: Size | None = None  # GGUF lists the key heads of every layer
    window_head_dim: Annotated[Size | None, Keys("attention.key_length_swa")] = None
    window_rotary_dim: Annotated[Size | None, Keys("rope.dimension_count_swa")] = None
    window_rope_base: Annotated[float | None, Field(gt=1), Keys("rope.freq_base_swa")] = None

    # Latent attention (MLA). Its one key head is the latent and then the rotary part.
    latent_rank: Annotated[Count, Keys("attention.kv_lora_rank", "kv_lora_rank")] = 0
    query_rank: Annotated[Count, Keys("attention.q_lora_rank", "q_lora_rank")] = 0
    expanded_key_dim: Annotated[Count, Keys("attention.key_length_mla")] = 0
    expanded_value_dim: Annotated[Count, Keys("attention.value_length_mla", "v_head_dim")] = 0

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
    # DeepSeek's YaRN scales whole scores by (1 + this x ln(factor))^2, and not the rotation.
    yarn_log_multiplier: Annotated[float | None, Keys("rope.scaling.yarn_log_multiplier")] = None
    rope_divisors: tuple[float, ...] = ()  # one a frequency; GGUF keeps them as a tensor

    feed_forward: Annotated[Count, Keys("feed_forward_length", "intermediate_size")] = 0
    experts: Annotated[Count, Keys("expert_count", "num_local_experts")] = 0
    top_k: Annotated[Count, Keys("expert_used_count", "num_experts_per_tok")] = 0
    expert_width: Annotated[Count, Keys("expert_feed_forward_length", "moe_intermediate_size")] = (
        Field(default_factory=lambda known: known.get("feed_forward", 0))
    )
    shared_width: Annotated[
        Count, Keys("expert_shared_feed_forward_length", "shared_expert_intermediate_size")
    ] = 0
    shared_experts: Annotated[Count, Keys("expert_shared_count", "n_shared_experts")] = 0
    dense_layers: Sizes = ()  # those of a MoE that have a plain MLP
    fused_gate_up: bool = False  # each expert's two matrices are stored as one

    gating: Annotated[int | None, Keys("expert_gating_func")] = None
    selection_bias: bool = False  # added to the scores that choose experts, and not to weights
    norm_topk: Annotated[bool, Keys("expert_weights_norm", "norm_topk_prob")] = True
    routed_scale: Annotated[
        float, Field(ge=0), Keys("expert_weights_scale", "routed_scaling_factor")
    ] = 1.0
    expert_groups: Annotated[Count, Keys("expert_group_count", "n_group")] = 0
    top_groups: Annotated[Count, Keys("expert_group_used_count", "topk_group")] = 0

    # Gated delta nets. Without a list, every `attention_every`-th layer attends instead.
    recurrent_layers: Annotated[tuple[bool, ...], Keys("attention.recurrent_layers")] = ()
    attention_every: Annotated[Size, Keys("full_attention_interval", "full_attention_interval")] = 4
    delta_taps: Annotated[Count, Keys("ssm.conv_kernel", "linear_conv_kernel_dim")] = 0
    delta_key_heads: Annotated[Count, Keys("ssm.group_count", "linear_num_key_heads")] = 0
    delta_key_dim: Annotated[Count, Keys("ssm.state_size", "linear_key_head_dim")] = 0
    delta_heads: Annotated[Count, Keys("ssm.time_step_rank", "linear_num_value_heads")] = 0
    delta_inner: Annotated[Count, Keys("ssm.inner_size")] = 0  # of all value heads together
    fused_qkvz: bool = False  # one input matrix, as in Qwen3-Next's first GGUFs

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
        return max(self.index_groups, default=0) or 4

    def is_recurrent(self, layer: int) -> bool:
        if layer < len(self.recurrent_layers):
            return self.recurrent_layers[layer]
        return bool(self.delta_heads and (layer + 1) % self.attention_every)

    def contradictions(self) -> Iterator[str]:
        """Yield what cannot be right among the settings. Each part adds its own checks."""
        if self.experts and not 1 <= self.top_k <= self.experts:
            yield f"cannot route to {self.top_k} of {self.experts} experts"
        delta_sizes = self.delta_heads, self.delta_key_heads, self.delta_key_dim, self.delta_taps
        if any(map(self.is_recurrent, range(self.layers))) and not all(delta_sizes):
            yield "it has recurrent layers, and does not state all their sizes"
        if self.delta_heads and (
            self.delta_heads % max(1, self.delta_key_heads) or self.delta_inner % self.delta_heads
        ):
            yield f"its {self.delta_heads} recurrent heads do not divide evenly"
        ends = map(sum, zip(self.ngram_offsets, self.ngram_moduli, strict=False))
        if 0 in self.ngram_moduli or max(ends, default=0) > self.ngram_rows:
            yield f"its n-gram heads do not fit their table of {self.ngram_rows} rows"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Return the fields that only a GGUF's tensors tell. Each part adds its own."""
        ngrams = table.tensors.get("per_layer_token_embd.weight")
        return {
            "fused_qkvz": bool(table.layers_with("ssm_in.weight")),
            "ngram_rows": ngrams.shape[0] if ngrams else 0,
        }

    @classmethod
    def from_gguf(
        cls,
        metadata: Mapping[str, Any],
        found: Mapping[str, Any],
        defaults: Callable[[Self], Mapping[str, Any]],
        source: str,
    ) -> Self:
        """`found` has fields that were worked out from the file. They outweigh its keys."""
        architecture = str(metadata.get("general.architecture"))
        names = cls._gguf_keys(architecture) | {name: name for name in found}
        return cls._read(architecture, {**metadata, **found}, names, defaults, source)

    @classmethod
    def from_transformers(
        cls,
        architecture: str,
        values: Mapping[str, Any],
        defaults: Callable[[Self], Mapping[str, Any]],
        source: str,
    ) -> Self:
        names = {name: name for name in cls.model_fields if name != "architecture"}
        names |= {name: keys.transformers for name, keys in cls._keys() if keys.transformers}
        return cls._read(architecture, values, names, defaults, source)

    def to_gguf(self) -> dict[str, Any]:
        keys = self._gguf_keys(self.architecture)
        values = {key: getattr(self, name) for name, key in keys.items()}
        return {key: value for key, value in values.items() if value not in (None, ())}

    @classmethod
    def _keys(cls) -> Iterator[tuple[str, Keys]]:
        for name, field in cls.model_fields.items():
            yield from ((name, keys) for keys in field.metadata if isinstance(keys, Keys))

    @classmethod
    def _gguf_keys(cls, architecture: str) -> dict[str, str]:
        return {name: f"{architecture}.{keys.gguf}" for name, keys in cls._keys() if keys.gguf}

    @classmethod
    def _read(
        cls,
        architecture: str,
        values: Mapping[str, Any],
        names: Mapping[str, str],
        defaults: Callable[[Self], Mapping[str, Any]],
        source: str,
    ) -> Self:
        given = {field: values[key] for field, key in names.items() if values.get(key) is not None}
        try:
            config = cls(architecture=architecture, **given)
        except ValidationError as error:
            fault = error.errors()[0]
            key = names[str(fault["loc"][0])]
            raise InputError(f"{source}: {key}: {fault['msg'].lower()}.") from None
        unstated = {name: value for name, value in defaults(config).items() if name not in given}
        config = config.model_copy(update=unstated)
        if complaint := next(config.contradictions(), None):
            raise InputError(f"{source}: {complaint}.")
        return config
