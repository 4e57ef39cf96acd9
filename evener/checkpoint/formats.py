"""Describe GGUF's block formats, and choose those that safetensors weights are quantised into."""

import math
from dataclasses import dataclass
from typing import Literal

from gguf.constants import GGML_QUANT_SIZES

from evener.models.roles import is_always_f32, is_id_table, is_kept_exact, is_sensitive

Quantize = Literal["q4_k", "q8_0", "none"]


@dataclass(frozen=True)
class BlockFormat:
    id: int
    name: str
    block_values: int
    block_bytes: int

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.block_values * self.block_bytes


FORMATS = {
    int(kind): BlockFormat(int(kind), kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()
}
# Newer than the gguf package.
FORMATS.setdefault(42, BlockFormat(42, "Q2_0", 64, 18))
FORMATS.setdefault(43, BlockFormat(43, "F8_E4M3", 1, 1))
F32, Q8_0, Q4_K, Q6_K, MXFP4, NVFP4 = (FORMATS[id] for id in (0, 8, 12, 14, 39, 40))
I32 = FORMATS[26]


def choose_format(name: str, shape: tuple[int, ...], quantize: Quantize) -> BlockFormat:
    """Return the format in which `--quantize` stores the tensor with this GGUF name and shape.

    Norms, biases and routers stay in F32. If a format's blocks do not divide a row, Q8_0 is taken,
    or failing that F32.
    """
    if is_id_table(name):
        return I32
    if quantize == "none" or is_always_f32(name, shape) or is_kept_exact(name):
        return F32
    choices = [Q8_0, F32]
    if quantize == "q4_k":
        choices.insert(0, Q6_K if is_sensitive(name) else Q4_K)
    return next(choice for choice in choices if shape[-1] % choice.block_values == 0)
