"""Give each tensor the format that it has in llama-quantize's usual mixes, such as Q4_K_M."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from evener.checkpoint.formats import F32, FORMATS, I32, MXFP4, BlockFormat
from evener.checkpoint.gguf_file import TensorInfo
from evener.models.roles import HEAD, is_expert, layer_of, name_in_layer

_BY_NAME = {format.name: format for format in FORMATS.values()}
# For rows that are no multiple of 256 values, a format with blocks of 32 stands in.
_FALLBACKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS |= {"IQ2_XXS": "IQ4_NL", "IQ4_XS": "IQ4_NL"}

Layers = Callable[[int, int], bool]  # of a layer's index and the number of layers


def _all(layer: int, count: int) -> bool:
    """Select every layer, for a rule of a quantisation mix that applies to them all."""
    return True


def _first_eighth(layer: int, count: int) -> bool:
    """Select the first eighth of `count` layers, for a rule of a quantisation mix."""
    return layer < count // 8


def _ends_and_thirds(layer: int, count: int) -> bool:
    """Choose the first and last eighths of the layers, and every third layer between them."""
    return not count // 8 <= layer < 7 * count // 8 or (layer - count // 8) % 3 == 2


@dataclass(frozen=True)
class Mix:
    base: str
    # The tensors that get more bits: a role's prefix, a format, and where. The first match wins.
    upgrades: tuple[tuple[str, str, Layers], ...] = ()
    head: str = "Q6_K"
    embedding: str | None = None
    experts: str | None = None

    def sparing(self, min_formats: Mapping[str, Sequence[str]]) -> "Mix":
        """Return a copy of this mix in which some tensors are kept in larger formats.

        `min_formats` maps a format to prefixes of tensor names, such as `attn_q_a`. An entry
        applies only if its format takes more bits than the mix's base format.
        """
        row = (256,)  # whole blocks in every format
        spared = [
            (role, format, _all)
            for format, roles in min_formats.items()
            for role in roles
            if _BY_NAME[format].nbytes(row) > _BY_NAME[self.base].nbytes(row)
        ]
        return dataclasses.replace(self, upgrades=(*spared, *self.upgrades))

    def format_of(self, tensor: TensorInfo, layer_count: int, is_tied: bool) -> BlockFormat:
        """Return the format that llama-quantize would give this tensor under this mix.

        `is_tied` says that the embedding is also the output head, and so gets the head's format.
        """
        if tensor.format in (F32, I32, MXFP4):  # norms, routers, and experts that were trained so
            return tensor.format
        wanted = _BY_NAME[self._wanted(tensor.name, layer_count, is_tied)]
        if tensor.shape[-1] % wanted.block_values:
            return _BY_NAME[_FALLBACKS[wanted.name]]
        return wanted

    def _wanted(self, name: str, layer_count: int, is_tied: bool) -> str:
        """Return the name of the format that the mix gives this tensor, before any fallback.

        `is_tied` says that the embedding is also the output head.
        """
        if (layer := layer_of(name)) is None:
            is_head = is_tied or name == HEAD
            return self.head if is_head else self.embedding or self.base
        # A fused matrix is treated as the values that it holds.
        role = name_in_layer(name).replace("attn_qkv.", "attn_v.")
        for prefix, format, where in self.upgrades:
            if role.startswith(prefix) and where(layer, layer_count):
                return format
        return self.experts if self.experts and is_expert(role) else self.base


def _medium(base: str) -> Mix:
    """Return an `_M` mix, in which some layers keep their value and down matrices in Q6_K."""
    return Mix(base, tuple((role, "Q6_K", _ends_and_thirds) for role in ("attn_v.", "ffn_down")))


# As in src/llama-quant.cpp of llama-cpp-python 0.3.38, given an importance matrix.
STANDARD = {
    "IQ2_XXS": Mix(
        "IQ2_XXS",
        (("attn_v.", "Q4_K", _all), ("ffn_down", "Q2_K", _first_eighth)),
        head="Q5_K",
        embedding="Q2_K",
    ),
    "Q2_K": Mix(
        "Q2_K", (("attn_v.", "Q4_K", _all), ("ffn_down", "Q3_K", _all), ("attn_out", "Q3_K", _all))
    ),
    "Q3_K_M": Mix(
        "Q3_K",
        (
            ("attn_v.", "Q5_K", lambda layer, _: layer < 2),
            ("ffn_down", "Q5_K", lambda layer, count: layer < count // 16),
            *((role, "Q4_K", _all) for role in ("attn_v.", "ffn_down", "attn_out")),
        ),
    ),
    "IQ4_XS": Mix("IQ4_XS", (("attn_v.", "Q5_K", _all),)),
    "MXFP4": Mix("Q8_0", head="Q8_0", experts="MXFP4"),  # llama-quantize's MXFP4_MOE
    "Q4_K_S": Mix(
        "Q4_K",
        (("attn_v.", "Q5_K", lambda layer, _: layer < 4), ("ffn_down", "Q5_K", _first_eighth)),
    ),
    "Q4_K_M": _medium("Q4_K"),
    "Q5_K_M": _medium("Q5_K"),
    "Q6_K": Mix("Q6_K"),
    "Q8_0": Mix("Q8_0", head="Q8_0"),
    "F16": Mix("F16", head="F16"),
}
# Unsloth's mixes vary by model. These are within 2% of the sizes of its files of Qwen3.6-35B-A3B.
MIXES = STANDARD | {
    "UD-Q4_K_XL": Mix("Q8_0", (("ffn_down_exps", "Q5_K", _all),), head="Q8_0", experts="Q4_K"),
    "UD-Q5_K_XL": Mix("Q8_0", (("ffn_down_exps", "Q6_K", _all),), head="Q8_0", experts="Q5_K"),
}
