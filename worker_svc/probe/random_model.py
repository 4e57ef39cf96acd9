"""Write random models directly in any block format, so that nothing is downloaded."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evener.checkpoint.convert import quantise_rows, write_gguf
from evener.checkpoint.formats import F32, FORMATS, I32, BlockFormat, choose_format
from evener.checkpoint.gguf_file import TensorInfo
from evener.models import by_architecture
from evener.models.config import Config
from evener.models.roles import is_always_f32, stem_of
from worker_svc.backends.storage import dequantise

# Four of Qwen3.8-Flash-Next's layers, but for their experts, attention heads and vocabulary.
FLASH_NEXT_SIZES: dict[str, Any] = {
    "architecture": "qwen4exp",
    "layers": 4,
    "hidden": 2560,
    "kv_heads": 2,
    "delta_taps": 4,
    "delta_key_heads": 16,
    "delta_key_dim": 128,
    "delta_heads": 48,
    "delta_inner": 6144,
    "streams": 4,
    "stream_rank": 320,
    "index_heads": 4,
    "index_dim": 128,
    "index_budget": 2048,
    "index_groups": (0, 0, 0, 4),
}
BY_NAME = {kind.name: kind for kind in FORMATS.values()}
# These have no f16 factor to set.
_QUANTISED_FROM_FLOATS = "F32", "F16", "BF16", "IQ1_M", "MXFP4", "NVFP4", "F8_E4M3"
# Where a block's f16 factors are, if not first and alone, with the ratios that centre its values.
_FACTORS: dict[str, dict[int, float]] = {
    "Q4_1": {0: 1, 2: -7.5},
    "Q5_1": {0: 1, 2: -15.5},
    "Q2_K": {80: 1, 82: 1.5},
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
}


def random_weights(
    kind: BlockFormat, shape: tuple[int, ...], rng: np.random.Generator
) -> NDArray[np.uint8]:
    """Return a random tensor's bytes in the format `kind`, scaled to keep activations' magnitude.

    Most quantised formats get random bits, with only the blocks' scales set, so that every bit
    pattern occurs. A vector is always f32, with values near one.
    """
    if len(shape) == 1:
        return rng.uniform(0.5, 1.5, shape).astype(np.float32).view(np.uint8)
    if kind.name in _QUANTISED_FROM_FLOATS:
        values = rng.standard_normal(shape, np.float32) / np.float32(math.sqrt(shape[-1]))
        return quantise_rows(values.reshape(-1, shape[-1]), kind)
    data = np.frombuffer(bytearray(rng.bytes(kind.nbytes(shape))), np.uint8)
    blocks = data.reshape(-1, kind.block_bytes)

    def set_scales(scales: NDArray[np.float64]) -> None:
        """Write one scale into the f16 factors of each of the first `len(scales)` blocks."""
        for at, ratio in _FACTORS.get(kind.name, {0: 1}).items():
            blocks[: len(scales), at : at + 2].view(np.float16)[:, 0] = scales * ratio

    # A product's size with factors of one, measured on a few blocks, is then divided out.
    set_scales(np.ones(min(len(blocks), 256)))
    size = math.sqrt(np.square(dequantise(blocks[:256], kind)).mean() * shape[-1])
    set_scales(rng.uniform(0.5, 1.5, len(blocks)) * rng.choice([-1, 1], len(blocks)) / size)
    return data


def write_random_model(
    path: Path,
    config: Config,
    formats: Mapping[str, str],
    metadata: Mapping[str, Any] | None = None,
    alike: bool = False,
    has_draft: bool = False,
) -> Path:
    """Write a GGUF file of random weights, and return its path.

    `formats` maps a tensor's role, such as ffn_up_exps, to a format's name, and "" gives the
    default. If `alike`, tensors of one shape and format are equal, which is quicker. `has_draft`
    adds a draft (MTP) layer.
    """
    draw = functools.partial(random_weights, rng=np.random.default_rng(0))
    weights = functools.cache(draw) if alike else draw

    def blocks(info: TensorInfo) -> Iterator[NDArray[np.uint8]]:
        """Yield one tensor's random bytes. An integer tensor holds valid expert ids."""
        if info.format == I32:
            ids = np.random.default_rng(0).integers(config.experts, size=info.shape, dtype=np.int32)
            yield ids.view(np.uint8)
            return
        data = weights(info.format, info.shape)
        # A delta net forgets at these rates, which are negative.
        yield (-data.view(np.float32)).view(np.uint8) if info.name.endswith("ssm_a") else data

    infos = tensor_table(config, formats, has_draft)
    if has_draft:
        counts = {"block_count": config.layers + 1, "nextn_predict_layers": 1}
        metadata = {
            **(metadata or {}),
            **{f"{config.architecture}.{k}": v for k, v in counts.items()},
        }
    write_gguf(path, config, [(info, blocks(info)) for info in infos], metadata or {})
    return path


def tensor_table(
    config: Config, formats: Mapping[str, str], has_draft: bool = False
) -> list[TensorInfo]:
    """List the name, shape and format of each of a model's tensors.

    `formats` maps a role, such as ffn_up_exps, to a format's name, and "" gives the default. A
    tensor that cannot take its format is F32. `has_draft` adds the draft (MTP) layer's tensors.
    """
    family = by_architecture(config.architecture, bool(config.experts), "A random model")
    specs = list(family.tensors(config, tied_head=False))
    infos = []
    if has_draft and family.draft:
        specs += family.draft(config).tensors(config.layers)
    for spec in specs:
        if choose_format(spec.name, spec.shape, "none") == I32:
            infos.append(TensorInfo(spec.name, spec.shape, I32))
            continue
        # Every block size divides 256, so only a tensor that is never quantised gets F32 here.
        is_exact = choose_format(spec.name, (*spec.shape[:-1], 256), "q8_0") == F32
        kind = BY_NAME[formats.get(stem_of(spec.name), "F32" if is_exact else formats[""])]
        fits = not (spec.shape[-1] % kind.block_values or is_always_f32(spec.name, spec.shape))
        infos.append(TensorInfo(spec.name, spec.shape, kind if fits else F32))
    return infos
