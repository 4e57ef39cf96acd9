"""Each model family is written once, over `ops.Ops`. Nothing here imports torch or ggml."""

from importlib import import_module
from typing import Any

from evener.errors import InputError
from evener.models.base import Family
from evener.models.config import Config

_MODULES = (
    "deepseek2",
    "deepseek41",
    "deepseek_v4",
    "flint",
    "gemma4",
    "glm4_moe",
    "glm5_next",
    "gpt_oss",
    "granitemoe",
    "llama",
    "minimax_m2",
    "mistral3",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen3_moe",
    "qwen3_next",
    "qwen4_exp",
    "qwen4_moe",
)
FAMILIES: dict[str, Family[Any]] = {
    family.model_type: family
    for family in (import_module(f"{__name__}.families.{name}").FAMILY for name in _MODULES)
}


def by_model_type(model_type: object, source: str) -> Family[Any]:
    """Return the family of a config.json's `model_type`. `source` names the model in errors."""
    for family in FAMILIES.values():
        if str(model_type).removesuffix("_text") in (family.model_type, *family.aliases):
            return family
    raise _unknown(source, model_type)


def by_architecture(architecture: object, is_moe: bool, source: str) -> Family[Any]:
    """Return the family of a GGUF's `general.architecture`. `source` names the model in errors.

    `is_moe` tells apart families that share an architecture, as Llama and Mixtral do.
    """
    for family in FAMILIES.values():
        if family.architecture == architecture and family.is_moe in (is_moe, None):
            return family
    if architecture == "gptoss":
        raise InputError(
            f"{source} is Ollama's own conversion of gpt-oss, which has another layout. Serve "
            "ggml-org/gpt-oss-20b-GGUF or ggml-org/gpt-oss-120b-GGUF instead."
        )
    raise _unknown(source, architecture)


def config_for(architecture: str, **fields: Any) -> Config:
    """Return the config of a model that no checkpoint describes, such as a random one."""
    family = by_architecture(architecture, bool(fields.get("experts")), "The model")
    config: Config = family.config(architecture=architecture, **fields)
    return config


def _unknown(source: str, name: object) -> InputError:
    return InputError(f"{source} is of the family '{name}', and Evener runs {', '.join(FAMILIES)}.")
