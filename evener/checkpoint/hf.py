"""Read a transformers config, and list the GGUF tensors that its model becomes."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from evener.checkpoint.formats import MXFP4, Quantize, choose_format
from evener.checkpoint.gguf_file import TensorInfo
from evener.errors import InputError
from evener.models import by_model_type
from evener.models.base import StoredFacts
from evener.models.config import Config
from evener.models.layers.rope import RopeSettings
from evener.models.roles import is_expert_matrix

# Any other value needs a family that has it as `required`, or `honours` the key.
_REQUIRED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "is_causal": True,
    "mscale": None,
}
_DRAFT_COUNTS = "mtp_num_hidden_layers", "num_mtp_layers", "num_nextn_predict_layers"
FP8_BLOCK = 128  # rows and columns that share a scale
_UNROTATED = 1e30  # the divisor that llama.cpp's converter gives a pair that does not rotate


class Published:
    """A config.json describes this model. Without `stored`, it is good for planning only."""

    def __init__(
        self, whole: Mapping[str, Any], name: str, stored: StoredFacts | None = None
    ) -> None:
        """Read the family, config and tensor list from `whole`, a parsed config.json.

        `stored` reads the few settings that are kept in the safetensors. Without it, the result is
        good for planning only. `name` names the model in errors.
        """
        self.family = family = by_model_type(_text_model_type(whole), name)
        try:
            values = _flattened(whole)
            values |= family.derive(values, stored)
            self._packing = _packing(values, name)
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            raise InputError(f"{name}: config.json lacks or misstates {error}.") from None
        for key, supported in (_REQUIRED | dict(family.required)).items():
            if values.get(key, supported) != supported and key not in family.honours:
                raise InputError(f"{name} sets {key} to {values[key]}, which Evener cannot run.")

        # These scalings differ by frequency, so GGUF keeps them as a tensor of divisors.
        has_divisors = values["rope_type"] in ("llama3", "proportional")
        is_plain = has_divisors or values["rope_type"] == "default"
        as_gguf = values | {"rope_type": None, "factor": None} if is_plain else values
        config = family.config.from_transformers(
            family.architecture, as_gguf, family.defaults, name
        )
        try:
            found: dict[str, Any] = {}
            if has_divisors:
                found["rope_divisors"] = _rope_divisors(config, values)
            if config.experts:
                found["dense_layers"] = _dense_layers(config, values)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise InputError(f"{name}: config.json lacks or misstates {error}.") from None
        self.config: Config = config.model_copy(update=found)
        self.specs = list(family.tensors(self.config, bool(values.get("tie_word_embeddings"))))
        self.has_vision = "vision_config" in whole
        self.has_draft = any(map(values.get, _DRAFT_COUNTS))

    @property
    def metadata(self) -> dict[str, Any]:
        """Return the model's settings as GGUF metadata."""
        return {"general.architecture": self.config.architecture, **self.config.to_gguf()}

    def tensors(self, quantize: Quantize) -> dict[str, TensorInfo]:
        """Return the shape and format that each tensor has once converted, by GGUF name.

        Experts that were published in MXFP4 stay in it, unless `quantize` is "none".
        """
        keeps_experts = self._packing == "mxfp4" and quantize != "none"
        return {
            spec.name: TensorInfo(
                spec.name,
                spec.shape,
                MXFP4
                if keeps_experts and is_expert_matrix(spec.name)
                else choose_format(spec.name, spec.shape, quantize),
            )
            for spec in self.specs
        }


class Folder(Published):
    def __init__(self, path: Path, name: str, stored: StoredFacts | None = None) -> None:
        """Read the config.json in the folder `path`. `name` names the model in errors.

        `stored` reads the few settings that are kept in the safetensors, and is not needed to plan.
        """
        super().__init__(read_json(path / "config.json"), name, stored)
        self.path = path


def _text_model_type(whole: Mapping[str, Any]) -> object:
    """Return the text model's type, which a vision model's own type need not tell."""
    text = whole.get("text_config")
    return (isinstance(text, dict) and text.get("model_type")) or whole.get("model_type")


def _flattened(whole: Mapping[str, Any]) -> dict[str, Any]:
    """Return a parsed config.json with its `text_config` and RoPE settings moved to the top level.

    The RoPE's type, the number of experts and a partial rotary size each get one standard key.
    """
    values = {**whole, **(whole.get("text_config") or {})}
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    values |= rope.get("full_attention", rope)
    values["rope_type"] = values.get("rope_type") or values.get("type") or "default"
    experts = values.get("num_experts", values.get("n_routed_experts"))
    values.setdefault("num_local_experts", experts)
    if share := values.get("partial_rotary_factor"):
        head_dim = values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"]
        values["rotary_dim"] = int(head_dim * share)
    return values


def _packing(values: Mapping[str, Any], name: str) -> str | None:
    """Return the quantisation that the config.json `values` states: "mxfp4", "fp8" or None.

    Any other quantisation is refused, in an error that calls the model `name`.
    """
    if not (stated := values.get("quantization_config")):
        return None
    method = stated.get("quant_method")
    block = stated.get("weight_block_size")
    if method == "mxfp4" or (method == "fp8" and block == [FP8_BLOCK, FP8_BLOCK]):
        experts = stated.get("expert_dtype") or values.get("expert_dtype")
        return "mxfp4" if experts == "fp4" else str(method)
    raise InputError(
        f"{name} is quantised by '{method}', and Evener reads only MXFP4, and FP8 in blocks of "
        f"{FP8_BLOCK}. Use its original weights or a GGUF."
    )


def _dense_layers(config: Config, values: Mapping[str, Any]) -> tuple[int, ...]:
    """Return the layers of a MoE that have a plain MLP, however its config says so."""
    if kinds := values.get("mlp_layer_types"):
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "dense")
    return tuple(
        layer
        for layer in range(config.layers)
        if layer < (values.get("first_k_dense_replace") or 0)
        or layer in (values.get("mlp_only_layers") or ())
        or (layer + 1) % values.get("decoder_sparse_step", 1)
    )


def _rope_divisors(config: RopeSettings, rope: Mapping[str, Any]) -> tuple[float, ...]:
    """Return what each frequency is divided by, under Llama 3's or proportional scaling."""
    pairs = np.arange(config.rotary_dim // 2)
    if rope["rope_type"] == "proportional":  # only the fastest pairs rotate
        rotating = int(rope.get("partial_rotary_factor", 1) * len(pairs))
        divisors = np.where(pairs < rotating, rope.get("factor", 1.0), _UNROTATED)
    else:  # Llama 3: 1 for fast pairs, the factor for slow ones, and a blend between
        low = rope["low_freq_factor"]
        high = rope["high_freq_factor"]
        factor = rope["factor"]
        frequencies = config.rope_base ** -(pairs / len(pairs))
        rotations = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.clip((rotations - low) / (high - low), 0, 1)
        divisors = 1 / (kept + (1 - kept) / factor)
    return tuple(divisors.astype(np.float32).tolist())


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    return value


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files that make up the model, whether or not they are there."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").exists() or not index.exists():
        return [folder / "model.safetensors"]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{index} has no weight_map.")
    return sorted({folder / Path(str(name)).name for name in shards.values()})
