"""The settings that the whole engine needs come from GGUF metadata or a transformers config.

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
    """Keys name a field in each kind of checkpoint. A GGUF key follows the architecture's name.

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
    experts_overflow_f16: bool = False  # in the inputs of their last product

    heads: Annotated[Size, Keys("attention.head_count", "num_attention_heads")]
    head_dim: Annotated[Size, Keys("attention.key_length", "head_dim")] = Field(
        default_factory=lambda known: known.get("hidden", 1) // known.get("heads", 1)
    )
    experts: Annotated[Count, Keys("expert_count", "num_local_experts")] = 0  # routed, in a layer
    top_k: Annotated[Count, Keys("expert_used_count", "num_experts_per_tok")] = 0
    streams: Annotated[Size, Keys("hyper_connection.count", "hc_count")] = 1  # of the residual

    @property
    def carried(self) -> dict[str, int]:
        """Return the width, by name, of each value that a token takes from layer to layer.

        These values travel beside the residual stream, in `Ops.carried`. Most families have none.
        """
        return {}

    def layer_terms(self, layer: int) -> dict[str, int]:
        """Return extra fields for the planner's `LayerShape` of this layer, by name.

        They are those that its tensors and caches do not reveal, and most families have none.
        """
        return {}

    def contradictions(self) -> Iterator[str]:
        """Yield an error message for each conflict among the settings. Subclasses add checks."""
        if self.experts and not 1 <= self.top_k <= self.experts:
            yield f"cannot route to {self.top_k} of {self.experts} experts"

    @classmethod
    def from_tensors(cls, table: TensorTable) -> dict[str, Any]:
        """Return the config fields, by name, that are inferred from a GGUF's list of tensors.

        GGUF has no metadata keys for these. Subclasses add their own.
        """
        return {}

    @classmethod
    def from_gguf(
        cls,
        metadata: Mapping[str, Any],
        found: Mapping[str, Any],
        defaults: Callable[[Self], Mapping[str, Any]],
        source: str,
    ) -> Self:
        """Build the config from a GGUF's metadata. `source` names the checkpoint in errors.

        `found` has fields that were inferred from the tensors, and overrides the metadata.
        `defaults` gives the family's values for fields that neither states.
        """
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
        """Build the config from `values`: a config.json, with what the family derives from it.

        `defaults` gives the family's values for unstated fields. `source` names the checkpoint in
        errors.
        """
        names = {name: name for name in cls.model_fields if name != "architecture"}
        names |= {name: keys.transformers for name, keys in cls._keys() if keys.transformers}
        return cls._read(architecture, values, names, defaults, source)

    def to_gguf(self) -> dict[str, Any]:
        """Return the settings under their GGUF keys, without those that are unset."""
        keys = self._gguf_keys(self.architecture)
        values = {key: getattr(self, name) for name, key in keys.items()}
        return {key: value for key, value in values.items() if value not in (None, ())}

    @classmethod
    def _keys(cls) -> Iterator[tuple[str, Keys]]:
        """Yield each field's name, with the GGUF and transformers keys that it is read from."""
        for name, field in cls.model_fields.items():
            yield from ((name, keys) for keys in field.metadata if isinstance(keys, Keys))

    @classmethod
    def _gguf_keys(cls, architecture: str) -> dict[str, str]:
        """Map each field's name to its GGUF key, such as `layers` to `llama.block_count`."""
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
        """Build and check a config. `names` gives each field's key in `values`.

        `defaults` gives the family's values for unstated fields. `source` names the checkpoint in
        errors.
        """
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
