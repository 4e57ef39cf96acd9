"""Model families, each written once over `ops.Ops`. Nothing here imports torch or ggml."""

from evener.errors import InputError
from evener.models.base import Family
from evener.models.families import (
    granitemoe,
    llama,
    mixtral,
    qwen3,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    qwen4_exp,
)

_MODULES = granitemoe, llama, mixtral, qwen3, qwen3_5_moe, qwen3_moe, qwen3_next, qwen4_exp
FAMILIES: dict[str, Family] = {module.FAMILY.model_type: module.FAMILY for module in _MODULES}


def by_model_type(model_type: object, source: str) -> Family:
    if family := FAMILIES.get(str(model_type).removesuffix("_text")):
        return family
    raise _unknown(source, model_type)


def by_architecture(architecture: object, is_moe: bool, source: str) -> Family:
    for family in FAMILIES.values():
        if (family.architecture, family.is_moe) == (architecture, is_moe):
            return family
    raise _unknown(source, architecture)


def _unknown(source: str, name: object) -> InputError:
    return InputError(f"{source} is of the family '{name}', and Evener runs {', '.join(FAMILIES)}.")
